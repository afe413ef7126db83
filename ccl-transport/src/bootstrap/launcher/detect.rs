//! Which launcher started this process, and what it says of the job.

use super::{ccl_run, slurm, variables::Variables};
use crate::{mpi, process};
use ccl_core::{Settings, settings::parse};
use std::{fmt, net::IpAddr};

/// What started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    CclRun,
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MPICH's or Intel's `mpiexec`, `srun --mpi=pmi2`, or Cray's `srun`.
    Pmi,
    /// `srun --mpi=pmix`, or another PMIx server.
    Pmix,
    Flux,
    /// HPE's `mpiexec`, without PMIx.
    Pals,
    Slurm,
    /// `RANK` and `WORLD_SIZE`, set by any means.
    Variables,
    /// One that gives only a rank and a size: a row of [`OTHERS`].
    Other(usize),
    /// Some variable, or the program's MPI, shows that there are more processes.
    Unknown,
}

/// Each launcher's name, and its variables for the rank and the world size.
const OTHERS: [[&str; 3]; 7] = [
    ["MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"],
    ["mpirun_rsh", "MPIRUN_RANK", "MPIRUN_NPROCS"],
    ["jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"],
    ["IBM's poe", "MP_CHILD", "MP_PROCS"],
    ["Platform MPI's mpirun", "MPI_RANKID", "MPI_NRANKS"],
    ["horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"],
    ["aprun", "ALPS_APP_PE", "WORLD_SIZE"],
];

impl fmt::Display for Launcher {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::CclRun => "ccl run",
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "Open MPI's mpirun",
            Self::Pmi => "a PMI launcher",
            Self::Pmix => "a PMIx launcher",
            Self::Flux => "Flux",
            Self::Pals => "HPE PALS",
            Self::Slurm => "Slurm",
            Self::Variables => "RANK and WORLD_SIZE",
            Self::Other(row) => OTHERS[*row][0],
            Self::Unknown => "an unknown launcher",
        })
    }
}

impl Launcher {
    /// Whether a new process can meet the ranks that were started before it.
    pub fn admits_replacements(self) -> bool {
        matches!(self, Self::CclRun | Self::Variables)
    }

    /// Its variables for the rank and the world size.
    pub(super) fn names(self, variables: Variables) -> [&'static str; 2] {
        match self {
            Self::OpenMpi => ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            Self::Pmi if variables.has("PMI_ID") && !variables.has("PMI_RANK") => ["PMI_ID", "PMI_SIZE"],
            Self::Pmi => ["PMI_RANK", "PMI_SIZE"],
            // PMIx has no variable for the size, but the launcher behind it may.
            Self::Pmix => {
                let sizes = ["JSM_NAMESPACE_SIZE", "SLURM_STEP_NUM_TASKS"];
                ["PMIX_RANK", sizes.into_iter().find(|name| variables.has(name)).unwrap_or("PMI_SIZE")]
            }
            Self::Flux => ["FLUX_TASK_RANK", "FLUX_JOB_SIZE"],
            Self::Pals => ["PALS_RANKID", "PMI_SIZE"],
            Self::Slurm => ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
            Self::Other(row) => [OTHERS[row][1], OTHERS[row][2]],
            Self::CclRun | Self::Torchrun | Self::Variables | Self::Unknown => ["RANK", "WORLD_SIZE"],
        }
    }

    /// The rank and the world size, as far as its variables give them.
    pub(super) fn stated(self, variables: Variables) -> [Option<usize>; 2] {
        self.names(variables).map(|name| variables.count(name))
    }
}

/// The innermost launcher that left its variables in the environment. It is not contacted.
pub fn launcher(settings: &Settings) -> Option<Launcher> {
    let variables = Variables(&settings.environment);
    if variables.0.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| parse::switch(text) == Ok(true)) {
        return Some(Launcher::Torchrun);
    }
    let outer = with_service(variables).or_else(|| without_service(variables));
    let is_nested = outer.is_some_and(|outer| has_own_variables(outer, variables));
    // `ccl run` hides these from its ranks, so one that shows is inside it.
    if !is_nested && with_service(variables).is_some() {
        return outer;
    }
    // A script between `ccl run` and the program may make its ranks part of a job on several hosts.
    let master = variables.0.get("MASTER_ADDR").and_then(|text| text.parse::<IpAddr>().ok());
    if variables.has(ccl_run::VARIABLE) && master.is_none_or(|ip| ip.is_loopback() || ip.is_unspecified()) {
        return Some(Launcher::CclRun);
    }
    if is_nested || variables.has("RANK") || variables.has("WORLD_SIZE") && outer.is_none() {
        return Some(Launcher::Variables);
    }
    if outer.is_some() {
        return outer;
    }
    let has_mpi_job = mpi::world_size().is_some_and(|size| size > 1);
    if !has_mpi_job && variables.count("SLURM_NTASKS").is_some_and(|tasks| tasks > 1) {
        return Some(Launcher::Slurm);
    }
    (has_mpi_job || unknown_sign(variables).is_some()).then_some(Launcher::Unknown)
}

