use crate::{Component, Source};

pub const COMPONENT: Component = Component {
    name: "pocl",
    about: "Debian's OpenCL for CPUs",
    sources: &[Source::Apt(&["pocl-opencl-icd"])],
};
