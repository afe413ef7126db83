//! The hub's sockets. Whoever owns it turns it: a thread, `ccl run`, or rank 0 while it waits.

use super::{
    meetings::{Guest, Meetings},
    notes::Notes,
    wire::{self, MAX_REQUEST, Reply, Request},
};
use crate::{
    process::ProcessId,
    socket::{self, Fence, Frames, Gate, JobKey, Uninherited},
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

/// No rank has more on their way, and nobody may keep the hub to themselves.
const REQUESTS_IN_A_TURN: usize = 4;

struct Link {
    socket: Uninherited,
    frames: Frames,
    reached_at: Option<IpAddr>,
    /// Whether the hub may end when this rank is done: it turns the hub, or else shares its process.
    own: bool,
    /// The ranks whose copy of the last values has to be sent before this one's.
    after: Vec<Guest>,
}

impl Link {
    fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, if self.after.is_empty() { self.frames.interest() } else { PollFlags::IN })
    }
}

pub struct Hub {
    gate: Option<Gate>,
    links: BTreeMap<Guest, Link>,
    next_guest: Guest,
    owner: Option<Guest>,
    pub meetings: Meetings,
    notes: Notes,
    silence: Option<Duration>,
}

impl Hub {
    pub fn new(listeners: Vec<Uninherited>, key: JobKey, settings: &Settings) -> Result<Self> {
        Ok(Self {
            gate: Some(Gate::new(listeners, key)),
            links: BTreeMap::new(),
            next_guest: 0,
            owner: None,
            meetings: Meetings::new(ProcessId::own()?),
            notes: Notes::default(),
            silence: settings.heartbeat_timeout,
        })
    }

    /// A connection for the rank that owns the hub, which then serves only that rank's meeting.
    pub fn connect(&mut self) -> Result<OwnedFd> {
        let (near, far) = UnixStream::pair().map_err(Error::system("make a socket pair"))?;
        self.owner = Some(self.next_guest);
        self.adopt(far.into());
        Ok(near.into())
    }

    /// Sleeps until there is something to do, one of `others` is ready or `limit` has passed, and does it.
    pub fn turn(&mut self, others: &[PollFd], limit: Option<Duration>) {
        let now = Instant::now();
        let report = self.meetings.report(now).map(|due| due - now);
        self.deliver();
        let mut sockets: Vec<_> = self.links.values().map(Link::poll_fd).collect();
        sockets.extend(self.gate.iter().flat_map(Gate::poll_fds).chain(others.iter().cloned()));
        let patience = self.gate.as_ref().and_then(Gate::patience);
        socket::wait(&mut sockets, [limit, report, patience].into_iter().flatten().min());

        let ready = self.links.keys().zip(sockets).filter(|(_, socket)| !socket.revents().is_empty());
        for guest in ready.map(|(guest, _)| *guest).collect::<Vec<_>>() {
            if let Err(cause) = self.read(guest) {
                self.close(guest, &cause);
            }
        }
        match self.gate.as_mut().map(Gate::admit) {
            Some(Ok(admitted)) => admitted.into_iter().for_each(|socket| self.adopt(socket)),
            Some(Err(cause)) => self.overflow(&cause),
            None => {}
        }
        self.deliver();
    }

    fn adopt(&mut self, socket: OwnedFd) {
        let reached_at = socket::local_address(&socket).map(|address| address.ip());
        socket::notice_silence(&socket, self.silence);
        let socket = Fence::raise().keep(socket);
        self.links.insert(
            self.next_guest,
            Link { socket, frames: Frames::new(MAX_REQUEST), reached_at, own: false, after: Vec::new() },
        );
        self.next_guest += 1;
    }

    fn read(&mut self, guest: Guest) -> io::Result<()> {
        let Some(link) = self.links.get_mut(&guest) else { return Ok(()) };
        for _ in 0..REQUESTS_IN_A_TURN {
            let Some(frame) = link.frames.receive(&link.socket)? else { break };
            let request = wire::decode(&frame)?;
            if let Request::Note { meeting, key, value } = request {
                link.frames.queue(wire::encode(&self.notes.answer(meeting, key, value)));
                continue;
            }
            if let Request::Join { who, .. } = &request {
                link.own = self.owner.map_or(self.meetings.is_host(who), |owner| owner == guest);
            }
            if !self.meetings.handle(guest, request, link.reached_at) {
                return Err(io::Error::other("a message came out of turn"));
            }
        }
        Ok(())
    }

    /// The hub's own ranks hear last, as they may leave the moment they have their answer.
    fn deliver(&mut self) {
        for (guests, reply) in self.meetings.outbox.drain(..) {
            if self.owner.is_some() && matches!(reply, Reply::Values(..)) {
                // Everyone is here, and may want the port for a transport or the next meeting at once.
                self.gate = None;
            }
            let frame = wire::encode(&reply);
            for guest in &guests {
                let Some(link) = self.links.get_mut(guest) else { continue };
                link.frames.queue(frame.clone());
                if link.own && matches!(reply, Reply::Values(..)) {
                    link.after.clone_from(&guests);
                }
            }
        }
        // A connection that fails here is closed when it is next read.
        let flush = |link: &mut Link| link.frames.flush(&link.socket).unwrap_or(true);
        let foreign = self.links.iter_mut().filter(|(_, link)| !link.own);
        let behind: BTreeSet<_> =
            foreign.filter_map(|(guest, link)| (!flush(link)).then_some(*guest)).collect();
        for link in self.links.values_mut().filter(|link| link.own) {
            link.after.retain(|guest| behind.contains(guest));
            if link.after.is_empty() {
                flush(link);
            }
        }
    }

    fn close(&mut self, guest: Guest, cause: &io::Error) {
        self.links.remove(&guest);
        self.meetings.leave(guest, cause);
    }

    /// The hub holds a descriptor for each rank, and the usual soft limit of 1,024 is below many jobs' size.
    fn overflow(&mut self, cause: &io::Error) {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        if current == maximum || setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_err() {
            self.meetings.fail_all_open(&error!(
                System,
                "the process where the ranks meet cannot accept more than {} of them: {cause}; raise ulimit -n",
                self.links.len()
            ));
            // The listener stays ready until a descriptor is free.
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
