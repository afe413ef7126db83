//! The connections of the root or of a host's leader. One from another leader carries many clients.

use super::wire::{self, ClientId, MAX_REQUEST, Path, Reply, Request};
use crate::socket::{
    self, Acceptor, Credential, FileFrame, Frames, JobKey, OverLimit, Poller, Stream, Uninherited,
};
use ccl_core::{Error, ErrorExt, Result, Settings};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    net::IpAddr,
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::Arc,
    time::Duration,
};

/// No connection may keep the server to itself.
const MAX_REQUESTS_IN_A_POLL: usize = 64;
/// From this length on, a host's ranks map one copy of a table. Below it, their own copies cost less.
const MIN_SHARED_TABLE_BYTES: usize = 4 << 10;

pub enum Event {
    Request(ClientId, Request),
    /// The client's connection has ended, for this reason.
    Left(ClientId, String),
    /// A rank was turned away, and the limit cannot be raised.
    OverLimit(OverLimit),
    /// Who was refused for their key, and why.
    WrongKey(String),
}

struct Link {
    socket: Stream,
    frames: Frames,
    /// This end's address.
    reached_at: Option<IpAddr>,
    /// By the id that the leader at the other end gave them. `None` is a rank at the other end itself.
    clients: BTreeMap<Option<ClientId>, ClientId>,
    /// Whose the next request is.
    sender: Option<ClientId>,
    /// Whether the server may end when this rank is done: the rank polls it, or shares its process.
    is_own: bool,
}

pub struct Server {
    poller: Poller,
    acceptor: Option<Acceptor>,
    credential: Credential,
    /// Every rank gets it, whichever way it has proved itself.
    job_key: JobKey,
    /// What the owner is told of its way to the root, and what the others are.
    pub own_path: Path,
    pub path: Path,
    links: HashMap<RawFd, Link>,
    /// Each client's link, and its key there.
    routes: HashMap<ClientId, (RawFd, Option<ClientId>)>,
    next_client: ClientId,
    owner: Option<RawFd>,
    /// Links that may have more to read, and those that have more to send.
    unread: BTreeSet<RawFd>,
    unsent: BTreeSet<RawFd>,
    /// Own links, each with the links whose copy of the last values has to be sent before its own.
    held_back: HashMap<RawFd, Vec<RawFd>>,
    events: Vec<Event>,
    heartbeat_timeout: Option<Duration>,
}

impl Server {
    pub fn new(
        listeners: Vec<Uninherited>,
        credential: Credential,
        job_key: JobKey,
        settings: &Settings,
    ) -> Result<Self> {
        let mut poller = Poller::new()?;
        let mut acceptor = Acceptor::new(credential.clone());
        listeners.into_iter().for_each(|listener| acceptor.add(listener, &mut poller));
        Ok(Self {
            poller,
            acceptor: Some(acceptor),
            credential,
            job_key,
            own_path: Path::default(),
            path: Path::default(),
            links: HashMap::new(),
            routes: HashMap::new(),
            next_client: 0,
            owner: None,
            unread: BTreeSet::new(),
            unsent: BTreeSet::new(),
            held_back: HashMap::new(),
            events: Vec::new(),
            heartbeat_timeout: settings.heartbeat_timeout,
        })
    }

    /// A connection for the rank that owns the server, which then serves only that rank's session.
    pub fn connect(&mut self) -> Result<Stream> {
        let [near, far] =
            Uninherited::pair().map_err(Error::system("make a socket pair"))?.map(Stream::plain);
        self.wake_on(&near);
        self.wake_on(&far);
        self.owner = Some(far.as_raw_fd());
        let link = self.adopt(far);
        // As the first client, it is the one to blame when the server goes.
        self.client(link, None);
        Ok(near)
    }

    pub fn has_owner(&self) -> bool {
        self.owner.is_some()
    }

    /// Makes [`poll`](Self::poll) return when `socket` becomes ready. Its owner has to read it empty each time.
    pub fn wake_on(&mut self, socket: impl AsFd) {
        self.poller.add(socket);
    }

