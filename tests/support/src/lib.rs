//! What tests of every crate share. A helper that cannot do its job panics, which fails the test.

mod components;
mod executor;
mod fabrics;
mod forbid;
mod hosts;
mod namespace;
mod pages;
mod process;
mod ranks;

pub use components::{INSTALLED_MARKER, cache_dir, component, example};
pub use executor::block_on;
pub use fabrics::{Libfabric, Mpi, StrictCounts, strict_function};
pub use forbid::forbid;
pub use hosts::Hosts;
pub use namespace::{
    in_loopback_namespace, in_loopback_namespace_aloud, loopback_only, main_in_loopback_namespace,
};
pub use pages::blocks;
pub use process::{DEADLINE, Finished, Process, run};
pub use ranks::{free_port, in_ranks, rank, rank_command, replacing, start_ranks, succeed, this_test};
