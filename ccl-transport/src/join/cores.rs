//! How many cores a rank has to itself.

use super::rank_info::{RankInfo, RankInfos};
use ccl_core::{Settings, executor::WorkerPool};
use std::{path::Path, sync::Arc};

/// By default. So many cores draw all the memory bandwidth of a large socket.
const MAX_DEFAULT_WORKERS: usize = 16;

pub struct Cores {
    /// The ranks that compete with this one outnumber their CPUs.
    pub oversubscribed: bool,
    /// The caller included.
    pub workers: usize,
    pub worker_pool: Option<Arc<WorkerPool>>,
}

impl Cores {
    pub fn of(rank: usize, rank_infos: &RankInfos, settings: &Settings) -> Self {
        let RankInfos { environments, nearby, .. } = rank_infos;
        let mine = &nearby[&rank];
        let on_this_machine: Vec<_> = nearby
            .iter()
            .filter(|&(&other, _)| environments[rank].shares_machine(&environments[other]))
            .collect();
        let overlaps = |rank_info: &&RankInfo| {
            rank_info.cpus.iter().zip(&mine.cpus).any(|(theirs, ours)| theirs & ours != 0)
        };
        let rivals: Vec<_> = on_this_machine.iter().map(|&(_, info)| info).filter(overlaps).collect();

        let neighbours = on_this_machine.len();
        let own = (cpus_of(&[mine]) / rivals.len().max(1)).min(quota().unwrap_or(usize::MAX) / neighbours);
        let listed = settings.worker_affinity.as_deref().unwrap_or_default();
        let each = listed.len().div_ceil(neighbours);
        let place = on_this_machine.partition_point(|&(&other, _)| other < rank);
        let cpus: Vec<_> = listed.iter().copied().cycle().skip(place * each).take(each).collect();
        let by_default = if each > 0 { each + 1 } else { own.min(MAX_DEFAULT_WORKERS) };
        let workers = settings.worker_count.unwrap_or(by_default).max(1);
        Self {
            oversubscribed: rivals.len() > cpus_of(&rivals),
            workers,
            worker_pool: WorkerPool::new(workers, cpus),
        }
    }
}

/// The CPUs of these ranks, if the ranks are at least twice as many. Unlike [`Cores::oversubscribed`], it is the
/// same on all of them.
pub fn shared_among(rank_infos: &[&RankInfo]) -> Option<usize> {
    Some(cpus_of(rank_infos)).filter(|cpus| (1..=rank_infos.len() / 2).contains(cpus))
}

/// How many CPUs any of these ranks may run on.
fn cpus_of(rank_infos: &[&RankInfo]) -> usize {
    let words = rank_infos.iter().map(|rank_info| rank_info.cpus.len()).max().unwrap_or(0);
    let union =
        |at: usize| rank_infos.iter().fold(0, |all, rank_info| all | rank_info.cpus.get(at).unwrap_or(&0));
    (0..words).map(|at| union(at).count_ones() as usize).sum()
}

/// The whole CPUs that this process's cgroups allow. The standard library gives this only mixed with the
/// affinity, but the quota is shared with ranks that are bound elsewhere.
fn quota() -> Option<usize> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let folders = groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", path] => Some(format!("/sys/fs/cgroup{path}")),
        [_, controllers, path] if controllers.split(',').any(|name| name == "cpu") => {
            Some(format!("/sys/fs/cgroup/cpu{path}"))
        }
        _ => None,
    });
    folders.filter_map(|folder| Path::new(&folder).ancestors().filter_map(quota_in).min()).min()
}

fn quota_in(folder: &Path) -> Option<usize> {
    let read = |name| std::fs::read_to_string(folder.join(name)).ok();
    let text = read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
    let mut numbers = text.split_whitespace().map(|number| number.parse::<usize>().ok());
    numbers.next()??.checked_div(numbers.next()??)
}
