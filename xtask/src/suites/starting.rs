use crate::{
    Suite,
    components::{launchers, network_tools, peers, pytorch},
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
        &pytorch::COMPONENT,
    ],
    minutes: 20,
    run: |shell| {
        shell.ignored_tests("starting", "")?;
        shell.ignored_tests("bootstrap", "")
    },
};
