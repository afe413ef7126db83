//! The way to the other ranks that a launcher offers.

mod ccl_run;
mod detect;
mod endpoint;
mod master;
mod mpi;
mod pals;
mod pmi;
mod pmix;
mod slurm;
mod torch;
mod variables;

pub use ccl_run::LauncherRoot;
pub use detect::{Launcher, launcher};
pub use master::from_address;
pub use mpi::from_mpi;

use super::{Rendezvous, kvs::from_kvs, threads::alone};
use ccl_core::{ErrorExt, ErrorKind, Result, Settings, error, log};
use master::Master;
use variables::Variables;

/// This process's part in the job that launched it, or in a job of one if nothing did. Each call is a new session.
pub fn from_launcher(settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let Some(launcher) = launcher(settings) else { return Ok(alone()) };
    log!(Info, "started by {launcher}");
    join(launcher, settings)
        .map_err(|error| error.within(format_args!("cannot join the job started by {launcher}")))
}

fn join(launcher: Launcher, settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let variables = Variables(&settings.environment);
    match launcher {
        Launcher::CclRun => ccl_run::client(settings),
        Launcher::Torchrun => {
            let (rank, size) = variables.rank_and_size("RANK", "WORLD_SIZE")?;
            let master = Master::new(variables)?;
            from_kvs(torch::TcpStore::new(master.endpoint, variables), rank, size, settings)
        }
        Launcher::Variables => master::client(variables.rank_and_size("RANK", "WORLD_SIZE")?, settings),
        Launcher::Slurm => slurm::client(settings),
        Launcher::Unknown => match detect::unknown_sign(variables) {
            Some(sign) if crate::mpi::world_size().is_none_or(|size| size == 1) => Err(error!(
                Startup,
                "there are more processes ({sign}), but nothing says where they meet; set RANK, WORLD_SIZE, \
                 MASTER_ADDR and MASTER_PORT, or RANK=0 and WORLD_SIZE=1 to run alone"
            )),
            _ => from_mpi(crate::mpi::Communicator::world(settings)?, settings),
        },
        _ => match mpi::client(launcher, settings)? {
            Some(client) => Ok(client),
            None => through_service(launcher, settings),
        },
    }
}

/// Through PMI or PMIx, or else at an address.
fn through_service(launcher: Launcher, settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let variables = Variables(&settings.environment);
    if matches!(launcher, Launcher::Pmi | Launcher::Flux) && variables.has("PMI_FD") {
        // Slurm's server cannot be borrowed: it takes one `init` from a process, which a loaded MPI may yet send.
        let is_slurms = launcher == Launcher::Pmi && slurm::in_step(variables) && !pmi::is_hydra(variables);
        if is_slurms && crate::mpi::is_loaded() {
            return slurm::client(settings);
        }
        let (rank, size) = variables.rank_and_size("PMI_RANK", "PMI_SIZE")?;
        return from_kvs(pmi::Pmi::new(variables)?, rank, size, settings);
    }
    let lack = match launcher {
        _ if variables.has("PMIX_RANK") => match pmix::Pmix::connect(variables) {
            Ok(pmix) => {
                let (rank, size) = pmix.rank_and_size()?;
                return from_kvs(pmix, rank, size, settings);
            }
            Err(error) if error.kind() == ErrorKind::Startup => error.to_string(),
            Err(error) => return Err(error),
        },
        Launcher::OpenMpi => "PMIX_RANK is not set".to_owned(),
        Launcher::Pmi | Launcher::Flux => "PMI_FD is not set".to_owned(),
        _ => return at_address(launcher, settings),
    };
    log!(Info, "{lack}, so the ranks meet at an address");
    at_address(launcher, settings)
        .map_err(|error| error.within(format_args!("{lack}, and there is no other way")))
}

/// Where rank 0 listens, which the plain variables or the launcher's own may tell.
fn at_address(launcher: Launcher, settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let variables = Variables(&settings.environment);
    let [rank, size] = launcher.stated(variables);
    let describes_job = |other: Option<usize>| other > rank && size.is_none_or(|_| other == size);
    let own_size = variables.count("WORLD_SIZE").filter(|_| variables.has("RANK"));
    if describes_job(own_size) && variables.require(&["MASTER_ADDR", "MASTER_PORT"]).is_ok() {
        return master::client(variables.rank_and_size("RANK", "WORLD_SIZE")?, settings);
    }
    if matches!(launcher, Launcher::Pmi | Launcher::Pmix | Launcher::Pals) {
        if slurm::in_step(variables) && describes_job(variables.count("SLURM_STEP_NUM_TASKS")) {
            return slurm::client(settings);
        }
        if variables.has("PALS_RANKID") {
            return pals::client(settings);
        }
    }
    let [rank_name, size_name] = launcher.names(variables);
    let (rank, size) = variables.rank_and_size(rank_name, size_name)?;
    if let Some(own) = own_size.filter(|&own| own != size) {
        return Err(error!(
            Startup,
            "{size_name} is {size}, but WORLD_SIZE is {own}; unset the one that is not meant"
        ));
    }
    if launcher == Launcher::Flux && size > 1 && variables.count("FLUX_JOB_NNODES") == Some(1) {
        let job = variables.text("FLUX_JOB_ID")?;
        return Master::for_job(None, job, settings)?.client((rank, size), settings);
    }
    master::client((rank, size), settings)
}