    /// Sleeps until there is something to do or `limit` has passed, and gives what has come.
    pub fn poll(&mut self, limit: Option<Duration>) -> Vec<Event> {
        let accept = self.acceptor.as_ref().and_then(Acceptor::timeout);
        let at_once = (!self.unread.is_empty() || !self.events.is_empty()).then_some(Duration::ZERO);
        let ready = self.poller.wait([limit, accept, at_once].into_iter().flatten().min());
        self.unread.extend(ready);
        self.accept();
        for link in std::mem::take(&mut self.unread) {
            if let Err(cause) = self.read(link) {
                self.close_link(link, &cause.to_string());
            }
        }
        std::mem::take(&mut self.events)
    }

    fn accept(&mut self) {
        let Some(acceptor) = &mut self.acceptor else { return };
        let accepted = acceptor.accept(&mut self.poller);
        accepted.sockets.into_iter().for_each(|socket| _ = self.adopt(socket));
        self.events.extend(accepted.wrong_key.map(Event::WrongKey));
        self.events.extend(accepted.over_limit.filter(|_| !raise_descriptor_limit()).map(Event::OverLimit));
    }

    fn adopt(&mut self, socket: Stream) -> RawFd {
        socket::set_keepalive(&socket, self.heartbeat_timeout);
        let number = socket.as_raw_fd();
        let link = Link {
            reached_at: socket::local_address(&socket).map(|address| address.ip()),
            socket,
            frames: Frames::new(MAX_REQUEST),
            clients: BTreeMap::new(),
            sender: None,
            is_own: self.owner == Some(number),
        };
        self.links.insert(number, link);
        self.unread.insert(number);
        number
    }

    fn client(&mut self, link: RawFd, key: Option<ClientId>) -> ClientId {
        let new = self.next_client;
        let client = self.links.get_mut(&link).map_or(new, |link| *link.clients.entry(key).or_insert(new));
        if client == new {
            self.next_client += 1;
            self.routes.insert(client, (link, key));
        }
        client
    }

    fn read(&mut self, number: RawFd) -> io::Result<()> {
        for _ in 0..MAX_REQUESTS_IN_A_POLL {
            let Some(link) = self.links.get_mut(&number) else { return Ok(()) };
            let Some(frame) = link.frames.receive(&link.socket)? else { return Ok(()) };
            let sender = link.sender.take();
            match wire::decode(&frame)? {
                Request::From(sender) => link.sender = Some(sender),
                Request::Left(key, cause) => {
                    if let Some(client) = link.clients.remove(&Some(key)) {
                        self.routes.remove(&client);
                        self.events.push(Event::Left(client, cause));
                    }
                }
                Request::Attach => self.welcome(number)?,
                request => {
                    if sender.is_none() && matches!(request, Request::Join { .. }) {
                        self.welcome(number)?;
                    }
                    let client = self.client(number, sender);
                    self.events.push(Event::Request(client, request));
                }
            }
        }
        self.unread.insert(number);
        Ok(())
    }

    fn welcome(&mut self, number: RawFd) -> io::Result<()> {
        let Some(link) = self.links.get_mut(&number) else { return Ok(()) };
        let nonce = socket::random().map_err(io::Error::other)?;
        let masked_key = self.credential.key_for(&link.socket)?.mask(self.job_key.0, &nonce);
        let path = if self.owner == Some(number) { &self.own_path } else { &self.path };
        link.frames.queue(wire::encode(&Reply::Welcome { masked_key, nonce, path: path.clone() }));
        self.unsent.insert(number);
        Ok(())
    }

    fn link_of(&self, client: ClientId) -> Option<&Link> {
        self.links.get(&self.routes.get(&client)?.0)
    }

    /// The address at which the client, or its leader, reached this server.
    pub fn reached_at(&self, client: ClientId) -> Option<IpAddr> {
        self.link_of(client)?.reached_at
    }

    pub fn address_of(&self, client: ClientId) -> Option<IpAddr> {
        socket::peer_ip(&self.link_of(client)?.socket)
    }

    /// Notes that a client shares the server's process.
    pub fn set_own(&mut self, client: ClientId) {
        if let Some((number, None)) = self.routes.get(&client)
            && let Some(link) = self.links.get_mut(number)
        {
            link.is_own = true;
        }
    }

