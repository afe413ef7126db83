//! Which NICs a rank takes.

use super::{Placement, pci};
use crate::socket;
use ccl_core::{
    Result, Settings, error,
    settings::{Multirail, parse},
};
use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

/// The most NICs that one rank stripes over.
pub(crate) const MAX_RAILS: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Nic {
    pub name: String,
    pub pci: Option<String>,
    /// Only for a provider that runs on the kernel's IP stack.
    pub ip: Option<IpAddr>,
    pub down: bool,
}

/// Higher is nearer. The GPU that the program has chosen counts first, then the rank's CPUs, then the GPU that it
/// will probably choose.
type Nearness = (usize, usize, usize);

impl Nic {
    /// Its folder in sysfs.
    fn device(&self) -> Option<PathBuf> {
        let by_name = ["infiniband", "cxi", "net"]
            .map(|class| format!("/sys/class/{class}/{}/device", self.name).into());
        let mut folders = self.pci.iter().map(|address| pci::folder(address)).chain(by_name);
        folders.find_map(|folder| folder.canonicalize().ok())
    }

    fn nearness(&self, gpu_in_use: Option<&Path>, likely_gpu: Option<&Path>) -> Nearness {
        let Some(device) = self.device() else { return Nearness::default() };
        let near = |gpu: Option<&Path>| gpu.map_or(0, |gpu| pci::nearness(gpu, &device));
        (near(gpu_in_use), local_cpus(&device).unwrap_or(0), near(likely_gpu))
    }
}

/// How many of this thread's CPUs are local to a device, or `None` if the system does not say.
fn local_cpus(device: &Path) -> Option<usize> {
    let local = fs::read_to_string(device.join("local_cpulist")).ok()?;
    let mine = rustix::thread::sched_getaffinity(None).ok()?;
    Some(parse::cpus(local.trim()).ok()?.into_iter().filter(|&cpu| mine.is_set(cpu)).count())
}

