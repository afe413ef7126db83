//! Choosing and opening the network, for a job whose ranks do not all share memory.

use super::{fabric, interface, link, rank_info::RankInfos, shared::Shared, startup::Startup};
use crate::control::Node;
use crate::net::{self, Endpoint, NodeId, Peer};
use crate::socket::JobKey;
use crate::tcp::{Contact, Directory, Tcp};
use crate::{mpi, ofi};
use ccl_core::sync::Mutex;
use ccl_core::{
    Error, ErrorExt, ErrorKind, Result, Settings, Topology, error, fork::PerProcess, log, settings::Network,
};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Once};

/// What a process opens once, for all its jobs, and keeps.
#[derive(Default)]
struct Opened {
    node: Option<Arc<Node>>,
    /// By network and channel.
    endpoints: Vec<((Network, u8), Arc<Endpoint>)>,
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
    network: Network,
    pub endpoint: Arc<Endpoint>,
    /// Each rank's process, as the control plane and the endpoint know it.
    pub processes: Vec<(NodeId, Peer)>,
    pub key: JobKey,
    /// How many windows of flow control the job's longest link needs.
    pub windows: u32,
    _users: Vec<Arc<()>>,
}

/// An endpoint, and what it calls the processes of a communicator's ranks.
type Route = (Arc<Endpoint>, Arc<[Peer]>);

impl Connection {
    /// The endpoints for a communicator of the job's `ranks`. Over TCP each of its `channels` has its own, so that
    /// workers share no lock and no connection. Otherwise there is one.
    pub fn endpoints(&self, channels: usize, ranks: &[usize], settings: &Settings) -> Result<Vec<Route>> {
        let processes = || ranks.iter().map(|&rank| self.processes[rank]);
        let mut routes = vec![(self.endpoint.clone(), processes().map(|(_, peer)| peer).collect())];
        for channel in (1..channels as u8).filter(|_| self.network == Network::Tcp) {
            let endpoint =
                own_endpoint(&self.node, (Network::Tcp, channel), &ofi::Placement::default(), settings)?;
            let peers = processes().map(|(node, _)| endpoint.add_peer(node, &node.to_le_bytes()));
            routes.push((endpoint.clone(), peers.collect::<Result<_>>()?));
        }
        Ok(routes)
    }
}

