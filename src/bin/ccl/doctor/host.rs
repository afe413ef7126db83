//! What one host can tell by itself. Nothing here sends a packet.

use super::findings::Finding;
use ccl_core::{Result, Settings, settings::Network};
use ccl_transport::{mpi, ofi, socket};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Resource, getrlimit},
};

/// Enough for an alltoall among a few hundred ranks, beside the program's own files.
const ENOUGH_FILES: u64 = 1024;
/// A rank's staging buffers, and a call's own in flight.
const ENOUGH_LOCKED_BYTES: u64 = 256 << 20;

pub fn examine(settings: &Settings) -> Vec<Finding> {
    let names = settings
        .unknown_names()
        .map(|name| Finding::warning("settings", name, "correct the name, or unset it"));
    let mut findings: Vec<_> = names.collect();
    findings.extend([interfaces(settings), ports(settings)]);
    findings.extend(libraries(settings));
    findings.extend([shared_memory(), threads(), open_files()]);
    findings.extend(locked_memory());
    findings
}

fn chosen_interfaces(settings: &Settings) -> Result<Vec<socket::Interface>> {
    let choice = settings.tcp_interface.as_ref();
    choice.map_or_else(socket::interfaces, |choice| socket::choose_interfaces("CCL_TCP_IFACE", choice))
}

fn interfaces(settings: &Settings) -> Finding {
    let all = match chosen_interfaces(settings) {
        Ok(all) => all,
        Err(cause) => {
            return Finding::problem("interfaces", cause, "set CCL_TCP_IFACE to one that is up, or unset it");
        }
    };
    let list = all.iter().map(|it| format!("{} {}", it.name, it.ip)).collect::<Vec<_>>().join(", ");
    if all.is_empty() {
        Finding::warning("interfaces", "none is up, so only shared memory works", "run `ip link set lo up`")
    } else if all.iter().all(|interface| interface.ip.is_loopback()) {
        let remedy =
            "for a job across hosts, bring up another interface, and name it in CCL_TCP_IFACE if that is set";
        Finding::warning("interfaces", format_args!("only loopback: {list}"), remedy)
    } else {
        Finding::fine("interfaces", list)
    }
}

fn ports(settings: &Settings) -> Finding {
    let ip = chosen_interfaces(settings).ok().and_then(|all| Some(all.first()?.ip));
    match (socket::listen_in_range(ip, settings.tcp_ports.as_ref()), &settings.tcp_ports) {
        (Ok(_), None) => Finding::fine("ports", "a rank listens on any free port"),
        (Ok(_), Some(ports)) => {
            Finding::fine("ports", format_args!("{}-{} has a free port", ports.start(), ports.end()))
        }
        (Err(cause), _) => Finding::problem(
            "ports",
            cause,
            "set CCL_TCP_PORT_RANGE to free ports above 1023, one for each rank of a host",
        ),
    }
}

fn libraries(settings: &Settings) -> Vec<Finding> {
    let library = |topic, network, survey: Result<String>| match survey {
        Ok(found) => Finding::fine(topic, found),
        Err(cause) if settings.network == Some(network) => {
            Finding::problem(topic, cause, "install it, or set CCL_ATL_TRANSPORT=tcp")
        }
        Err(cause) => Finding::fine(topic, format_args!("not needed, and not usable: {cause}")),
    };
    let devices = ofi::rdma_devices().join(", ");
    let unused = |why: &dyn std::fmt::Display, remedy| {
        Finding::warning(
            "network",
            format_args!("tcp, though this host has the RDMA devices {devices}: {why}"),
            remedy,
        )
    };
    let network = match (settings.network, ofi::real_fabric(settings)) {
        (Some(Network::Tcp), _) if !devices.is_empty() => {
            unused(&"CCL_ATL_TRANSPORT=tcp", "unset CCL_ATL_TRANSPORT")
        }
        (Some(asked), _) => {
            Finding::fine("network", format!("{asked:?}").to_lowercase() + ", as CCL_ATL_TRANSPORT asks")
        }
        (None, Ok(provider)) => {
            Finding::fine("network", format_args!("ofi, since libfabric offers {provider}"))
        }
        (None, Err(why)) if devices.is_empty() => Finding::fine("network", format_args!("tcp, since {why}")),
        (None, Err(why)) => {
            unused(&why, "install libfabric with the provider for them; `fi_info` lists what it finds")
        }
    };
    vec![
        library("libfabric", Network::Ofi, ofi::survey(settings)),
        library("MPI", Network::Mpi, mpi::survey(settings)),
        network,
    ]
}

fn shared_memory() -> Finding {
    match memfd_create("ccl-doctor", MemfdFlags::CLOEXEC) {
        Ok(_) => Finding::fine("shared memory", "memfd_create works"),
        Err(cause) => Finding::problem(
            "shared memory",
            format_args!("memfd_create fails: {cause}"),
            "allow it in the container's seccomp profile",
        ),
    }
}

fn threads() -> Finding {
    match std::thread::Builder::new().spawn(|| {}) {
        Ok(_) => Finding::fine("threads", "a new one starts"),
        Err(cause) => Finding::problem(
            "threads",
            format_args!("no new one starts: {cause}"),
            "raise `ulimit -u`, or the container's pids limit",
        ),
    }
}

fn open_files() -> Finding {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let fact = format!("the limit is {limit}");
    if limit >= ENOUGH_FILES {
        return Finding::fine("open files", fact);
    }
    let remedy = format!(
        "raise `ulimit -n` to {ENOUGH_FILES}, and to three times the rank count for alltoall over tcp"
    );
    Finding::warning("open files", fact, remedy)
}

fn locked_memory() -> Option<Finding> {
    let limit = getrlimit(Resource::Memlock).current.filter(|&limit| limit < ENOUGH_LOCKED_BYTES)?;
    let fact = format!("the limit is {} KiB, and RDMA devices need buffers to be locked", limit >> 10);
    let remedy = "set `ulimit -l unlimited`, or Docker's `--ulimit memlock=-1`";
    (!ofi::rdma_devices().is_empty()).then(|| Finding::warning("locked memory", fact, remedy))
}
