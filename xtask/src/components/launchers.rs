use crate::{Component, Source};

pub const COMPONENT: Component = Component {
    name: "launchers",
    about: "Debian's Open MPI, MPICH and Slurm",
    sources: &[Source::Apt(&[
        "openmpi-bin",
        "libopenmpi-dev",
        "mpich",
        "libmpich-dev",
        "slurmd",
        "slurmctld",
        "slurm-client",
    ])],
};
