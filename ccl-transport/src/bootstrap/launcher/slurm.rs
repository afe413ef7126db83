//! `srun` without a PMI plug-in, which offers only a list of hosts and the step's number.

use super::{master::Master, variables::Variables};
use crate::bootstrap::{Rendezvous, threads::alone};
use ccl_core::{Result, Settings, error};

/// Whether `srun` started this task. Steps from 2³² - 16 on are the shells of `sbatch` and `salloc`.
pub fn in_step(variables: Variables) -> bool {
    variables.number("SLURM_STEP_ID", 0..=0xffff_ffef).is_ok()
}

pub fn client(settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let variables = Variables(&settings.environment);
    let tasks = if variables.has("SLURM_STEP_NUM_TASKS") { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
    let no_way = |missing: ccl_core::Error| {
        error!(
            Startup,
            "{tasks}={}, but {missing}; start the ranks with srun, mpirun or ccl run, or set RANK, WORLD_SIZE, \
             MASTER_ADDR and MASTER_PORT",
            variables.0.get(tasks).unwrap_or_default()
        )
    };
    variables.require(&["SLURM_PROCID"]).map_err(no_way)?;
    let rank_and_size @ (_, size) = variables.rank_and_size("SLURM_PROCID", tasks)?;
    if size == 1 {
        return Ok(alone());
    }
    let job =
        ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| variables.0.get(name).unwrap_or_default()).join(".");
    if variables.has("MASTER_ADDR") && variables.has("MASTER_PORT") {
        return Master::for_job(variables.0.get("MASTER_ADDR"), &job, settings)?
            .client(rank_and_size, settings);
    }
    variables.require(&["SLURM_STEP_NODELIST", "SLURM_STEP_ID"]).map_err(no_way)?;
    if !in_step(variables) {
        return Err(no_way(error!(Startup, "this process is not one of srun's tasks")));
    }
    let host = first_host(variables.text("SLURM_STEP_NODELIST")?);
    let spans_hosts = variables.count("SLURM_STEP_NUM_NODES") != Some(1);
    Master::for_job(spans_hosts.then_some(&host), &job, settings)?.client(rank_and_size, settings)
}

/// `rack[3-4]n[07,09],login` starts with `rack3n07`.
fn first_host(list: &str) -> String {
    let (mut host, mut in_brackets, mut skipping) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' | ']' => (in_brackets, skipping) = (character == '[', false),
            ',' | '-' if in_brackets => skipping = true,
            ',' => break,
            _ if skipping => {}
            _ => host.push(character),
        }
    }
    host
}

#[test]
fn the_first_host_of_a_list() {
    for (list, first) in
        [("a-1", "a-1"), ("a,b[1-2]", "a"), ("gpu-[007-012,2]", "gpu-007"), ("r[3-4]n[07,09].x,y", "r3n07.x")]
    {
        assert_eq!(first_host(list), first);
    }
}
