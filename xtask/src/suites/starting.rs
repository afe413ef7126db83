use crate::{
    Suite,
    components::{fabrics, launchers, network_tools, peers, python},
    is_root,
    suite::Skipped,
};
use anyhow::ensure;

pub const SUITE: Suite = Suite {
    name: "starting",
    about: "start-up under mpirun, mpiexec, srun and torchrun, between hosts, and of 4,096 ranks",
    needs: &[
        &launchers::COMPONENT,
        &network_tools::COMPONENT,
        &peers::OPEN_MPI,
        &peers::MPICH,
        &peers::ONECCL,
        &python::NEWEST_PYTORCH,
        &python::OLDEST_PYTORCH,
        &fabrics::DEBIAN_LIBFABRIC,
        &fabrics::LIBFABRIC_2,
    ],
    minutes: 20,
    run: |shell| {
        shell.ignored_tests("starting", if is_root() { "" } else { "--skip slurm::" })?;
        shell.ignored_tests("bootstrap", "")?;
        ensure!(is_root(), Skipped("Slurm's daemons need root; the other tests passed"));
        Ok(())
    },
};
