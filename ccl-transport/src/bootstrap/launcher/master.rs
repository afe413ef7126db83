//! Start-up at an agreed host and port, where rank 0 listens.

use super::{
    endpoint::{Endpoint, LOOPBACK},
    torch::TcpStore,
    variables::Variables,
};
use crate::{
    bootstrap::{
        JobKey, Rendezvous, client,
        connect::{Connection, Waiter},
        kvs::connect_through,
        leader::{MAX_RANKS_WITHOUT_LEADERS, RemoteRoot},
        threads::alone,
        wire::SessionId,
    },
    socket::{self, Address, Credential, Dialer, Stream, Uninherited},
};
use ccl_core::{Error, ErrorExt, Result, Settings, error};
use rustix::io::Errno;
use std::{
    io::{self, ErrorKind::*},
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    time::{Duration, Instant},
};

/// Rank 0 opens a new root for each session, so they need no ids.
const ONLY_SESSION: SessionId = [0; 16];
/// Below the ports that Linux hands out by itself.
const JOB_PORTS: RangeInclusive<usize> = 20000..=29999;
/// How long a listener may be silent before it is asked whether it is PyTorch's store.
const GREETING_TIME: Duration = Duration::from_millis(50);
/// How long rank 0 waits for a greeting from whoever has its port.
const INQUIRY_TIME: Duration = Duration::from_millis(500);
/// A host's name may move when it restarts.
const RESOLVE_AGAIN: Duration = Duration::from_secs(5);

pub struct Master {
    pub endpoint: Endpoint,
    /// Ranks for which this differs are kept apart even if their keys are the same.
    job: String,
}

/// What answers at the port.
enum Found {
    Root(Stream),
    /// A root, with what came of each address.
    OtherKey(String),
    Store(TcpStore),
    Nothing,
}

/// At `MASTER_ADDR` and `MASTER_PORT`.
pub fn client((rank, size): (usize, usize), settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    if size == 1 {
        return Ok(alone());
    }
    Master::new(Variables(&settings.environment))?.client((rank, size), settings)
}

