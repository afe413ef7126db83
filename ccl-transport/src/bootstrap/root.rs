//! The root's sockets. Whoever owns it polls it: a thread, `ccl run`, or rank 0 while it waits.

use super::{
    sessions::{ClientId, Sessions},
    user_kvs::UserKvs,
    wire::{self, MAX_REQUEST, Reply, Request},
};
use crate::{
    process::ProcessId,
    socket::{self, Acceptor, ForkLock, Frames, JobKey, Uninherited},
};
use ccl_core::{Error, ErrorExt, Result, Settings, error};
use rustix::{
    event::{PollFd, PollFlags},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    os::{fd::OwnedFd, unix::net::UnixStream},
    time::{Duration, Instant},
};

/// No rank has more on their way, and nobody may keep the root to themselves.
const MAX_REQUESTS_IN_A_POLL: usize = 4;

struct Client {
    socket: Uninherited,
    frames: Frames,
    reached_at: Option<IpAddr>,
    /// Whether the root may end when this rank is done: it polls the root, or else shares its process.
    own: bool,
    /// The ranks whose copy of the last values has to be sent before this one's.
    after: Vec<ClientId>,
}

impl Client {
    fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, if self.after.is_empty() { self.frames.interest() } else { PollFlags::IN })
    }
}

pub struct Root {
    acceptor: Option<Acceptor>,
    clients: BTreeMap<ClientId, Client>,
    next_id: ClientId,
    owner: Option<ClientId>,
    pub sessions: Sessions,
    user_kvs: UserKvs,
    silence: Option<Duration>,
}

impl Root {
    pub fn new(listeners: Vec<Uninherited>, key: JobKey, settings: &Settings) -> Result<Self> {
        Ok(Self {
            acceptor: Some(Acceptor::new(listeners, key)),
            clients: BTreeMap::new(),
            next_id: 0,
            owner: None,
            sessions: Sessions::new(ProcessId::own()?),
            user_kvs: UserKvs::default(),
            silence: settings.heartbeat_timeout,
        })
    }

    /// A connection for the rank that owns the root, which then serves only that rank's session.
    pub fn connect(&mut self) -> Result<OwnedFd> {
        let (near, far) = UnixStream::pair().map_err(Error::system("make a socket pair"))?;
        self.owner = Some(self.next_id);
        self.adopt(far.into());
        Ok(near.into())
    }

    /// Sleeps until there is something to do, one of `others` is ready or `limit` has passed, and does it.
    pub fn poll(&mut self, others: &[PollFd], limit: Option<Duration>) {
        let now = Instant::now();
        let report = self.sessions.report(now).map(|due| due - now);
        self.deliver();
        let mut sockets: Vec<_> = self.clients.values().map(Client::poll_fd).collect();
        sockets.extend(self.acceptor.iter().flat_map(Acceptor::poll_fds).chain(others.iter().cloned()));
        let timeout = self.acceptor.as_ref().and_then(Acceptor::timeout);
        socket::wait(&mut sockets, [limit, report, timeout].into_iter().flatten().min());

        let ready = self.clients.keys().zip(sockets).filter(|(_, socket)| !socket.revents().is_empty());
        for id in ready.map(|(id, _)| *id).collect::<Vec<_>>() {
            if let Err(cause) = self.read(id) {
                self.close(id, &cause);
            }
        }
        match self.acceptor.as_mut().map(Acceptor::accept) {
            Some(Ok(accepted)) => accepted.into_iter().for_each(|socket| self.adopt(socket)),
            Some(Err(cause)) => self.overflow(&cause),
            None => {}
        }
        self.deliver();
    }

    fn adopt(&mut self, socket: OwnedFd) {
        let reached_at = socket::local_address(&socket).map(|address| address.ip());
        socket::set_keepalive(&socket, self.silence);
        let socket = ForkLock::acquire().keep(socket);
        self.clients.insert(
            self.next_id,
            Client { socket, frames: Frames::new(MAX_REQUEST), reached_at, own: false, after: Vec::new() },
        );
        self.next_id += 1;
    }

    fn read(&mut self, id: ClientId) -> io::Result<()> {
        let Some(client) = self.clients.get_mut(&id) else { return Ok(()) };
        for _ in 0..MAX_REQUESTS_IN_A_POLL {
            let Some(frame) = client.frames.receive(&client.socket)? else { break };
            let request = wire::decode(&frame)?;
            if let Request::Kvs { session, key, value } = request {
                client.frames.queue(wire::encode(&self.user_kvs.answer(session, key, value)));
                continue;
            }
            if let Request::Join { who, .. } = &request {
                client.own = self.owner.map_or(self.sessions.is_root_process(who), |owner| owner == id);
            }
            if !self.sessions.handle(id, request, client.reached_at) {
                return Err(io::Error::other("a message came out of turn"));
            }
        }
        Ok(())
    }

    /// The root's own ranks hear last, as they may leave the moment they have their answer.
    fn deliver(&mut self) {
        for (ids, reply) in self.sessions.outbox.drain(..) {
            if self.owner.is_some() && matches!(reply, Reply::Values(..)) {
                // Everyone is here, and may want the port for a transport or the next session at once.
                self.acceptor = None;
            }
            let frame = wire::encode(&reply);
            for id in &ids {
                let Some(client) = self.clients.get_mut(id) else { continue };
                client.frames.queue(frame.clone());
                if client.own && matches!(reply, Reply::Values(..)) {
                    client.after.clone_from(&ids);
                }
            }
        }
        // A connection that fails here is closed when it is next read.
        let flush = |client: &mut Client| client.frames.flush(&client.socket).unwrap_or(true);
        let foreign = self.clients.iter_mut().filter(|(_, client)| !client.own);
        let behind: BTreeSet<_> =
            foreign.filter_map(|(id, client)| (!flush(client)).then_some(*id)).collect();
        for client in self.clients.values_mut().filter(|client| client.own) {
            client.after.retain(|id| behind.contains(id));
            if client.after.is_empty() {
                flush(client);
            }
        }
    }

    fn close(&mut self, id: ClientId, cause: &io::Error) {
        self.clients.remove(&id);
        self.sessions.leave(id, cause);
    }

    /// The root holds a descriptor for each rank, and the usual soft limit of 1,024 is below many jobs' size.
    fn overflow(&mut self, cause: &io::Error) {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        if current == maximum || setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_err() {
            self.sessions.fail_all_open(&error!(
                System,
                "the process where the ranks meet cannot accept more than {} of them: {cause}; raise ulimit -n",
                self.clients.len()
            ));
            // The listener stays ready until a descriptor is free.
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
