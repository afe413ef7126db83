use crate::{Suite, cargo};

pub const SUITE: Suite = Suite {
    name: "host-kernels",
    about: "the host kernels in a release build, where the compiler vectorises their loops",
    needs: &[],
    minutes: 15,
    run: |shell| shell.run(&mut cargo("test --release -p ccl-core --lib kernel::")),
};
