//! A file for each outside component, or for a few that belong together.

pub mod c_tools;
pub mod fabrics;
pub mod intel_gpu;
pub mod kernel_compilers;
pub mod launchers;
pub mod linters;
pub mod network_tools;
pub mod peers;
pub mod pocl;
pub mod python;
pub mod tracing;
pub mod valgrind;

#[rustfmt::skip]
pub const ALL: &[&crate::Component] = &[
    &intel_gpu::LEVEL_ZERO,
    &intel_gpu::OCLOC,
    &intel_gpu::SYCL_8,
    &intel_gpu::SYCL_9,
    &intel_gpu::SYCL_COMPILER,
    &linters::LINTERS,
    &valgrind::VALGRIND,
    &peers::ONECCL,
    &peers::ONECCL_HEADERS,
    &peers::OPEN_MPI,
    &peers::MPICH,
    &launchers::COMPONENT,
    &c_tools::COMPONENT,
    &fabrics::DEBIAN_MPI,
    &fabrics::DEBIAN_LIBFABRIC,
    &fabrics::LIBFABRIC_2,
    &python::TOOLS,
    &python::OLDEST_PYTORCH,
    &python::NEWEST_PYTORCH,
    &python::TORCHFT,
    &kernel_compilers::COMPONENT,
    &pocl::COMPONENT,
    &tracing::CHROMIUM,
    &tracing::PTI,
    &network_tools::COMPONENT,
];
