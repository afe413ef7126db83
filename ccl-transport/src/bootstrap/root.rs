//! The root's sockets. Whoever owns it polls it: a thread, `ccl run`, or rank 0 while it waits.

use super::{
    sessions::{ClientId, Sessions},
    user_kvs::UserKvs,
    wire::{self, MAX_REQUEST, Reply, Request},
};
use crate::{
    process::ProcessId,
    socket::{self, Acceptor, Credential, Frames, JobKey, OverLimit, Poller, Uninherited},
};
use ccl_core::{Error, ErrorExt, ErrorKind, Result, Settings, error, log};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::IpAddr,
    os::fd::{AsFd, AsRawFd, RawFd},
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
}

pub struct Root {
    poller: Poller,
    acceptor: Option<Acceptor>,
    credential: Credential,
    /// Every rank gets it, whichever way it has proved itself.
    job_key: JobKey,
    clients: HashMap<ClientId, Client>,
    ids: HashMap<RawFd, ClientId>,
    /// Clients that may have more to read, and those that have more to be sent.
    unread: BTreeSet<ClientId>,
    unsent: BTreeSet<ClientId>,
    /// Own clients, each with the clients whose copy of the last values has to be sent before its own.
    held_back: HashMap<ClientId, Vec<ClientId>>,
    next_id: ClientId,
    owner: Option<ClientId>,
    pub sessions: Sessions,
    user_kvs: UserKvs,
    silence: Option<Duration>,
    /// The first caller that was refused for its key.
    wrong_key: Option<String>,
}

impl Root {
    pub fn new(listeners: Vec<Uninherited>, credential: Credential, settings: &Settings) -> Result<Self> {
        let mut poller = Poller::new()?;
        let mut acceptor = Acceptor::new(credential.clone());
        listeners.into_iter().for_each(|listener| acceptor.add(listener, &mut poller));
        Ok(Self {
            poller,
            acceptor: Some(acceptor),
            credential,
            job_key: JobKey::random()?,
            clients: HashMap::new(),
            ids: HashMap::new(),
            unread: BTreeSet::new(),
            unsent: BTreeSet::new(),
            held_back: HashMap::new(),
            next_id: 0,
            owner: None,
            sessions: Sessions::new(ProcessId::own()?),
            user_kvs: UserKvs::default(),
            silence: settings.heartbeat_timeout,
            wrong_key: None,
        })
    }

    /// A connection for the rank that owns the root, which then serves only that rank's session.
    pub fn connect(&mut self) -> Result<Uninherited> {
        let [near, far] = Uninherited::pair().map_err(Error::system("make a socket pair"))?;
        self.wake_on(&near);
        self.wake_on(&far);
        self.owner = Some(self.next_id);
        self.adopt(far);
        Ok(near)
    }

    /// Makes [`poll`](Self::poll) return when `socket` becomes ready. Its owner has to read it empty each time.
    pub fn wake_on(&mut self, socket: impl AsFd) {
        self.poller.add(socket);
    }

    /// Sleeps until there is something to do or `limit` has passed, and does it.
    pub fn poll(&mut self, limit: Option<Duration>) {
        let now = Instant::now();
        let report = self.sessions.report(now).map(|due| due - now);
        self.deliver();
        let accept = self.acceptor.as_ref().and_then(Acceptor::timeout);
        let read = (!self.unread.is_empty()).then_some(Duration::ZERO);
        let ready = self.poller.wait([limit, report, accept, read].into_iter().flatten().min());
        self.unread.extend(ready.iter().filter_map(|number| self.ids.get(number)));
        self.accept();
        for id in std::mem::take(&mut self.unread) {
            if let Err(cause) = self.read(id) {
                self.close(id, &cause);
            }
        }
        self.deliver();
    }

    /// Adds to a timeout what may be its reason.
    pub fn explain(&self, error: Error) -> Error {
        match &self.wrong_key {
            Some(refusal) if error.kind() == ErrorKind::Timeout => {
                error.rank().into_iter().fold(error!(Timeout, "{error}; {refusal}"), Error::blaming)
            }
            _ => error,
        }
    }

