//! Internals of ccl-rs: how ranks find and reach each other. Depend on `ccl-rs` instead.

pub mod bootstrap;
pub mod control;
pub mod join;
pub mod mpi;
pub mod net;
pub mod ofi;
mod process;
pub mod shm;
pub mod socket;
pub mod tcp;

pub use process::own_folder;
