//! Choosing and opening the network, for a job whose ranks do not all share memory.

use super::{meeting::Meeting, rank_info::RankInfo};
use crate::control::Node;
use crate::net::{self, Endpoint, NodeId, Peer};
use crate::socket::JobKey;
use crate::tcp::{Contact, Tcp};
use crate::{mpi, ofi};
use ccl_core::{Error, ErrorExt, Result, Settings, fork::PerProcess, log, settings::Network, sync::lock};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Once};

/// What a process opens once, for all its jobs, and keeps.
#[derive(Default)]
struct Opened {
    node: Option<Arc<Node>>,
    endpoints: Vec<(Network, Arc<Endpoint>)>,
    known: HashMap<NodeId, KnownProcess>,
}

#[derive(Default)]
struct KnownProcess {
    /// Each job that has a rank in it holds a copy.
    users: Arc<()>,
    has_exited: bool,
}

static OPENED: PerProcess<Mutex<Opened>> = PerProcess::new();

/// How a job's ranks reach each other between hosts.
pub struct Connection {
    pub node: Arc<Node>,
    pub endpoint: Arc<Endpoint>,
    /// Each rank's process, as the control plane and the endpoint know it.
    pub processes: Vec<(NodeId, Peer)>,
    pub key: JobKey,
    _users: Vec<Arc<()>>,
}

/// All ranks call this.
pub fn connect(meeting: &mut Meeting, rank_infos: &[RankInfo], settings: &Settings) -> Result<Connection> {
    let rendezvous = &meeting.rendezvous;
    let (rank, advertised, key) = (rendezvous.rank(), rendezvous.local_address(), rendezvous.job_key());
    let node = own_node(settings);
    let contact = node.clone().and_then(|node| node.manager.listen_for(advertised, key.clone(), settings));
    let exited = node.as_ref().map(|node| node.exited()).unwrap_or_default();
    let (contacts, exited): (Vec<_>, Vec<_>) =
        meeting.share(contact.map(|contact| (contact, exited)))?.into_iter().unzip();
    let node = node?;
    let users = update_known_processes(&node, &contacts, &exited.concat());
    let (network, reason) = choose(meeting, settings)?;

    let local_rank =
        rank_infos[..rank].iter().filter(|it| it.identity.host == rank_infos[rank].identity.host).count();
    let placement =
        ofi::Placement { number: rank_infos[0].nonce.wrapping_add(rank as u64), local_rank, advertised };
    let endpoint = own_endpoint(&node, network, &placement, settings);
    if network == Network::Tcp && local_rank == 0 {
        warn_of_idle_fabric(&reason);
    }
    let addresses = meeting.share(endpoint.clone().map(|endpoint| endpoint.address()))?;
    let (endpoint, key) = (endpoint?, key.unwrap_or(JobKey::NONE));

    let learn = |(rank, (contact, address)): (usize, (&Contact, &Vec<u8>))| {
        let known =
            node.manager.add_contact(contact, &key).and_then(|()| endpoint.add_peer(contact.node, address));
        let blame = |error: Error| error.within(format_args!("start-up: rank {rank}")).blaming(rank);
        Ok((contact.node, known.map_err(blame)?))
    };
    let reach = || {
        if network == Network::Mpi {
            mpi::create_comm(settings, addresses.iter().map(Vec::as_slice))?;
        }
        contacts.iter().zip(&addresses).enumerate().map(learn).collect::<Result<_>>()
    };
    let processes = reach();
    meeting.share_outcome(&processes)?;

    let (name, listening) = (endpoint.name(), &contacts[rank].addresses);
    log!(Info, "rank {rank} uses {name} between hosts, as {reason}; it listens on {listening:?}");
    Ok(Connection { node, endpoint, processes: processes?, key, _users: users })
}

/// Notes a new job's processes, and forgets those that have exited and are in no job any more. A live process is
/// never forgotten, since the two ends count their messages for as long as both live.
fn update_known_processes(node: &Node, contacts: &[Contact], exited: &[NodeId]) -> Vec<Arc<()>> {
    let known = &mut lock(OPENED.get()).known;
    let users = contacts.iter().map(|contact| known.entry(contact.node).or_default().users.clone()).collect();
    for id in exited {
        known.entry(*id).and_modify(|process| process.has_exited = true);
    }
    // It may have been a proxy that closed the monitor.
    for contact in contacts {
        known.entry(contact.node).and_modify(|process| process.has_exited = false);
    }
    let unused = known.extract_if(|_, process| process.has_exited && Arc::strong_count(&process.users) == 1);
    unused.for_each(|(id, _)| node.forget(id));
    users
}

/// The same network on all ranks, and the reason for it.
fn choose(meeting: &mut Meeting, settings: &Settings) -> Result<(Network, String)> {
    if let Some(asked) = settings.network {
        return Ok((asked, "CCL_ATL_TRANSPORT asks".into()));
    }
    let fabrics = meeting.share(Ok(ofi::real_fabric(settings)))?;
    let first = fabrics[0].clone().unwrap_or_default();
    let objection = fabrics.iter().enumerate().find_map(|(rank, fabric)| match fabric {
        Err(why) => Some(format!("rank {rank} has no real fabric ({why})")),
        Ok(other) => (*other != first).then(|| format!("rank 0 is on {first} but rank {rank} on {other}")),
    });
    Ok(match objection {
        None => (Network::Ofi, "every rank has that fabric".into()),
        Some(reason) => (Network::Tcp, reason),
    })
}

fn warn_of_idle_fabric(reason: &str) {
    static WARNED: Once = Once::new();
    let devices = ofi::rdma_devices().join(", ");
    if !devices.is_empty() {
        WARNED.call_once(|| {
            log!(Warn, "this host has RDMA devices ({devices}), but tcp carries the data, as {reason}")
        });
    }
}

fn own_node(settings: &Settings) -> Result<Arc<Node>> {
    let mut opened = lock(OPENED.get());
    let node = opened.node.take().map_or_else(|| Node::start(settings.heartbeat_timeout), Ok)?;
    Ok(opened.node.insert(node).clone())
}

fn own_endpoint(
    node: &Node,
    kind: Network,
    placement: &ofi::Placement,
    settings: &Settings,
) -> Result<Arc<Endpoint>> {
    let mut opened = lock(OPENED.get());
    if let Some((_, endpoint)) = opened.endpoints.iter().find(|opened| opened.0 == kind) {
        return Ok(endpoint.clone());
    }
    let endpoint = open(node, kind, placement, settings).and_then(|it| Endpoint::new(node.manager.node, it));
    let endpoint = endpoint.map_err(|error| match (settings.network, kind) {
        (None, Network::Ofi) => error.within("ofi is the default here, and CCL_ATL_TRANSPORT=tcp avoids it"),
        _ => error,
    })?;
    node.drive(&endpoint);
    opened.endpoints.push((kind, endpoint.clone()));
    Ok(endpoint)
}

fn open(
    node: &Node,
    kind: Network,
    placement: &ofi::Placement,
    settings: &Settings,
) -> Result<Box<dyn net::Network>> {
    match kind {
        Network::Tcp => Ok(Box::new(Tcp::new(node.manager.clone())?)),
        Network::Ofi => Ok(Box::new(ofi::open(settings, placement)?)),
        Network::Mpi => Ok(Box::new(mpi::open(settings)?)),
    }
}
