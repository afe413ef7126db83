use crate::{Component, Source};

pub const VALGRIND: Component = Component {
    name: "valgrind",
    about: "callgrind, which counts instructions",
    sources: &[Source::Apt(&["valgrind"])],
};