/// The names of this host's RDMA devices.
pub fn rdma_devices() -> Vec<String> {
    let entries = ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().flat_map(fs::read_dir).flatten();
    let mut names: Vec<String> =
        entries.flatten().map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// Indices into `nics`: the one that this rank takes, or those that it stripes over, ordered by name.
pub fn choose(settings: &Settings, nics: &[Nic], placement: &Placement) -> Result<Vec<usize>> {
    let allowed =
        |nic: &Nic| !nic.down && settings.nic_names.as_ref().is_none_or(|names| is_named(names, &nic.name));
    let mut usable: Vec<_> = (0..nics.len()).filter(|&at| allowed(&nics[at])).collect();
    if usable.is_empty() {
        let mut names: Vec<_> =
            nics.iter().map(|nic| format!("{}{}", nic.name, if nic.down { " (down)" } else { "" })).collect();
        names.sort();
        names.dedup();
        let limit = settings.nic_names.as_ref().map(|names| format!(" and matches CCL_MNIC_NAME={names}"));
        let (limit, names) = (limit.unwrap_or_default(), names.join(", "));
        return Err(error!(Setting, "no NIC is up{limit}: libfabric offers {names}"));
    }
    if nics[usable[0]].ip.is_some() {
        usable = reachable(settings, nics, usable, placement.advertised)?;
    }
    // The opx provider gives all its NICs one name.
    usable.sort_by_key(|&at| (&nics[at].name, &nics[at].pci));
    usable.dedup_by_key(|at| (&nics[*at].name, &nics[*at].pci));
    let gpu_in_use = pci::gpu_in_use();
    let likely_gpu = gpu_in_use.is_none().then(|| pci::likely_gpu(settings, placement.local_rank)).flatten();
    let nearness = |at: usize| nics[at].nearness(gpu_in_use.as_deref(), likely_gpu.as_deref());
    let rated = usable.into_iter().map(|at| (at, nearness(at))).collect();
    Ok(nearest(rated, settings.multirail, placement.local_rank))
}

/// Every host has IP interfaces that lead nowhere: keeps those that TCP would use, or more to stripe over.
fn reachable(
    settings: &Settings,
    nics: &[Nic],
    mut usable: Vec<usize>,
    advertised: Option<IpAddr>,
) -> Result<Vec<usize>> {
    let interfaces = match &settings.tcp_interface {
        Some(choice) => socket::choose_interfaces("CCL_TCP_IFACE", choice)?,
        None => socket::interfaces()?,
    };
    let place = |at: usize| interfaces.iter().position(|interface| Some(interface.ip) == nics[at].ip);
    usable.retain(|&at| place(at).is_some());
    usable.sort_by_key(|&at| (nics[at].ip != advertised, place(at)));
    let Some(best) = usable.first().and_then(|&at| nics[at].ip) else {
        return Err(error!(
            Setting,
            "libfabric offers no interface that is up and that CCL_TCP_IFACE allows"
        ));
    };
    let several = settings.multirail != Multirail::None || settings.nic_names.is_some();
    let alike = |ip: IpAddr| ip.is_ipv4() == best.is_ipv4() && ip.is_loopback() == best.is_loopback();
    usable.retain(|&at| nics[at].ip.is_some_and(|ip| ip == best || several && alike(ip)));
    Ok(usable)
}

fn is_named(patterns: &str, name: &str) -> bool {
    let name = name.to_lowercase();
    let matches = |prefix: &str| name.starts_with(&prefix.trim().trim_end_matches('*').to_lowercase());
    let patterns = patterns.split(',').map(str::trim).filter(|pattern| !pattern.is_empty());
    let (excluded, wanted): (Vec<_>, Vec<_>) = patterns.partition(|pattern| pattern.starts_with('^'));
    (wanted.is_empty() || wanted.into_iter().any(matches))
        && !excluded.into_iter().any(|out| matches(&out[1..]))
}

/// Chooses among NICs, given with their nearness. A host's ranks take equally near ones in turn.
fn nearest<T: Copy + Ord>(rated: Vec<(usize, T)>, multirail: Multirail, local_rank: usize) -> Vec<usize> {
    let best = rated.iter().map(|&(_, nearness)| nearness).max();
    let taken =
        rated.iter().filter(|&&(_, nearness)| multirail == Multirail::Global || Some(nearness) == best);
    let taken: Vec<_> = taken.map(|&(at, _)| at).collect();
    match multirail {
        Multirail::None => vec![taken[local_rank % taken.len()]],
        Multirail::Local | Multirail::Global => taken.into_iter().take(MAX_RAILS).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_out_the_nearest_nics() {
        let two_sockets = || vec![(0, 0), (1, 0), (2, 8), (3, 8)];
        let taken = [0, 1, 2].map(|rank| nearest(two_sockets(), Multirail::None, rank));
        assert_eq!(taken, [[2], [3], [2]]);
        assert_eq!(nearest(two_sockets(), Multirail::Local, 1), [2, 3]);
        assert_eq!(nearest(two_sockets(), Multirail::Global, 1), [0, 1, 2, 3]);
    }

    #[test]
    fn names_select_and_dead_links_are_left_out() {
        let nics = ["mlx5_1", "mlx5_0", "mlx5_0", "mlx5_2", "hfi1_0"].map(|name| Nic {
            name: name.into(),
            down: name == "mlx5_2",
            ..Nic::default()
        });
        let chosen = |names: &str| {
            let settings =
                Settings::new([("CCL_MNIC", "global"), ("CCL_MNIC_NAME", names)].into_iter().collect())?;
            choose(&settings, &nics, &Placement::default())
        };
        assert_eq!(chosen(""), Ok(vec![4, 1, 0]));
        assert_eq!(chosen(" MLX* , ^mlx5_1,"), Ok(vec![1]));
        assert_eq!(chosen("^mlx"), Ok(vec![4]));
        let refusal = chosen("mlx5_2").unwrap_err().to_string();
        assert!(refusal.contains("CCL_MNIC_NAME=mlx5_2") && refusal.contains("mlx5_2 (down)"), "{refusal}");
    }
}
