//! The address and key of a bootstrap root, in 128 bytes.

use super::{
    Rendezvous,
    client::client,
    connect::{Connection, Waiter},
    leader::RemoteRoot,
    root::Root,
    wire::{PROTOCOL, SessionId},
};
use crate::socket::{self, Address, Credential, Dialer, JobKey, Uninherited, random};
use ccl_core::sync::Mutex;
use ccl_core::{
    Deadline, Error, ErrorExt, Result, Settings, error, fork::PerProcess, membership::Identity, thread,
};
use serde::{Deserialize, Serialize};
use std::{
    fmt,
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
};

const MAGIC: [u8; 4] = *b"cclr";

/// What ranks need to find each other. One process makes it and hands it to the ranks by any means.
///
/// It holds the job's key, so treat it as a secret. Its maker need not be a rank, but has to live until the
/// ranks have met.
#[derive(Clone, PartialEq, Eq)]
pub struct UniqueId(Fields);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Fields {
    key: [u8; 32],
    session: SessionId,
    /// Names the root's Unix socket.
    root: u64,
    pid: u32,
    port: u16,
    addresses: Vec<IpAddr>,
}

impl UniqueId {
    /// The length of an id in bytes.
    pub const BYTES: usize = 128;
    pub(super) const TEXT_BYTES: usize = 2 * Self::BYTES;

    /// Makes an id. The first starts a thread that serves all of this process's ids.
    pub fn new() -> Result<Self> {
        static FIRST: PerProcess<Mutex<Option<UniqueId>>> = PerProcess::new();
        let mut first = FIRST.get().lock();
        let first = match &mut *first {
            Some(first) => first,
            none => none.insert(Self::serve(Settings::global()?)?),
        };
        Ok(Self(Fields { session: random()?, ..first.0.clone() }))
    }

