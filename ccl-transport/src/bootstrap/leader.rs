//! In a large job, the first rank of each host becomes its leader, and the others reach the root through it.
//!
//! The leaders form a tree, so that no process sends the table of all ranks more than a few times. Wherever a step
//! fails, the rank or the leader turns to the root itself.

use super::{
    connect::{Connection, Service, Waiter},
    relay::Relay,
    server::Server,
    wire::{self, MAX_REQUEST, Path, Reply, Request, SessionId},
};
use crate::socket::{self, Address, Credential, Dialer, Frames, JobKey, Stream, Uninherited};
use ccl_core::{ErrorExt, Result, membership::Identity};
use rustix::event::PollFd;
use std::{io::ErrorKind::*, time::Duration};

/// Up to this size, the root serves all ranks itself.
pub const MAX_RANKS_WITHOUT_LEADERS: usize = 32;

/// A root on another host, as ranks know it before they connect.
pub struct RemoteRoot<'a> {
    /// Ranks of one host that give the same bytes share a leader.
    pub label: &'a [u8],
    pub session: SessionId,
    pub credential: &'a Credential,
    pub rank: Option<usize>,
}

impl RemoteRoot<'_> {
    /// Only the leader, or a rank that has none, calls `connect_directly`.
    pub fn connect(
        &self,
        waiter: &mut Waiter,
        connect_directly: impl FnOnce(&mut Waiter) -> Result<Connection>,
    ) -> Result<Connection> {
        if waiter.size <= MAX_RANKS_WITHOUT_LEADERS {
            return connect_directly(waiter);
        }
        let digest = JobKey::NONE.derive(self.label).derive(&self.session);
        let user = rustix::process::geteuid().as_raw();
        let name = format!("ccl-rs/leader/{}/{user}/{}", wire::PROTOCOL, hex::encode(&digest.0[..12]));
        loop {
            match socket::listen_locally(&name) {
                Ok(listener) => {
                    let direct = connect_directly(waiter)?;
                    // If it has found another root than expected, the next rank has to find that too.
                    return if direct.session == self.session {
                        lead(listener, direct, waiter)
                    } else {
                        Ok(direct)
                    };
                }
                Err(cause) if cause.kind() == AddrInUse => {}
                Err(_) => return connect_directly(waiter),
            }
            let mut dialer = Dialer::new([Address::Local(name.clone())], self.credential.clone());
            let has_failed = |dialer: &Dialer| dialer.failures().flatten().any(|kind| kind != WouldBlock);
            let socket = waiter.dial(&mut dialer, has_failed);
            if let Some(socket) =
                socket.map_err(|error| error.within("this host's leader has not reached the root"))?
            {
                return Ok(Connection::remote(socket, self.session, self.credential.clone(), self.rank));
            }
            if !dialer.has_failed(&[ConnectionRefused]) {
                return connect_directly(waiter);
            }
            // The leader does not listen yet, or has just gone.
            let pause = waiter.pause();
            waiter.sleep(pause, &dialer)?;
        }
    }
}

/// Takes a place in the tree. If the root does not answer, the plain connection is left to report that.
fn lead(listener: Uninherited, direct: Connection, waiter: &mut Waiter) -> Result<Connection> {
    let Connection { session, root_rank, round_trip, .. } = direct;
    let credential = direct.credential.clone();
    let settings = waiter.settings;
    socket::set_keepalive(&direct.socket, settings.heartbeat_timeout);
    let address = socket::local_address(&direct.socket).map(|address| address.ip());
    let tcp = address.and_then(|ip| socket::listen_in_range(Some(ip), settings.tcp_ports.as_ref()).ok());
    let port = tcp.as_ref().and_then(socket::local_address).map(|address| address.port());
    let Some(Reply::Parent(parent)) = ask(&direct.socket, &Request::Lead { session, port }, waiter)? else {
        return Ok(direct);
    };

    let mut attached = None;
    if let Some(parent) = parent {
        let mut dialer = Dialer::new([Address::Tcp(parent)], credential.clone());
        if let Some(socket) = waiter.dial(&mut dialer, |dialer| dialer.failures().all(|it| it.is_some()))? {
            socket::set_keepalive(&socket, settings.heartbeat_timeout);
            attached = attach(&socket, &credential, waiter)?.map(|welcome| (socket, welcome));
        }
    }
    let (parent, (job_key, path)) = match attached {
        Some(attached) => attached,
        None => match attach(&direct.socket, &credential, waiter)? {
            Some(welcome) => (direct.socket, welcome),
            None => return Ok(direct),
        },
    };

    let listeners = [listener].into_iter().chain(tcp).collect();
    let mut server = Server::new(listeners, credential.clone(), job_key, settings)?;
    server.own_path = Path { leader: path.leader, address };
    server.path = Path { leader: Some((waiter.rank, Identity::own())), address };
    let own = Connection::remote(server.connect()?, session, credential, root_rank);
    let service = Some(Service::Relay(Relay::new(server, waiter.rank, parent).into()));
    Ok(Connection { service, round_trip, ..own })
}

/// The job's key and the way to the root, unless the other end has gone.
fn attach(socket: &Stream, credential: &Credential, waiter: &mut Waiter) -> Result<Option<(JobKey, Path)>> {
    let Some(Reply::Welcome { masked_key, nonce, path }) = ask(socket, &Request::Attach, waiter)? else {
        return Ok(None);
    };
    Ok(credential.key_for(socket).ok().map(|proved| (JobKey(proved.mask(masked_key, &nonce)), path)))
}

/// The reply, or `None` if the connection has ended.
fn ask(socket: &Stream, request: &Request, waiter: &mut Waiter) -> Result<Option<Reply>> {
    let mut frames = Frames::new(MAX_REQUEST);
    frames.queue(wire::encode(request));
    loop {
        match frames.flush(socket).and_then(|_| frames.receive(socket)) {
            Ok(None) => {
                waiter.wait(&mut [PollFd::new(socket, frames.interest())], Duration::MAX, "the root")?
            }
            frame => return Ok(frame.ok().flatten().and_then(|frame| wire::decode(&frame).ok())),
        }
    }
}