/// The part of `rank` among the `size` ranks that meet at `host:port`, whatever launched them.
pub fn from_address(
    address: &str,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Result<Box<dyn Rendezvous>> {
    let endpoint = address.trim().rsplit_once(':').and_then(|(host, port)| {
        let host = host.trim_matches(['[', ']']).to_owned();
        let port = port.parse().ok()?;
        (!host.is_empty() && port != 0).then_some(Endpoint { host, port })
    });
    let endpoint = endpoint
        .ok_or_else(|| error!(InvalidArgument, "the address {address:?} is not a host and a port"))?;
    Master { endpoint, job: String::new() }.client((rank, size), settings)
}

fn master_addr(variables: Variables) -> Result<String> {
    variables.0.read("MASTER_ADDR", "", |text| {
        let host = text.trim_matches(['[', ']']);
        let is_plausible = !host.contains(['/', ' ', ']']) && host.matches(':').count() != 1;
        is_plausible
            .then(|| host.to_owned())
            .ok_or_else(|| "a host name or an IP address, without a port".into())
    })
}

impl Master {
    pub fn new(variables: Variables) -> Result<Self> {
        variables.require(&["MASTER_ADDR", "MASTER_PORT"])?;
        let host = master_addr(variables)?;
        let port = variables.number("MASTER_PORT", 1..=65535)? as u16;
        Ok(Self { endpoint: Endpoint { host, port }, job: String::new() })
    }

    /// For a launcher that names the `job` and the host of rank 0, which is `None` if there is only one host.
    /// `MASTER_ADDR` and `MASTER_PORT` go before what follows from those.
    pub fn for_job(first_host: Option<&str>, job: &str, settings: &Settings) -> Result<Self> {
        let variables = Variables(&settings.environment);
        let host = match first_host {
            None => LOOPBACK[0].to_string(),
            Some(_) if variables.has("MASTER_ADDR") => master_addr(variables)?,
            Some(host) => host.to_owned(),
        };
        let port = if variables.has("MASTER_PORT") {
            variables.number("MASTER_PORT", 1..=65535)?
        } else {
            let ports = settings.tcp_ports.clone().unwrap_or(JOB_PORTS);
            let JobKey([low, high, ..]) = JobKey::from_text(job);
            ports.start() + usize::from(u16::from_le_bytes([low, high])) % ports.clone().count()
        };
        Ok(Self { endpoint: Endpoint { host, port: port as u16 }, job: job.to_owned() })
    }

    pub fn client(self, (rank, size): (usize, usize), settings: &Settings) -> Result<Box<dyn Rendezvous>> {
        let credential = Credential::for_public(JobKey::from_text(&self.job), settings);
        client::client(rank, size, settings, move |waiter| match rank {
            0 => self.open_root(size, credential, waiter),
            _ => self.join_root(rank, credential, waiter),
        })
    }

    fn open_root(&self, size: usize, credential: Credential, waiter: &mut Waiter) -> Result<Connection> {
        let Endpoint { port, .. } = self.endpoint;
        let cause = match self.listen(size, Variables(&waiter.settings.environment)) {
            Ok(mut listeners) => {
                if credential.is_user() || size > MAX_RANKS_WITHOUT_LEADERS {
                    // If the name is taken, this host's ranks use TCP like the others.
                    listeners.extend(socket::listen_locally(&local_name(port)));
                }
                return Connection::with_root(listeners, ONLY_SESSION, credential, waiter.settings);
            }
            Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
                return Err(Error::system(format_args!("listen on {}", self.endpoint))(cause));
            }
            Err(cause) => cause,
        };
        if cause.kind() == AddrInUse {
            let since = Instant::now();
            let mut give_up =
                |dialer: &Dialer| since.elapsed() > INQUIRY_TIME || dialer.failures().all(|it| it.is_some());
            match self.find(&self.endpoint.on_loopback(), &credential, &mut give_up, waiter)? {
                // Joining another rank 0 lets every rank know that there are two.
                Found::Root(socket) => {
                    return Ok(Connection::remote(socket, ONLY_SESSION, credential, Some(0)));
                }
                Found::Store(store) => return connect_through(store, 0, Credential::for_public, waiter),
                Found::OtherKey(_) | Found::Nothing => {}
            }
        }
        Err(error!(
            Startup,
            "rank 0 cannot listen on {}: {cause}; set MASTER_PORT to a free port", self.endpoint
        ))
    }

    /// Whether all ranks are sure to come through loopback. Some Kubernetes operators give rank 0 `localhost`, and
    /// the others its real name.
    fn stays_on_loopback(&self, size: usize, variables: Variables) -> bool {
        let is_loopback = self.endpoint.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        match variables.count("LOCAL_WORLD_SIZE") {
            Some(local_size) => local_size >= size && (is_loopback || self.endpoint.is_localhost()),
            None => is_loopback && !variables.has("KUBERNETES_SERVICE_HOST"),
        }
    }

    fn listen(&self, size: usize, variables: Variables) -> io::Result<Vec<Uninherited>> {
        let Endpoint { host, port } = &self.endpoint;
        if !self.stays_on_loopback(size, variables) {
            return Ok(vec![socket::listen_at(None, *port)?]);
        }
        // Other ranks may spell loopback another way. A host may lack one of the two families.
        let named = host.parse().ok().filter(|ip| !LOOPBACK.contains(ip));
        let mut listeners = Vec::new();
        for ip in named.into_iter().chain(LOOPBACK) {
            match socket::listen_at(Some(ip), *port) {
                Err(cause)
                    if matches!(
                        Errno::from_io_error(&cause),
                        Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT)
                    ) => {}
                listener => listeners.push(listener?),
            }
        }
        if listeners.is_empty() { Err(Errno::ADDRNOTAVAIL.into()) } else { Ok(listeners) }
    }

    fn join_root(&self, rank: usize, credential: Credential, waiter: &mut Waiter) -> Result<Connection> {
        waiter.missing = vec![0];
        if is_this_host(&self.endpoint.await_addresses(waiter)?)? {
            return self.join_on_this_host(rank, credential, waiter);
        }
        let label = format!("{} {}", self.endpoint, self.job);
        let root = RemoteRoot {
            label: label.as_bytes(),
            session: ONLY_SESSION,
            credential: &credential,
            rank: Some(0),
        };
        root.connect(waiter, |waiter| self.join_directly(rank, credential.clone(), waiter))
    }

    /// In a large job rank 0 is this host's leader, and shares its tables over a Unix socket.
    fn join_on_this_host(
        &self,
        rank: usize,
        credential: Credential,
        waiter: &mut Waiter,
    ) -> Result<Connection> {
        if waiter.size <= MAX_RANKS_WITHOUT_LEADERS {
            return self.join_directly(rank, credential, waiter);
        }
        if let Some(socket) = self.dial_locally(&credential, waiter)? {
            return Ok(Connection::remote(socket, ONLY_SESSION, credential, Some(0)));
        }
        let mut direct = self.join_directly(rank, credential, waiter)?;
        // It was not there yet.
        if direct.session == ONLY_SESSION
            && !socket::is_local(&direct.socket)
            && let Some(socket) = self.dial_locally(&direct.credential, waiter)?
        {
            direct.socket = socket;
        }
        Ok(direct)
    }

    fn join_directly(&self, rank: usize, credential: Credential, waiter: &mut Waiter) -> Result<Connection> {
        let endpoint = &self.endpoint;
        loop {
            waiter.missing = vec![0];
            let addresses = endpoint.await_addresses(waiter)?;
            let mut resolved_at = Instant::now();
            let mut has_moved = |_: &Dialer| {
                if resolved_at.elapsed() < RESOLVE_AGAIN {
                    return false;
                }
                resolved_at = Instant::now();
                endpoint.resolve().is_ok_and(|now| now.iter().any(|address| !addresses.contains(address)))
            };
            match self.find(&addresses, &credential, &mut has_moved, waiter)? {
                Found::Root(socket) => {
                    return Ok(Connection::remote(socket, ONLY_SESSION, credential, Some(0)));
                }
                Found::OtherKey(tried) => {
                    return Err(error!(
                        Startup,
                        "cannot prove the job's key to rank 0 at {endpoint} ({tried}); set CCL_JOB_KEY to the same \
                         secret on every rank, which hosts without a shared home folder need, or see whether \
                         another job uses that port"
                    ));
                }
                Found::Store(store) => match connect_through(store, rank, Credential::for_public, waiter) {
                    // The store was on its way out, and rank 0 will find the port free.
                    Err(error)
                        if error.kind() == ccl_core::ErrorKind::Startup
                            && TcpStore::probe(endpoint, &addresses, waiter)?.is_none() => {}
                    outcome => return outcome,
                },
                Found::Nothing => {
                    let pause = waiter.pause();
                    waiter.sleep(pause, format_args!("{endpoint}, which closes each connection"))?;
                }
            }
        }
    }

    /// Dials until something answers, or until `give_up`.
    fn find(
        &self,
        addresses: &[SocketAddr],
        credential: &Credential,
        give_up: &mut dyn FnMut(&Dialer) -> bool,
        waiter: &mut Waiter,
    ) -> Result<Found> {
        if credential.is_user() && is_this_host(addresses)? {
            if let Some(socket) = self.dial_locally(credential, waiter)? {
                return Ok(Found::Root(socket));
            }
            // A root that greets us over TCP has its Unix socket too, so a job on one host never needs the key file.
            // But the first to greet may be the last job's root, which is gone a moment later.
            for _ in 0..2 {
                match self.dial(addresses, credential.without_key_file(), give_up, waiter)? {
                    Found::OtherKey(_) => {}
                    found => return Ok(found),
                }
                if let Some(socket) = self.dial_locally(credential, waiter)? {
                    return Ok(Found::Root(socket));
                }
            }
        }
        self.dial(addresses, credential.clone(), give_up, waiter)
    }

    /// PyTorch's store ignores our greeting, or in some versions hangs up. Either is a reason to ask in its words.
    fn dial(
        &self,
        addresses: &[SocketAddr],
        credential: Credential,
        give_up: &mut dyn FnMut(&Dialer) -> bool,
        waiter: &mut Waiter,
    ) -> Result<Found> {
        let mut dialer = Dialer::new(addresses.iter().copied().map(Address::Tcp), credential);
        let mut tolerated = GREETING_TIME;
        loop {
            let mut heard_at = Instant::now();
            let mut is_suspect = false;
            let mut has_given_up = false;
            let socket = waiter.dial(&mut dialer, |dialer| {
                if !dialer.awaits_greeting() {
                    heard_at = Instant::now();
                }
                let has_hung_up =
                    !dialer.awaits_greeting() && dialer.has_failed(&[UnexpectedEof, ConnectionReset]);
                is_suspect = has_hung_up || heard_at.elapsed() > tolerated;
                has_given_up = has_hung_up || give_up(dialer);
                is_suspect || has_given_up || dialer.has_failed(&[PermissionDenied])
            })?;
            if let Some(socket) = socket {
                return Ok(Found::Root(socket));
            }
            if dialer.has_failed(&[PermissionDenied]) {
                return Ok(Found::OtherKey(dialer.to_string()));
            }
            if is_suspect && let Some(store) = TcpStore::probe(&self.endpoint, addresses, waiter)? {
                return Ok(Found::Store(store));
            }
            if has_given_up || give_up(&dialer) {
                return Ok(Found::Nothing);
            }
            tolerated *= 4;
        }
    }

    fn dial_locally(&self, credential: &Credential, waiter: &mut Waiter) -> Result<Option<Stream>> {
        let mut dialer = Dialer::new([Address::Local(local_name(self.endpoint.port))], credential.clone());
        waiter.dial(&mut dialer, |dialer| {
            dialer.has_failed(&[ConnectionRefused, PermissionDenied, InvalidData])
        })
    }
}

/// The Unix socket of the rank 0 that has `port`.
fn local_name(port: u16) -> String {
    format!("ccl-rs/master/{}/{port}", rustix::process::geteuid().as_raw())
}

fn is_this_host(addresses: &[SocketAddr]) -> Result<bool> {
    if addresses.iter().any(|address| address.ip().is_loopback() || address.ip().is_unspecified()) {
        return Ok(true);
    }
    Ok(socket::interfaces()?.iter().any(|own| addresses.iter().any(|address| address.ip() == own.ip)))
}