    /// Queues one copy of `frame` for each link that leads to one of `clients`. Own ranks get values last, as they
    /// may leave the moment they have them.
    pub fn send(&mut self, clients: &[ClientId], frame: &Arc<[u8]>, has_values: bool) {
        if has_values && self.owner.is_some() {
            // Everyone is here, and may want the port for a transport or the next session at once.
            self.acceptor = None;
        }
        let mut by_link = BTreeMap::<RawFd, Vec<ClientId>>::new();
        for (number, key) in clients.iter().filter_map(|client| self.routes.get(client)) {
            by_link.entry(*number).or_default().extend(key);
        }
        let numbers: Vec<_> = by_link.keys().copied().collect();
        let is_worth_sharing = has_values && frame.len() >= MIN_SHARED_TABLE_BYTES;
        let in_file = LazyCell::new(|| values_in_file(frame));
        for (number, clients) in by_link {
            let Some(link) = self.links.get_mut(&number) else { continue };
            let shares = is_worth_sharing && clients.is_empty() && socket::is_local(&link.socket);
            if !clients.is_empty() {
                link.frames.queue(wire::encode(&Reply::For { clients, has_values }));
            }
            link.frames.queue_either(frame.clone(), if shares { in_file.clone() } else { None });
            self.unsent.insert(number);
            if link.is_own && has_values {
                self.held_back.insert(number, numbers.clone());
            }
        }
    }

    /// Queues `frame` for every connection, also those on which no rank has spoken yet.
    pub fn send_to_all(&mut self, frame: &Arc<[u8]>) {
        self.links.values_mut().for_each(|link| link.frames.queue(frame.clone()));
        self.unsent.extend(self.links.keys());
    }

    /// Sends what the sockets take.
    pub fn flush(&mut self) {
        self.flush_links();
        let Self { held_back, unsent, links, .. } = self;
        let is_behind = |link: &RawFd| unsent.contains(link) && links.get(link).is_some_and(|it| !it.is_own);
        let held = held_back.len();
        held_back.retain(|_, others| others.iter().any(is_behind));
        if held_back.len() < held {
            self.flush_links();
        }
    }

    /// Lets the last replies arrive before the server goes.
    pub fn linger(&self) {
        socket::linger(self.links.values().map(|link| &link.socket));
    }

    fn flush_links(&mut self) {
        // A connection that fails here is closed when it is next read.
        let mut flush =
            |link| self.links.get_mut(&link).is_none_or(|it| it.frames.flush(&it.socket).unwrap_or(true));
        self.unsent.retain(|&link| self.held_back.contains_key(&link) || !flush(link));
    }

    /// Ends the owner's connection, unless it has yet to get what was sent to it.
    pub fn close_own(&mut self) {
        if let Some(link) = self.owner.filter(|link| !self.unsent.contains(link)) {
            self.acceptor = None;
            self.close_link(link, "the connection was closed");
        }
    }

    /// Ends the connection that carries `client`.
    pub fn close(&mut self, client: ClientId, cause: &str) {
        if let Some(&(link, _)) = self.routes.get(&client) {
            self.close_link(link, cause);
        }
    }

    fn close_link(&mut self, number: RawFd, cause: &str) {
        self.held_back.remove(&number);
        for client in self.links.remove(&number).into_iter().flat_map(|link| link.clients.into_values()) {
            self.routes.remove(&client);
            self.events.push(Event::Left(client, cause.to_owned()));
        }
    }
}

/// `None` if there is no shared memory to be had.
fn values_in_file(frame: &[u8]) -> Option<Arc<FileFrame>> {
    let Ok(Reply::Values(table, address)) = wire::decode(Frames::body(frame)) else { return None };
    Some(Arc::new(FileFrame {
        frame: wire::encode(&Reply::ValuesInFile(address)),
        file: table.to_file().ok()?,
    }))
}

/// Tells whether the soft limit could be raised. The usual one of 1,024 is below many jobs' size.
fn raise_descriptor_limit() -> bool {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    current != maximum && setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_ok()
}
