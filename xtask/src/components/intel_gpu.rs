//! Intel's GPU software, as far as it runs without a GPU.

use crate::{Component, Source};

pub const LEVEL_ZERO: Component = Component {
    name: "level-zero",
    about: "Intel's Level Zero loader and validation layer, and a PoCL that runs SPIR-V for the test driver",
    sources: &[Source::Conda(&["level-zero=1.33.1", "pocl-cpu=7.1"])],
};

pub const OCLOC: Component = Component {
    name: "ocloc",
    about: "Intel's offline compiler and its driver for GPUs",
    sources: &[Source::Apt(&["intel-opencl-icd"])],
};

pub const SYCL_8: Component = Component {
    name: "sycl-8",
    about: "Intel's SYCL runtime with libsycl.so.8, its OpenCL CPU device, and dpctl",
    sources: &[Source::Pip(&["intel-sycl-rt==2025.3.2", "intel-opencl-rt==2025.3.2", "dpctl==0.21.1"])],
};

pub const SYCL_COMPILER: Component = Component {
    name: "sycl-compiler",
    about: "Intel's SYCL compiler, for the runtime of sycl-8",
    sources: &[Source::Conda(&["dpcpp_linux-64=2025.3.2"])],
};

pub const SYCL_9: Component = Component {
    name: "sycl-9",
    about: "Intel's SYCL runtime with libsycl.so.9, its OpenCL CPU device, and dpctl",
    sources: &[Source::Pip(&["intel-sycl-rt==2026.2.1", "intel-opencl-rt==2026.2.1", "dpctl==0.22.1"])],
};
