use crate::{Component, Source};

pub const COMPONENT: Component = Component {
    name: "pytorch",
    about: "PyTorch for CPUs, with torchrun",
    sources: &[Source::Conda(&["pytorch-cpu", "python=3.12", "numpy", "pip"])],
};
