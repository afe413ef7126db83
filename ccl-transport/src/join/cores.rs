//! How many cores a rank has to itself.

use super::rank_info::RankInfo;
use ccl_core::{Settings, executor::WorkerPool};
use rustix::thread::{CpuSet, sched_getaffinity};
use std::{path::Path, sync::Arc};

/// By default. A few cores already draw all the bandwidth that one rank can use.
const MAX_WORKERS: usize = 4;

/// The CPUs that the calling thread may run on, as a bit mask. It is empty if the kernel does not say, as on a host
/// with more CPUs than a [`CpuSet`] holds: the rank then has no workers by default.
pub fn allowed() -> Vec<u64> {
    let Ok(set) = sched_getaffinity(None) else { return Vec::new() };
    let word = |first: usize| (0..64).map(|bit| u64::from(set.is_set(first + bit)) << bit).sum();
    (0..CpuSet::MAX_CPU).step_by(64).map(word).collect()
}

pub struct Cores {
    /// The ranks that compete with this one outnumber their CPUs.
    pub oversubscribed: bool,
    /// Those that share its memory are twice as many as their CPUs. Unlike `oversubscribed`, they all agree on this.
    pub take_turns: bool,
    pub worker_pool: Option<Arc<WorkerPool>>,
}

impl Cores {
    pub fn of(rank: usize, rank_infos: &[RankInfo], leaders: &[usize], settings: &Settings) -> Self {
        let mine = &rank_infos[rank];
        let on_this_machine = |rank_info: &&RankInfo| {
            rank_info.boot == mine.boot
                && (!mine.boot.is_empty() || rank_info.identity.host == mine.identity.host)
        };
        let overlaps = |rank_info: &&RankInfo| {
            rank_info.cpus.iter().zip(&mine.cpus).any(|(theirs, ours)| theirs & ours != 0)
        };
        let rivals: Vec<_> = rank_infos.iter().filter(on_this_machine).filter(overlaps).collect();
        let sharers = rank_infos.iter().zip(leaders).filter(|&(_, &leader)| leader == leaders[rank]);
        let sharers: Vec<_> = sharers.map(|(rank_info, _)| rank_info).collect();

        let neighbours = rank_infos.iter().filter(on_this_machine).count();
        let own = (cpus_of(&[mine]) / rivals.len().max(1)).min(quota().unwrap_or(usize::MAX) / neighbours);
        let listed = settings.worker_affinity.as_deref().unwrap_or_default();
        let each = listed.len().div_ceil(neighbours);
        let place = rank_infos[..rank].iter().filter(on_this_machine).count();
        let cpus: Vec<_> = listed.iter().copied().cycle().skip(place * each).take(each).collect();
        let workers = settings.worker_count.unwrap_or(if each > 0 { each + 1 } else { own.min(MAX_WORKERS) });
        Self {
            oversubscribed: rivals.len() > cpus_of(&rivals),
            take_turns: (1..=sharers.len() / 2).contains(&cpus_of(&sharers)),
            worker_pool: WorkerPool::new(workers, cpus),
        }
    }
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
