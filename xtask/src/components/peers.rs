//! The libraries that the peer benchmark measures.

use crate::{Component, Source};

pub const ONECCL: Component = Component {
    name: "oneccl",
    about: "Intel's oneCCL and Intel MPI, with their headers and libfabric",
    sources: &[Source::PipPrefix(&[
        "oneccl==2021.17.2",
        "oneccl-devel==2021.17.2",
        "impi-rt==2021.17.2",
        "impi-devel==2021.17.2",
        "intel-sycl-rt==2025.3.2",
        "intel-cmplr-lib-rt==2025.3.2",
        "intel-cmplr-lib-ur==2025.3.2",
    ])],
};

pub const ONECCL_HEADERS: Component = Component {
    name: "oneccl-headers",
    about: "the headers of the oneCCL release that ours stand in for",
    sources: &[Source::PipPrefix(&["oneccl-devel==2022.2.0"])],
};

pub const OPEN_MPI: Component = Component {
    name: "openmpi5",
    about: "Open MPI 5 with UCX",
    sources: &[Source::Conda(&["openmpi=5", "ucx"])],
};

pub const MPICH: Component =
    Component { name: "mpich5", about: "MPICH 5", sources: &[Source::Conda(&["mpich=5"])] };
