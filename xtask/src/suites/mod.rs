//! A file for each suite. They run in the order of [`ALL`].

mod benchmarks;
mod c_api;
mod fabrics;
pub(crate) mod gpu;
mod host_kernels;
mod hosts;
mod installing;
mod instructions;
mod level_zero;
mod lint;
mod manual;
mod package;
pub(crate) mod python;
mod scale;
mod starting;
mod sycl;
mod tracing;
mod workspace;

#[rustfmt::skip]
pub const ALL: &[&crate::Suite] = &[
    &lint::CYCLES,
    &lint::RUST,
    &lint::PYTHON,
    &workspace::SUITE,
    &hosts::SUITE,
    &scale::SUITE,
    &starting::SUITE,
    &level_zero::SUITE,
    &level_zero::OCLOC,
    &sycl::SUITE,
    &level_zero::HARDWARE,
    &host_kernels::SUITE,
    &instructions::SUITE,
    &manual::FIRST_COMMAND,
    &gpu::KERNELS,
    &gpu::OPENCL,
    &gpu::CUDA_TEST_DRIVER,
    &gpu::CUDA,
    &tracing::SUITE,
    &fabrics::OFI,
    &fabrics::MPI,
    &c_api::SUITE,
    &c_api::NCCL_ON_A_GPU,
    &package::SUITE,
    &python::PACKAGE,
    &python::OLDEST,
    &python::NEWEST,
    &python::FRAMEWORKS,
    &gpu::NETWORKS,
    &manual::SUITE,
    &manual::CANDLE,
    &installing::SUITE,
    &benchmarks::SUITE,
];