/// All ranks call this.
pub fn connect(
    startup: &mut Startup,
    rank_infos: &RankInfos,
    topology: &Topology,
    settings: &Settings,
) -> Result<Connection> {
    let rank = startup.rendezvous.rank();
    let node = own_node(settings);
    let (contacts, advertised) = listen(startup, &node, topology, settings)?;
    let listening = contacts.detail(rank)?.addresses;
    let contacts = Arc::new(contacts);
    let (node, key) = (node?, startup.rendezvous.job_key().unwrap_or(JobKey::NONE));
    node.forgive(contacts.distinct().map(|(_, process)| process.node));
    let users = update_known_processes(&node, &contacts);
    let table = contacts.clone();
    let directory = Directory { key: key.clone(), contact_of: Box::new(move |rank| table.detail(rank).ok()) };
    node.manager.add_directory(directory, contacts.distinct().map(|(rank, process)| (process.node, rank)));
    let (network, mut reason) = choose(startup, settings)?;

    let local_rank = rank_infos.local_rank(rank);
    let number = rank_infos.id.wrapping_add(rank as u64);
    let placement = ofi::Placement { number, local_rank, ranks: rank_infos.ranks(), advertised };
    let mut open = |network| {
        let endpoint = own_endpoint(&node, (network, 0), &placement, settings);
        let addresses = startup.share(endpoint.clone().map(|endpoint| endpoint.address()))?;
        let endpoint = endpoint?;
        let blame = |rank: usize| {
            move |error: Error| error.within(format_args!("start-up: rank {rank}")).blaming(rank)
        };
        let reach = || {
            if network == Network::Mpi {
                mpi::create_comm(settings, addresses.iter().map(Vec::as_slice))?;
            }
            // If every rank can open this one, all have the same key.
            contacts.detail(0).and_then(|first| first.open(&key)).map_err(blame(0))?;
            contacts.expand(|rank, &Announcement { node, .. }| {
                Ok((node, endpoint.add_peer(node, &addresses[rank]).map_err(blame(rank))?))
            })
        };
        let processes = reach();
        // A fabric's round trip is far shorter than that of TCP, and its window fills it.
        let round_trip = startup.rendezvous.round_trip().filter(|_| network == Network::Tcp);
        let megabits = || interface::megabits_at(listening.first()?.ip());
        let windows = round_trip.map_or(1, |round_trip| link::windows(megabits(), round_trip));
        let windows = startup.share(processes.as_ref().map(|_| windows).map_err(Clone::clone))?;
        let processes = processes?;
        let peers = processes.iter().map(|&(_, peer)| peer).collect();
        fabric::check(startup, &endpoint, peers, rank_infos, topology, settings.heartbeat_timeout)?;
        Ok::<_, Error>(Connection {
            node: node.clone(),
            network,
            endpoint,
            processes,
            key: key.clone(),
            windows: windows.distinct().map(|(_, &windows)| windows).max().unwrap_or(1),
            _users: users.clone(),
        })
    };
    let connection = match open(network) {
        Err(error)
            if error.kind() == ErrorKind::Startup
                && settings.network.is_none()
                && network == Network::Ofi =>
        {
            // It would go on trying to reach the other NICs.
            OPENED.get().lock().endpoints.retain(|(kind, it)| kind.0 != network || Arc::strong_count(it) > 1);
            if rank == 0 {
                log!(Warn, "tcp carries the data, since the fabric does not work: {error}");
            }
            reason = "the fabric does not work".into();
            open(Network::Tcp)?
        }
        opened => opened?,
    };
    if network == Network::Tcp && local_rank == 0 {
        warn_of_idle_fabric(&reason);
    }
    let (name, windows) = (connection.endpoint.name(), connection.windows);
    log!(Debug, "rank {rank}: the link needs {windows} windows");
    log!(Info, "rank {rank} uses {name} between hosts, as {reason}; it listens on {listening:?}");
    Ok(connection)
}

/// What every rank needs of each process.
#[derive(Serialize, Deserialize)]
struct Announcement {
    node: NodeId,
    /// The processes whose end it has seen.
    exited: Vec<NodeId>,
}

/// A rank's contact is fetched from these only to connect to it.
type Contacts = Shared<Announcement, Contact>;

/// Listens on the fastest network that works. Gives every rank's contact, and this rank's address on that network.
fn listen(
    startup: &mut Startup,
    node: &Result<Arc<Node>>,
    topology: &Topology,
    settings: &Settings,
) -> Result<(Contacts, Option<IpAddr>)> {
    let rendezvous = &startup.rendezvous;
    let (rank, reached_by, key) = (rendezvous.rank(), rendezvous.local_address(), rendezvous.job_key());
    let contact = |ip| {
        let node = node.clone()?;
        let contact = node.manager.listen_for(ip, key.clone(), settings)?;
        Ok((Announcement { node: contact.node, exited: node.exited() }, contact))
    };
    let is_free = settings.tcp_interface.is_none();
    if let Some(faster) = interface::find_faster(startup, reached_by.filter(|_| is_free), topology)? {
        let contacts = startup.share_with_detail(contact(Some(faster)))?;
        let other = &contacts.detail(fabric::counterpart(topology, rank))?;
        let works = startup.share(Ok(interface::is_reachable(
            other,
            key.as_ref().unwrap_or(&JobKey::NONE),
            settings,
        )))?;
        let Some((failed, _)) = works.distinct().find(|&(_, works)| !works) else {
            return Ok((contacts, Some(faster)));
        };
        if rank == failed {
            log!(
                Info,
                "rank {rank} cannot reach {:?}, so the faster network of {faster} is not used",
                other.addresses
            );
        }
    }
    Ok((startup.share_with_detail(contact(reached_by))?, reached_by))
}

