//! A file for each outside component, or for a few that belong together.

pub mod kernel_compilers;
pub mod linters;
pub mod peers;
pub mod pocl;

#[rustfmt::skip]
pub const ALL: &[&crate::Component] = &[
    &linters::LINTERS,
    &peers::ONECCL,
    &peers::OPEN_MPI,
    &peers::MPICH,
    &kernel_compilers::COMPONENT,
    &pocl::COMPONENT,
];
