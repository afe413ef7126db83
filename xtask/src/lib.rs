//! The test suites, and the outside components that they and the benchmarks need.

mod component;
pub mod components;
mod cycles;
pub mod install;
pub mod kernels;
pub mod manual;
pub mod mpi_plugins;
pub mod nccl;
pub mod shell;
mod suite;
pub mod suites;
mod sycl_plugin;
pub mod wheel;

pub use component::{Component, Source};
pub use shell::{Shell, cargo, is_root, root, target_dir};
pub use suite::{Suite, run_suites};
