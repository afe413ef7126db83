use crate::{Component, Source};

pub const LINTERS: Component = Component {
    name: "linters",
    about: "ruff and mypy",
    sources: &[Source::Pip(&["ruff==0.14.*", "mypy==1.18.*"])],
};