    /// The form in which an id travels.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        // `listen` kept only the addresses that fit.
        let _ = self.write(&mut bytes);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave. Padding after it is ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = || error!(InvalidArgument, "these {} bytes are not a unique id of ccl-rs", bytes.len());
        let bytes =
            bytes.get(..Self::BYTES).and_then(|bytes| bytes.strip_prefix(&MAGIC)).ok_or_else(invalid)?;
        let (protocol, rest) = postcard::take_from_bytes::<u32>(bytes).map_err(|_| invalid())?;
        if protocol != PROTOCOL {
            return Err(error!(
                Mismatch,
                "the protocol version is {PROTOCOL} here but {protocol} where the unique id was made; \
                 use one version of ccl-rs on all ranks"
            ));
        }
        postcard::from_bytes(rest).map(Self).map_err(|_| invalid())
    }

    fn write(&self, bytes: &mut [u8; Self::BYTES]) -> postcard::Result<()> {
        postcard::to_slice(&(MAGIC, PROTOCOL, &self.0), bytes).map(drop)
    }

    /// The form for variables and launchers, which take only text.
    pub(super) fn to_text(&self) -> String {
        hex::encode(self.to_bytes())
    }

    pub(super) fn from_text(text: &[u8]) -> Result<Self> {
        Self::from_bytes(&hex::decode(text).unwrap_or_default())
    }

    pub(super) fn session(&self) -> SessionId {
        self.0.session
    }

    pub(super) fn key(&self) -> JobKey {
        JobKey(self.0.key)
    }

    /// A new id and its listener, for ranks on this host.
    pub(super) fn listen_locally() -> Result<(Self, Uninherited)> {
        let (key, session, root) = (random()?, random()?, u64::from_le_bytes(random()?));
        let id = Self(Fields { key, session, root, pid: std::process::id(), port: 0, addresses: Vec::new() });
        let listener =
            socket::listen_locally(&id.local_name()).map_err(Error::system("listen on a Unix socket"))?;
        Ok((id, listener))
    }

    /// A new id and its listeners, for ranks anywhere.
    pub(super) fn listen(settings: &Settings) -> Result<(Self, Vec<Uninherited>)> {
        let (mut id, local) = Self::listen_locally()?;
        let choices =
            [("CCL_KVS_IFACE", &settings.store_interface), ("CCL_TCP_IFACE", &settings.tcp_interface)];
        let choice = choices.into_iter().find_map(|(variable, choice)| Some((variable, choice.as_ref()?)));
        let interfaces = match choice {
            Some((variable, choice)) => socket::choose_interfaces(variable, choice)?.drain(..1).collect(),
            None => socket::interfaces()?,
        };
        let only = choice.and(interfaces.first()).map(|interface| interface.ip);
        let addresses = interfaces.iter().map(|interface| interface.ip);
        id.0.addresses = addresses.filter(|ip| only.is_some() || !ip.is_loopback()).collect();
        if id.0.addresses.is_empty() {
            return Ok((id, vec![local]));
        }
        let tcp = socket::listen_in_range(only, settings.tcp_ports.as_ref())?;
        id.0.port = socket::local_address(&tcp).map_or(0, |address| address.port());
        while id.write(&mut [0; Self::BYTES]).is_err() {
            id.0.addresses.pop();
        }
        Ok((id, vec![local, tcp]))
    }

    fn serve(settings: &Settings) -> Result<Self> {
        let (id, listeners) = Self::listen(settings)?;
        let mut root = Root::new(listeners, Credential::for_key(id.key(), settings), settings)?;
        thread::spawn("ccl-root", move || {
            loop {
                root.poll(None);
            }
        })?;
        Ok(id)
    }

    fn local_name(&self) -> String {
        format!("ccl-rs/root/{:016x}", self.0.root)
    }

    /// Connects to the root, which is known to have been listening and to belong to `root_rank`.
    pub(super) fn connect(
        &self,
        credential: Credential,
        root_rank: Option<usize>,
        waiter: &mut Waiter,
    ) -> Result<Connection> {
        let mut dialer = Dialer::new([Address::Local(self.local_name())], credential.clone());
        if let Some(socket) = waiter.dial(&mut dialer, is_turned_away)? {
            return Ok(Connection::remote(socket, self.0.session, credential, root_rank));
        }
        let own = socket::interfaces()?;
        let mut foreign = self.0.addresses.clone();
        foreign.retain(|ip| own.iter().all(|own| own.ip != *ip));
        let Some(host) = foreign.first().filter(|_| dialer.has_failed(&[ErrorKind::ConnectionRefused]))
        else {
            return Err(self.unreachable(&Identity::own().host, root_rank, &dialer));
        };
        let root =
            RemoteRoot { label: &[], session: self.0.session, credential: &credential, rank: root_rank };
        root.connect(waiter, |waiter| {
            let addresses = foreign.iter().map(|&ip| Address::Tcp(SocketAddr::new(ip, self.0.port)));
            let mut dialer = Dialer::new(addresses, credential.clone());
            let mut deadline = Deadline::new(waiter.settings.heartbeat_timeout, None);
            let socket = waiter.dial(&mut dialer, |dialer| {
                // A busy listener lets connections time out, or resets them.
                let is_busy = dialer.has_failed(&[ErrorKind::TimedOut, ErrorKind::ConnectionReset]);
                let is_hopeless = deadline.has_expired() || is_turned_away(dialer) && !is_busy;
                is_hopeless && dialer.failures().all(|failure| failure.is_some())
            })?;
            let socket = socket.ok_or_else(|| self.unreachable(host, root_rank, &dialer))?;
            Ok(Connection::remote(socket, self.0.session, credential.clone(), root_rank))
        })
    }

    fn unreachable(&self, host: &dyn fmt::Display, root_rank: Option<usize>, dialer: &Dialer) -> Error {
        let maker =
            root_rank.map_or("the process where the ranks meet".into(), |rank| format!("rank {rank}"));
        let maker = format!("{maker} (host {host}, pid {})", self.0.pid);
        let error = if dialer.has_failed(&[ErrorKind::PermissionDenied]) {
            error!(
                Startup,
                "{maker} has another job key; CCL_JOB_KEY and CCL_ENCRYPT must be the same on all ranks (tried {dialer})"
            )
        } else if dialer.has_failed(&[ErrorKind::ConnectionRefused]) {
            error!(
                RankLost,
                "{maker} died or left during start-up, or is cut off from this rank (tried {dialer})"
            )
        } else {
            error!(Startup, "cannot reach {maker}; CCL_KVS_IFACE chooses its interface (tried {dialer})")
        };
        root_rank.into_iter().fold(error, Error::blaming)
    }
}

fn is_turned_away(dialer: &Dialer) -> bool {
    dialer.has_failed(&[ErrorKind::ConnectionRefused, ErrorKind::PermissionDenied])
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Fields { pid, port, addresses, .. } = &self.0;
        out.debug_struct("UniqueId")
            .field("pid", pid)
            .field("addresses", addresses)
            .field("port", port)
            .finish_non_exhaustive()
    }
}

/// The client of `rank` among the `size` ranks that hold `id`.
pub fn from_unique_id(
    id: &UniqueId,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Result<Box<dyn Rendezvous>> {
    let id = id.clone();
    client(rank, size, settings, move |waiter| {
        id.connect(Credential::for_key(id.key(), waiter.settings), None, waiter)
    })
}
