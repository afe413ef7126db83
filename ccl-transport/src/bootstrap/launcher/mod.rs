//! Which launcher started this process, and the way to the other ranks that it offers.

mod ccl_run;
mod master;
mod pmi;
mod pmix;
mod slurm;
mod torch;

pub use ccl_run::LauncherRoot;
pub use master::from_address;

use super::{Rendezvous, from_mpi, kvs::from_kvs, threads::alone, wire::MAX_RANKS};
use crate::mpi;
use ccl_core::{
    ErrorExt, Result, Settings, error, log,
    settings::{Environment, parse},
};
use std::{fmt, net::IpAddr, ops::RangeInclusive};

/// What started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    CclRun,
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MPICH's or Intel's `mpiexec`, or `srun --mpi=pmi2`.
    Pmi,
    /// `srun --mpi=pmix`, or another PMIx server.
    Pmix,
    Slurm,
    /// `RANK` and `WORLD_SIZE`, set by any means.
    Variables,
}

impl fmt::Display for Launcher {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::CclRun => "ccl run",
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "Open MPI's mpirun",
            Self::Pmi => "a PMI launcher",
            Self::Pmix => "a PMIx launcher",
            Self::Slurm => "Slurm",
            Self::Variables => "RANK and WORLD_SIZE",
        })
    }
}

/// The innermost launcher that left its variables in the environment. It is not contacted.
pub fn launcher(settings: &Settings) -> Option<Launcher> {
    let variables = Variables(&settings.environment);
    let any = |names: &[&str]| names.iter().any(|name| variables.has(name));
    let agent_store =
        variables.0.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| parse::switch(text) == Ok(true));
    let mpi = [
        (Launcher::OpenMpi, any(&["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"])),
        (Launcher::Pmi, any(&["PMI_FD", "PMI_SIZE", "PMI_PORT"])),
        (Launcher::Pmix, any(&["PMIX_RANK"])),
        (Launcher::Pmi, any(&["PMI_RANK"])),
    ];
    let size = |name| variables.0.get(name).and_then(|text| text.parse::<usize>().ok());
    // mpirun or srun may start one process a host, which starts that host's ranks itself.
    let mpi_size = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"].into_iter().find_map(size);
    let spawned = size("WORLD_SIZE").zip(mpi_size).is_some_and(|(own, outer)| own > outer);
    // A script between `ccl run` and the program may make its ranks part of a job on several hosts.
    let master = variables.0.get("MASTER_ADDR").and_then(|text| text.parse::<IpAddr>().ok());
    let redirected = master.is_some_and(|ip| !ip.is_loopback() && !ip.is_unspecified());
    // `ccl run` hides outer launchers from its ranks, so any other that shows is inside it.
    let signs =
        [(Launcher::Torchrun, agent_store)].into_iter().chain(mpi.into_iter().filter(|_| !spawned)).chain([
            (Launcher::CclRun, any(&[ccl_run::VARIABLE]) && !redirected),
            (
                Launcher::Variables,
                any(&["RANK", "WORLD_SIZE"]) && (spawned || !slurm::in_step(variables) || any(&["RANK"])),
            ),
            (
                Launcher::Slurm,
                slurm::in_step(variables) || size("SLURM_NTASKS").is_some_and(|tasks| tasks > 1),
            ),
        ]);
    signs.into_iter().find_map(|(launcher, sign)| sign.then_some(launcher))
}

/// This process's client in the job that launched it, or in a job of one if nothing did. Each call is a new session.
pub fn from_launcher(settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let Some(launcher) = launcher(settings) else { return Ok(alone()) };
    log!(Info, "started by {launcher}");
    let variables = Variables(&settings.environment);
    let client = || match launcher {
        Launcher::CclRun => ccl_run::client(settings),
        Launcher::Torchrun => {
            let (rank, size) = variables.rank_and_size("RANK", "WORLD_SIZE")?;
            from_kvs(torch::AgentStore::new(rank, variables)?, rank, size, settings)
        }
        Launcher::OpenMpi | Launcher::Pmi | Launcher::Pmix if mpi::is_in_use(settings) => {
            from_mpi(mpi::Communicator::world(settings)?, settings)
        }
        Launcher::OpenMpi | Launcher::Pmix if variables.has("PMIX_RANK") => {
            let kvs = pmix::Pmix::connect(variables)?;
            let (rank, size) = kvs.rank_and_size()?;
            from_kvs(kvs, rank, size, settings)
        }
        Launcher::OpenMpi | Launcher::Pmix => {
            let rank_and_size = variables.rank_and_size("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
            master::client(rank_and_size, settings).map_err(|error| error.within("PMIX_RANK is not set"))
        }
        // Slurm's server cannot be borrowed: it takes one `init` from a process, which a loaded MPI may yet send.
        Launcher::Pmi if slurm::in_step(variables) && !pmi::is_hydra(variables) && mpi::is_loaded() => {
            slurm::client(settings)
        }
        Launcher::Pmi if variables.has("PMI_FD") => {
            let (rank, size) = variables.rank_and_size("PMI_RANK", "PMI_SIZE")?;
            from_kvs(pmi::Pmi::new(variables)?, rank, size, settings)
        }
        Launcher::Pmi => variables
            .rank_and_size("PMI_RANK", "PMI_SIZE")
            .and_then(|rank_and_size| master::client(rank_and_size, settings))
            .map_err(|error| error.within("PMI_FD is not set")),
        Launcher::Slurm => slurm::client(settings),
        Launcher::Variables => master::client(variables.rank_and_size("RANK", "WORLD_SIZE")?, settings),
    };
    client().map_err(|error| error.within(format_args!("cannot join the job started by {launcher}")))
}

/// A launcher's variables, with errors that say which is missing or wrong.
#[derive(Clone, Copy)]
struct Variables<'a>(&'a Environment);

impl<'a> Variables<'a> {
    fn has(self, name: &str) -> bool {
        self.0.get(name).is_some()
    }

    fn require(self, names: &[&str]) -> Result<()> {
        match &names.iter().copied().filter(|name| !self.has(name)).collect::<Vec<_>>()[..] {
            [] => Ok(()),
            [name] => Err(error!(Startup, "{name} is not set")),
            names => Err(error!(Startup, "{} are not set", names.join(" and "))),
        }
    }

    fn text(self, name: &str) -> Result<&'a str> {
        self.require(&[name]).map(|()| self.0.get(name).unwrap_or_default())
    }

    fn number(self, name: &str, allowed: RangeInclusive<usize>) -> Result<usize> {
        self.require(&[name])?;
        self.0.read(name, "", |text| parse::number(text, allowed))
    }

    /// The rank and the world size.
    fn rank_and_size(self, rank: &str, size: &str) -> Result<(usize, usize)> {
        let count = self.number(size, 1..=MAX_RANKS)?;
        if count == 1 && !self.has(rank) {
            return Ok((0, 1));
        }
        Ok((
            self.number(rank, 0..=count - 1)
                .map_err(|error| error.within(format_args!("{size} is {count}")))?,
            count,
        ))
    }
}
