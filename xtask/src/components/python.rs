//! What the Python package is built and tested with.

use crate::{Component, Source};

pub const TOOLS: Component = Component {
    name: "python-tools",
    about: "maturin, Zig to link against an old glibc, and array libraries; no PyTorch",
    sources: &[Source::Pip(&[
        "maturin==1.17.0",
        "ziglang==0.17.1",
        "flit_core",
        "pytest",
        "numpy",
        "ml_dtypes",
        "mpi4py",
        "pyopencl",
    ])],
};

pub const OLDEST_PYTORCH: Component = Component {
    name: "pytorch-oldest",
    about: "PyTorch 2.11",
    sources: &[Source::Pip(&["torch==2.11.0", "numpy", "pytest", "expecttest"])],
};

pub const NEWEST_PYTORCH: Component = Component {
    name: "pytorch-newest",
    about: "PyTorch 2.16, Accelerate, Transformers and DeepSpeed",
    sources: &[Source::Pip(&[
        "torch==2.16.0",
        "accelerate==1.16.0",
        "transformers==5.27.1",
        "deepspeed==0.20.3",
        "pytest",
        "expecttest",
    ])],
};

pub const TORCHFT: Component = Component {
    name: "torchft",
    about: "torchft and its tests' needs, but for PyTorch",
    sources: &[
        Source::Pip(&[
            "opentelemetry-sdk==1.39.0",
            "opentelemetry-exporter-otlp-proto-http==1.39.0",
            "parameterized",
        ]),
        Source::Pip(&["--no-deps", "torchft==0.2.0"]),
    ],
};
