//! libfabric and MPI. Intel's builds of both come with [`ONECCL`](super::peers::ONECCL).

use crate::{Component, Source};

pub const DEBIAN_MPI: Component = Component {
    name: "debian-mpi",
    about: "Debian's Open MPI and MPICH, and what builds their plug-ins",
    sources: &[Source::Apt(&[
        "openmpi-bin",
        "libopenmpi-dev",
        "mpich",
        "libmpich-dev",
        "libclang-15-dev",
        "pkg-config",
    ])],
};

pub const DEBIAN_LIBFABRIC: Component = Component {
    name: "debian-libfabric",
    about: "Debian's libfabric, with its headers",
    sources: &[Source::Apt(&["libfabric1", "libfabric-dev"])],
};

pub const LIBFABRIC_2: Component = Component {
    name: "libfabric2",
    about: "conda-forge's libfabric 2",
    sources: &[Source::Conda(&["libfabric=2"])],
};