    fn accept(&mut self) {
        let Some(acceptor) = &mut self.acceptor else { return };
        let accepted = acceptor.accept(&mut self.poller);
        accepted.sockets.into_iter().for_each(|socket| self.adopt(socket));
        if let Some(limit) = accepted.over_limit {
            self.overflow(limit);
        }
        // It may be a stranger, who must not fail the job.
        if let Some(caller) = accepted.wrong_key.filter(|_| self.owner.is_some() && self.wrong_key.is_none())
        {
            let refusal =
                format!("rank 0 refused {caller}; if that is a rank, give all the same CCL_JOB_KEY");
            log!(Warn, "{refusal}");
            self.wrong_key = Some(refusal);
        }
    }

    fn adopt(&mut self, socket: Uninherited) {
        let reached_at = socket::local_address(&socket).map(|address| address.ip());
        socket::set_keepalive(&socket, self.silence);
        let id = self.next_id;
        self.next_id += 1;
        self.ids.insert(socket.as_raw_fd(), id);
        self.unread.insert(id);
        self.clients.insert(id, Client { socket, frames: Frames::new(MAX_REQUEST), reached_at, own: false });
    }

    fn read(&mut self, id: ClientId) -> io::Result<()> {
        let Some(client) = self.clients.get_mut(&id) else { return Ok(()) };
        for _ in 0..MAX_REQUESTS_IN_A_POLL {
            let Some(frame) = client.frames.receive(&client.socket)? else { return Ok(()) };
            let request = wire::decode(&frame)?;
            if let Request::Kvs { session, key, value } = request {
                client.frames.queue(wire::encode(&self.user_kvs.answer(session, key, value)));
                self.unsent.insert(id);
                continue;
            }
            let joiner = if let Request::Join { who, .. } = &request { Some(who.clone()) } else { None };
            if !self.sessions.handle(id, request, client.reached_at) {
                return Err(io::Error::other("a message came out of turn"));
            }
            if let Some(who) = joiner {
                client.own = self.owner.map_or(self.sessions.is_root_process(&who), |owner| owner == id);
                let nonce = socket::random().map_err(io::Error::other)?;
                let masked = self.credential.key_for(&client.socket)?.mask(self.job_key.0, &nonce);
                client.frames.queue(wire::encode(&Reply::Key(masked, nonce)));
                self.unsent.insert(id);
            }
        }
        self.unread.insert(id);
        Ok(())
    }

    /// The root's own ranks hear last, as they may leave the moment they have their answer.
    fn deliver(&mut self) {
        for (ids, reply) in self.sessions.outbox.drain(..) {
            let has_values = matches!(reply, Reply::Values(..));
            if self.owner.is_some() && has_values {
                // Everyone is here, and may want the port for a transport or the next session at once.
                self.acceptor = None;
            }
            let frame = wire::encode(&reply);
            for id in &ids {
                let Some(client) = self.clients.get_mut(id) else { continue };
                client.frames.queue(frame.clone());
                self.unsent.insert(*id);
                if client.own && has_values {
                    self.held_back.insert(*id, ids.clone());
                }
            }
        }
        self.flush();
        let Self { held_back, unsent, clients, .. } = self;
        let is_behind = |id: &ClientId| unsent.contains(id) && clients.get(id).is_some_and(|it| !it.own);
        let held = held_back.len();
        held_back.retain(|_, others| others.iter().any(is_behind));
        if held_back.len() < held {
            self.flush();
        }
    }

    fn flush(&mut self) {
        // A connection that fails here is closed when it is next read.
        let mut flush =
            |id| self.clients.get_mut(&id).is_none_or(|it| it.frames.flush(&it.socket).unwrap_or(true));
        self.unsent.retain(|&id| self.held_back.contains_key(&id) || !flush(id));
    }

    fn close(&mut self, id: ClientId, cause: &io::Error) {
        if let Some(client) = self.clients.remove(&id) {
            self.ids.remove(&client.socket.as_raw_fd());
        }
        self.sessions.leave(id, cause);
    }

    /// The root holds a descriptor for each rank, and the usual soft limit of 1,024 is below many jobs' size.
    fn overflow(&mut self, limit: OverLimit) {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        if current == maximum || setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_err() {
            let ranks = self.clients.len();
            self.sessions.fail_all_open(&error!(
                System,
                "with {ranks} ranks connected, the process where they meet is {limit}"
            ));
        }
    }
}