/// The launchers that may serve PMI or PMIx.
fn with_service(variables: Variables) -> Option<Launcher> {
    let any = |names: &[&str]| names.iter().any(|name| variables.has(name));
    let is_flux = variables.has("FLUX_TASK_RANK") && !variables.has("MPI_LOCALNRANKS");
    let signs = [
        (Launcher::OpenMpi, any(&["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"])),
        (Launcher::Flux, is_flux && any(&["PMI_FD", "PMIX_RANK"])),
        (Launcher::Pmi, any(&["PMI_FD", "PMI_SIZE", "PMI_PORT"])),
        (Launcher::Pmix, any(&["PMIX_RANK"])),
        (Launcher::Pmi, any(&["PMI_RANK"])),
    ];
    signs.into_iter().find_map(|(launcher, sign)| sign.then_some(launcher))
}

/// Flux and Slurm set PALS's variables too, for Cray's MPI.
fn without_service(variables: Variables) -> Option<Launcher> {
    let other = OTHERS.iter().position(|[_, rank, _]| variables.has(rank)).map(Launcher::Other);
    let signs = [
        (Launcher::Flux, variables.has("FLUX_TASK_RANK")),
        (Launcher::Slurm, slurm::in_step(variables)),
        (Launcher::Pals, variables.has("PALS_RANKID")),
    ];
    // The others may start their daemons through Slurm.
    other.or_else(|| signs.into_iter().find_map(|(launcher, sign)| sign.then_some(launcher)))
}

/// Whether `RANK` and `WORLD_SIZE` describe a job that one of `outer`'s processes has started.
fn has_own_variables(outer: Launcher, variables: Variables) -> bool {
    let Some(own) = variables.count("WORLD_SIZE") else { return false };
    let [rank_name, _] = outer.names(variables);
    match outer.stated(variables) {
        // A launcher may start one process a host, which starts that host's ranks itself.
        [_, Some(size)] if own >= size => own > size,
        [_, None] if own > 1 => false,
        // A smaller size may also come from outside, where some schedulers set it to the number of hosts.
        _ => variables.has("RANK") && is_set_below_launcher(rank_name, variables),
    }
}

/// Whether this is a rank's child, whose `WORLD_SIZE` the rank did not start with.
fn is_set_below_launcher(rank_name: &str, variables: Variables) -> bool {
    let shares = |pid: u32, name: &str| {
        let value = process::initial_variable(pid, name);
        value.is_some() && value.as_deref().map(str::trim) == variables.0.get(name)
    };
    let Some(rank) = process::ancestors().take_while(|&pid| shares(pid, rank_name)).last() else {
        return false;
    };
    // A program below a mere wrapper may fill in defaults for itself. A worker that its own program started is a child.
    let is_meant = shares(std::process::id(), "WORLD_SIZE") || process::runs_parents_program();
    is_meant && !shares(rank, "WORLD_SIZE")
}

/// Variables that show a job of several processes, in words.
pub(super) fn unknown_sign(variables: Variables) -> Option<String> {
    variables.0.iter().find_map(|(name, value)| {
        let size = value.parse::<usize>().ok().filter(|&size| size > 1)?;
        if name.ends_with("_WORLD_SIZE") || ["CCL_LOCAL_SIZE", "PALS_LOCAL_SIZE"].contains(&name) {
            return Some(format!("{name}={size}"));
        }
        let sizes = ["_SIZE", "_NRANKS", "_NUM_RANKS", "_NPROCS", "_NTASKS"];
        let prefix = sizes.iter().find_map(|suffix| name.strip_suffix(suffix))?;
        ["_RANK", "_RANKID", "_PROCID"].iter().find_map(|suffix| {
            let rank = variables.count(&format!("{prefix}{suffix}")).filter(|&rank| rank < size)?;
            Some(format!("{prefix}{suffix}={rank} and {name}={size}"))
        })
    })
}
