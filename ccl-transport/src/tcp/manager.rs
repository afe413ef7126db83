//! What the ranks' threads share with the connector: who lives where, which calls to make, and the results.

use super::{
    Contact, StallDetector,
    address_book::{AddressBook, Directory, Entry},
};
use crate::{
    net::NodeId,
    socket::{
        self, Credential, JobKey, Stream, Uninherited, listen_at, listen_in_range, local_address, random,
    },
};
use ccl_core::sync::{Mutex, MutexGuard};
use ccl_core::{Error, ErrorExt, Result, Settings};
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};
use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

/// Each address costs a descriptor here, and an attempt at the other end.
const MAX_ADDRESSES: usize = 4;

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// Slot 0 has messages both ways, so that each carries the acknowledgement of the last, and a pair has one for
    /// each channel. The others go one way. Among them is credit: a process that exits with unread bytes on a
    /// connection resets it and loses what it had yet to send there, so nothing that it may leave unread goes with
    /// its data.
    Data { channel: u8, slot: u8 },
    /// The caller's questions, and their answers.
    Control,
    /// Stays open, so that its close shows the caller that the other process has ended.
    Monitor,
}

impl Purpose {
    /// Whether both ends use the connection alike, so that it does not matter which has made it.
    pub(super) fn is_shared(self) -> bool {
        matches!(self, Self::Data { slot: 0, .. })
    }

    fn is_of_channel(self, own: u8) -> bool {
        matches!(self, Self::Data { channel, .. } if channel == own)
    }
}

/// Why a process cannot be reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unreachable {
    /// Its kernel has closed a connection that the process itself never closes.
    Exited(String),
    /// Nobody listens there any more, or a firewall says so.
    Refused(String),
    /// Its host does not answer.
    Silent(String),
    /// Its host answers, but data does not get through.
    Stalled(String),
}

impl fmt::Display for Unreachable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Exited(why) | Self::Refused(why) | Self::Silent(why) | Self::Stalled(why)) = self;
        out.write_str(why)
    }
}

/// A connection, or the news that there will be none.
pub struct Connection {
    pub node: NodeId,
    pub purpose: Purpose,
    pub outgoing: bool,
    pub socket: Result<Stream, Unreachable>,
}

#[derive(Default)]
pub(super) struct Requests {
    pub address_book: AddressBook,
    pub new_listeners: Vec<Uninherited>,
    pub calls: Vec<(NodeId, Purpose)>,
    /// Links for the data network to pick up.
    established: Vec<Connection>,
    pub new_wakeups: Vec<Arc<Uninherited>>,
    listening: Vec<SocketAddr>,
    new_stall_detectors: Vec<StallDetector>,
}

pub struct ConnectionManager {
    pub node: NodeId,
    pub encrypts: bool,
    pub(super) secret: JobKey,
    pub(super) waker: Uninherited,
    has_established: AtomicBool,
    requests: Mutex<Requests>,
}

impl ConnectionManager {
    pub fn new(encrypts: bool) -> Result<Self> {
        let (node, secret) = (NodeId::from_le_bytes(random()?), JobKey::random()?);
        let waker = Uninherited::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
            .map_err(Error::system("make an eventfd"))?;
        Ok(Self {
            node,
            encrypts,
            secret,
            waker,
            has_established: AtomicBool::new(false),
            requests: Mutex::default(),
        })
    }

    /// For connections to the listener that has this secret.
    pub fn credential(&self, secret: JobKey) -> Credential {
        let mut credential = Credential::from(secret);
        credential.encrypts = self.encrypts;
        credential
    }

    /// Listens where the settings say, or else on the address by which a job's rendezvous was reached.
    pub fn listen_for(
        &self,
        reached_by: Option<IpAddr>,
        key: Option<JobKey>,
        settings: &Settings,
    ) -> Result<Contact> {
        let ips = match &settings.tcp_interface {
            Some(choice) => {
                let chosen = socket::choose_interfaces("CCL_TCP_IFACE", choice)?;
                chosen.iter().map(|interface| interface.ip).take(MAX_ADDRESSES).collect()
            }
            None => vec![reached_by.unwrap_or(Ipv4Addr::LOCALHOST.into())],
        };
        self.listen(&ips, settings.tcp_ports.as_ref(), &key.unwrap_or(JobKey::NONE))
    }

