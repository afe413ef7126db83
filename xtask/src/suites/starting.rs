use crate::{
    Suite,
    components::{fabrics, launchers, network_tools, peers, python},
};

pub const SUITE: Suite = Suite {
    name: "starting",
    about: "start-up under mpirun, mpiexec, srun and torchrun, between hosts, and of 1,000 ranks",
    needs: &[
        &launchers::COMPONENT,
        &network_tools::COMPONENT,
        &peers::OPEN_MPI,
        &peers::MPICH,
        &peers::ONECCL,
        &python::NEWEST_PYTORCH,
        &fabrics::DEBIAN_LIBFABRIC,
        &fabrics::LIBFABRIC_2,
    ],
    minutes: 20,
    run: |shell| {
        shell.ignored_tests("starting", "")?;
        shell.ignored_tests("bootstrap", "")
    },
};