/// Notes a new job's processes, and forgets those that have exited and are in no job any more. A live process is
/// never forgotten, since the two ends count their messages for as long as both live.
fn update_known_processes(node: &Node, contacts: &Contacts) -> Vec<Arc<()>> {
    let known = &mut OPENED.get().lock().known;
    let processes = || contacts.distinct().map(|(_, process)| process);
    let users = processes().map(|process| known.entry(process.node).or_default().users.clone()).collect();
    for id in processes().flat_map(|process| &process.exited) {
        known.entry(*id).and_modify(|process| process.has_exited = true);
    }
    // It may have been a proxy that closed the monitor.
    for process in processes() {
        known.entry(process.node).and_modify(|process| process.has_exited = false);
    }
    let unused = known.extract_if(|_, process| process.has_exited && Arc::strong_count(&process.users) == 1);
    unused.for_each(|(id, _)| node.forget(id));
    users
}

/// The same network on all ranks, and the reason for it.
fn choose(startup: &mut Startup, settings: &Settings) -> Result<(Network, String)> {
    if settings.encrypt {
        return match settings.network {
            _ if startup.rendezvous.job_key().is_none() => {
                Err(error!(Setting, "CCL_ENCRYPT=1 needs a job key, so CCL_JOB_KEY must not be none"))
            }
            None | Some(Network::Tcp) => Ok((Network::Tcp, "CCL_ENCRYPT asks".into())),
            Some(_) => {
                Err(error!(Setting, "CCL_ENCRYPT=1 works only over tcp; unset it, or CCL_ATL_TRANSPORT"))
            }
        };
    }
    if let Some(asked) = settings.network {
        return Ok((asked, "CCL_ATL_TRANSPORT asks".into()));
    }
    let fabrics = startup.share(Ok(ofi::real_fabric(settings)))?;
    let first = fabrics[0].clone().unwrap_or_default();
    let objection = fabrics.distinct().find_map(|(rank, fabric)| match fabric {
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
    let mut opened = OPENED.get().lock();
    let node =
        opened.node.take().map_or_else(|| Node::start(settings.heartbeat_timeout, settings.encrypt), Ok)?;
    let node = opened.node.insert(node);
    if node.manager.encrypts != settings.encrypt {
        return Err(error!(
            Setting,
            "CCL_ENCRYPT must be the same for all jobs of a process that span hosts"
        ));
    }
    Ok(node.clone())
}

fn own_endpoint(
    node: &Node,
    kind: (Network, u8),
    placement: &ofi::Placement,
    settings: &Settings,
) -> Result<Arc<Endpoint>> {
    let mut opened = OPENED.get().lock();
    if let Some((_, endpoint)) = opened.endpoints.iter().find(|opened| opened.0 == kind) {
        return Ok(endpoint.clone());
    }
    let endpoint = open(node, kind, placement, settings).and_then(|it| Endpoint::new(node.manager.node, it));
    let endpoint = endpoint.map_err(|error| match (settings.network, kind.0) {
        (None, Network::Ofi) => error.within("ofi is the default here, and CCL_ATL_TRANSPORT=tcp avoids it"),
        _ => error,
    })?;
    node.drive(&endpoint);
    opened.endpoints.push((kind, endpoint.clone()));
    Ok(endpoint)
}

fn open(
    node: &Node,
    (network, channel): (Network, u8),
    placement: &ofi::Placement,
    settings: &Settings,
) -> Result<Box<dyn net::Network>> {
    let stripes = settings.tcp_streams.map(|streams| streams as u32);
    match network {
        Network::Tcp => Ok(Box::new(Tcp::new(node.manager.clone(), channel, stripes)?)),
        Network::Ofi => {
            let network = ofi::open(settings, placement)?;
            node.manager.add_wakeup(network.wakeup());
            Ok(Box::new(network))
        }
        Network::Mpi => Ok(Box::new(mpi::open(settings)?)),
    }
}