    /// Listens on these addresses, all on one port, and makes the contact for a job with this key.
    pub fn listen(
        &self,
        ips: &[IpAddr],
        ports: Option<&RangeInclusive<usize>>,
        key: &JobKey,
    ) -> Result<Contact> {
        let mut requests = self.requests();
        for &ip in ips {
            if requests.listening.iter().all(|address| address.ip() != ip) {
                let same_port =
                    requests.listening.first().and_then(|first| listen_at(Some(ip), first.port()).ok());
                let listener = same_port.map_or_else(|| listen_in_range(Some(ip), ports), Ok)?;
                requests.listening.extend(local_address(&listener));
                requests.new_listeners.push(listener);
            }
        }
        self.wake();
        let address = |&ip: &IpAddr| requests.listening.iter().find(|address| address.ip() == ip).copied();
        Ok(Contact::new(self.node, ips.iter().filter_map(address).collect(), &self.secret, key))
    }

    /// Notes how to reach a process of the job that has this key.
    pub fn add_contact(&self, contact: &Contact, key: &JobKey) -> Result<()> {
        let secret = contact.open(key)?;
        self.requests()
            .address_book
            .0
            .insert(contact.node, Entry::Fetched((contact.addresses.clone(), secret)));
        Ok(())
    }

    /// Notes where to fetch the contacts of a job's `processes`, each of which is given with one of its ranks.
    pub(crate) fn add_directory(
        &self,
        directory: Directory,
        processes: impl Iterator<Item = (NodeId, usize)>,
    ) {
        let directory = Arc::new(directory);
        let entries = processes.map(|(node, rank)| (node, Entry::Listed(directory.clone(), rank)));
        self.requests().address_book.0.extend(entries);
    }

    pub(crate) fn remove_contact(&self, node: NodeId) {
        self.requests().address_book.0.remove(&node);
    }

    /// Where a process listens.
    pub(crate) fn addresses(&self, node: NodeId) -> Vec<SocketAddr> {
        self.requests().address_book.get(node).map(|(addresses, _)| addresses).unwrap_or_default()
    }

    /// Asks for a connection.
    pub(crate) fn connect(&self, node: NodeId, purpose: Purpose) {
        let mut requests = self.requests();
        if !requests.established.iter().any(|connection| connection.answers(node, purpose)) {
            requests.calls.push((node, purpose));
            self.wake();
        }
    }

    /// Has the control thread check that what is sent on a connection arrives.
    pub(super) fn detect_stalls(&self, node: NodeId, socket: &Arc<Stream>) {
        self.requests().new_stall_detectors.push(StallDetector::new(node, socket));
    }

    pub(crate) fn new_stall_detectors(&self) -> Vec<StallDetector> {
        std::mem::take(&mut self.requests().new_stall_detectors)
    }

    /// Wakes the control thread.
    pub(crate) fn wake(&self) {
        // It fails only when it has been rung beyond counting.
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }

    pub(super) fn deliver(&self, connection: Connection) {
        let mut requests = self.requests();
        requests.calls.retain(|&(node, purpose)| !connection.answers(node, purpose));
        requests.established.push(connection);
        self.has_established.store(true, Ordering::Release);
    }

    pub(super) fn collect(&self, channel: u8) -> Vec<Connection> {
        if !self.has_established.load(Ordering::Acquire) {
            return Vec::new();
        }
        let established = &mut self.requests().established;
        let own =
            established.extract_if(.., |connection| connection.purpose.is_of_channel(channel)).collect();
        self.has_established.store(!established.is_empty(), Ordering::Relaxed);
        own
    }

    pub(super) fn has_uncollected(&self, node: NodeId, channel: u8) -> bool {
        self.requests().established.iter().any(|it| it.node == node && it.purpose.is_of_channel(channel))
    }

    /// Has the control thread look after the data network whenever this epoll set becomes ready.
    pub(crate) fn add_wakeup(&self, set: Arc<Uninherited>) {
        self.requests().new_wakeups.push(set);
        self.wake();
    }

    pub(super) fn requests(&self) -> MutexGuard<'_, Requests> {
        self.requests.lock()
    }
}

impl Connection {
    /// Whether this makes a call needless.
    fn answers(&self, node: NodeId, purpose: Purpose) -> bool {
        (self.node, self.purpose) == (node, purpose) && (self.outgoing || purpose.is_shared())
    }
}
