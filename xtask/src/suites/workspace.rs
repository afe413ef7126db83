use crate::{Suite, cargo};

pub const SUITE: Suite = Suite {
    name: "workspace",
    about: "every test and doctest that needs only Rust",
    needs: &[],
    minutes: 40,
    run: |shell| shell.run(&mut cargo("test --workspace --no-fail-fast")),
};
