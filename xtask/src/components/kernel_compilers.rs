use crate::{Component, Source};

pub const COMPONENT: Component = Component {
    name: "kernel-compilers",
    about: "Debian's clang, LLVM and SPIR-V translator, which compile the device kernel",
    sources: &[Source::Apt(&["clang-15", "llvm-15", "llvm-spirv-15"])],
};
