//! Internals of ccl-rs: how ranks find and reach each other. Depend on `ccl-rs` instead.

pub mod bootstrap;
pub mod control;
pub mod net;
pub mod socket;
pub mod tcp;
