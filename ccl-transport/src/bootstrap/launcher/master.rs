//! Session at an agreed host and port, where rank 0 listens.

use super::Variables;
use crate::{
    bootstrap::{
        JobKey, Rendezvous, client,
        connect::{Connection, Waiter},
        root::Root,
        threads::alone,
        wire::SessionId,
    },
    socket::{self, Address, Dialer, Uninherited},
};
use ccl_core::{Result, Settings, error, membership::Identity};
use rustix::io::Errno;
use std::{
    fmt,
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// Rank 0 opens a new root for each session, so they need no ids.
const ONLY_SESSION: SessionId = [0; 16];
/// How long rank 0 asks whoever has its port whether that is another rank 0.
const PROBE_TIME: Duration = Duration::from_millis(500);
/// A host's name may be registered only when it starts, or move when it restarts.
const RESOLVE_AGAIN: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Master {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Master {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

pub fn client((rank, size): (usize, usize), settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    if size == 1 {
        return Ok(alone());
    }
    Master::new(Variables(&settings.environment))?.client((rank, size), "", settings)
}

/// The client of `rank` among the `size` ranks that meet at `host:port`, whatever launched them.
pub fn from_address(
    address: &str,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Result<Box<dyn Rendezvous>> {
    let master = address.trim().rsplit_once(':').and_then(|(host, port)| {
        let (host, port) = (host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?);
        (!host.is_empty() && port != 0).then_some(Master { host, port })
    });
    let master =
        master.ok_or_else(|| error!(InvalidArgument, "the address {address:?} is not a host and a port"))?;
    master.client((rank, size), "", settings)
}

impl Master {
    pub(super) fn new(variables: Variables) -> Result<Self> {
        variables.require(&["MASTER_ADDR", "MASTER_PORT"])?;
        let host = variables.0.read("MASTER_ADDR", "", |text| {
            let host = text.trim_matches(['[', ']']);
            let plausible =
                !host.contains(['/', ' ']) && host.matches(':').count() != 1 && !host.contains(']');
            plausible
                .then(|| host.to_owned())
                .ok_or_else(|| "a host name or an IP address, without a port".into())
        })?;
        Ok(Self { host, port: variables.number("MASTER_PORT", 1..=65535)? as u16 })
    }

    /// Ranks whose `job` differs are kept apart even without a key.
    pub fn client(
        self,
        (rank, size): (usize, usize),
        job: &str,
        settings: &Settings,
    ) -> Result<Box<dyn Rendezvous>> {
        let secret = JobKey::from_settings(settings);
        let key = secret.clone().unwrap_or(JobKey::NONE).derive(job.as_bytes());
        client::client(rank, size, settings, move |waiter| {
            let keyed = secret.map(|_| key.clone());
            let socket = if rank == 0 {
                match self.listen(keyed.is_some()) {
                    Ok(listeners) => {
                        return Connection::with_root(
                            Root::new(listeners, key, waiter.settings)?,
                            ONLY_SESSION,
                            keyed,
                        );
                    }
                    Err(cause) => self.join_other_root(&cause, key, waiter)?,
                }
            } else {
                waiter.missing = vec![0];
                self.dial(&key, waiter)?
            };
            Ok(Connection::remote(socket, ONLY_SESSION, keyed, Some(0)))
        })
    }

    /// Whether `host` means loopback on every host, which a name that only resolves to it here does not.
    fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
            || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let loopback = LOOPBACK.map(|ip| SocketAddr::new(ip, self.port)).to_vec();
        if self.host.eq_ignore_ascii_case("localhost") {
            return Ok(loopback);
        }
        match (&*self.host, self.port).to_socket_addrs() {
            Ok(addresses) => Ok(addresses.collect()),
            // Hosts often cannot resolve their own name.
            Err(_) if self.host.eq_ignore_ascii_case(&Identity::own().host) => Ok(loopback),
            Err(cause) => Err(cause),
        }
    }

    fn listen(&self, keyed: bool) -> io::Result<Vec<Uninherited>> {
        if !self.is_loopback() {
            if !keyed {
                socket::warn_without_key(None);
            }
            return Ok(vec![socket::listen_at(None, self.port)?]);
        }
        // Other ranks may spell loopback another way. A host may lack one of the two families.
        let named = self.host.parse().ok().filter(|ip| !LOOPBACK.contains(ip));
        let absent = |cause: &io::Error| {
            matches!(Errno::from_io_error(cause), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
        };
        let attempts = named.into_iter().chain(LOOPBACK).map(|ip| socket::listen_at(Some(ip), self.port));
        let listeners: Vec<_> =
            attempts.filter(|attempt| !attempt.as_ref().is_err_and(absent)).collect::<io::Result<_>>()?;
        if listeners.is_empty() { Err(Errno::ADDRNOTAVAIL.into()) } else { Ok(listeners) }
    }

    /// If another rank 0 has the port, joining it lets every rank know.
    fn join_other_root(&self, cause: &io::Error, key: JobKey, waiter: &mut Waiter) -> Result<OwnedFd> {
        let mut socket = None;
        if cause.kind() == ErrorKind::AddrInUse {
            let mut dialer =
                Dialer::new(LOOPBACK.map(|ip| Address::Tcp(SocketAddr::new(ip, self.port))), key);
            let since = Instant::now();
            let should_stop = |dialer: &Dialer| {
                since.elapsed() > PROBE_TIME || dialer.failures().all(|kind| kind.is_some())
            };
            socket = waiter.dial(&mut dialer, should_stop)?;
        }
        socket.ok_or_else(|| {
            error!(Startup, "rank 0 cannot listen on {self}: {cause}; set MASTER_PORT to a free port")
        })
    }

    fn dial(&self, key: &JobKey, waiter: &mut Waiter) -> Result<OwnedFd> {
        let mut addresses = self.await_addresses(waiter)?;
        let dial =
            |addresses: &[SocketAddr]| Dialer::new(addresses.iter().copied().map(Address::Tcp), key.clone());
        let mut dialer = dial(&addresses);
        loop {
            let since = Instant::now();
            let denied =
                |dialer: &Dialer| dialer.failures().any(|kind| kind == Some(ErrorKind::PermissionDenied));
            if let Some(socket) =
                waiter.dial(&mut dialer, |dialer| denied(dialer) || since.elapsed() > RESOLVE_AGAIN)?
            {
                return Ok(socket);
            }
            if denied(&dialer) {
                return Err(error!(
                    Startup,
                    "rank 0 at {self} has another job key: CCL_JOB_KEY differs, or another job uses that port"
                ));
            }
            if let Some(now) =
                self.resolve().ok().filter(|now| !now.iter().all(|address| addresses.contains(address)))
            {
                addresses = now;
                dialer = dial(&addresses);
            }
        }
    }

    /// A name that does not resolve for as long as a host may be silent is taken for a mistake.
    pub fn await_addresses(&self, waiter: &mut Waiter) -> Result<Vec<SocketAddr>> {
        let since = Instant::now();
        loop {
            let cause = match self.resolve() {
                Ok(addresses) => return Ok(addresses),
                Err(cause) => cause,
            };
            if waiter.settings.heartbeat_timeout.is_some_and(|limit| since.elapsed() > limit) {
                return Err(error!(Startup, "cannot resolve the host name in {self}: {cause}"));
            }
            waiter.sleep(Duration::from_millis(500), format_args!("{self}: {cause}"))?;
        }
    }
}
