use crate::{Component, Source};

pub const COMPONENT: Component = Component {
    name: "c-tools",
    about: "what users of the C and C++ APIs build with",
    sources: &[Source::Apt(&["g++", "make", "cmake", "pkg-config", "libclang-15-dev", "opencl-c-headers"])],
};
