//! Proof that a process has ended.
//!
//! A refused or reset connection proves nothing, since a firewall does the same. An orderly close does, but the
//! kernel makes one only if the process has left nothing unread. So a *monitor* is a connection on which the
//! watcher never writes, and which the watched process never closes.
//!
//! A process that has ended may have gone on without the watcher first. So before it accepts a proposal that could
//! leave out a live rank, it says so on its monitors. TCP delivers that ahead of the close.

use super::plane::{Plane, remember};
use crate::{
    net::NodeId,
    socket::{Frames, Stream, receive_some, reset_on_close},
    tcp::{Connection, ConnectionManager, Purpose, Unreachable},
};
use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    io,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    time::{Duration, Instant},
};

/// Room for all the notices that a process remembers.
const MAX_MESSAGE: usize = 64 << 10;
/// How long a monitor that nobody needs is kept, and how long one that could not be made waits for its next try.
const IDLE: Duration = Duration::from_secs(5);

/// A communicator, and a round of its agreement in which a contested proposal was accepted.
type Notice = (u128, usize);

enum State {
    Connecting,
    /// It counts only once the first message, which has all earlier notices, is here.
    Connected {
        socket: Stream,
        frames: Frames,
        is_current: bool,
    },
    Failed(Unreachable, Instant),
}

struct Monitor {
    state: State,
    /// Set by an orderly close, and cleared if the process answers again, as it does when a proxy made the close.
    has_exited: bool,
    /// The last contested round of each communicator that this process is in too.
    contested: HashMap<u128, usize>,
    users: Arc<()>,
    last_used: Instant,
}

/// Keeps a monitor open.
pub struct MonitorHandle {
    _user: Arc<()>,
}

#[derive(Default)]
pub struct Monitors {
    watched: HashMap<NodeId, Monitor>,
    watchers: HashMap<NodeId, Stream>,
    notices: VecDeque<Notice>,
}

impl Monitors {
    pub fn open(&mut self, node: NodeId, manager: &ConnectionManager) -> MonitorHandle {
        let monitor = self.watched.entry(node).or_insert_with(|| {
            manager.connect(node, Purpose::Monitor);
            let (contested, users) = Default::default();
            Monitor {
                state: State::Connecting,
                has_exited: false,
                contested,
                users,
                last_used: Instant::now(),
            }
        });
        if matches!(monitor.state, State::Failed(..)) {
            monitor.reconnect(node, manager);
        }
        MonitorHandle { _user: monitor.users.clone() }
    }

    /// Whether a monitor stands or why it does not, or `None` while it is being made.
    pub fn outcome(&self, node: NodeId) -> Option<Result<(), Unreachable>> {
        match &self.watched.get(&node)?.state {
            State::Connected { is_current: true, .. } => Some(Ok(())),
            State::Failed(why, _) => Some(Err(why.clone())),
            _ => None,
        }
    }

    pub fn has_exited(&self, node: NodeId) -> bool {
        self.watched.get(&node).is_some_and(|monitor| monitor.has_exited)
    }

    /// The processes that have exited. Their monitors hold no socket, and stay until they are forgotten.
    pub fn exited(&self) -> Vec<NodeId> {
        self.watched.iter().filter(|(_, monitor)| monitor.has_exited).map(|(&node, _)| node).collect()
    }

    pub fn forget(&mut self, node: NodeId) {
        self.watched.remove(&node);
    }

    /// Whether a process has accepted a contested proposal in this round or a later one.
    pub fn has_contested(&self, node: NodeId, communicator: u128, round: usize) -> bool {
        let last = self.watched.get(&node).and_then(|monitor| monitor.contested.get(&communicator));
        last.is_some_and(|&last| last >= round)
    }

    /// Tells the watchers of a contested proposal. On return the kernel has the notice, or the monitor is reset.
    pub fn announce(&mut self, communicator: u128, round: usize) {
        let notice = (communicator, round);
        if !self.notices.contains(&notice) {
            remember(&mut self.notices, notice);
            self.watchers.retain(|_, socket| send(socket, &[notice]));
        }
    }

    pub fn add(&mut self, Connection { node, outgoing, socket, .. }: Connection) {
        if !outgoing {
            let Ok(socket) = socket else { return };
            if send(&socket, self.notices.make_contiguous()) {
                self.watchers.insert(node, socket).inspect(reset_on_close);
            }
        } else if let Some(monitor) = self.watched.get_mut(&node) {
            monitor.state = match socket {
                Ok(socket) => {
                    State::Connected { socket, frames: Frames::new(MAX_MESSAGE), is_current: false }
                }
                Err(why) => State::Failed(why, Instant::now()),
            };
        }
    }

    /// Reads the monitors whose sockets are among `ready`.
    pub fn serve_ready(&mut self, ready: &BTreeSet<RawFd>, plane: &Plane, manager: &ConnectionManager) {
        let is_ready = |socket: &Stream| ready.contains(&socket.as_raw_fd());
        // A watcher never writes, so whatever there is to read means that it has gone.
        let has_gone = |socket: &Stream| is_ready(socket) && !matches!(receive_some(socket, &mut [0]), Ok(0));
        self.watchers
            .extract_if(|_, socket| has_gone(socket))
            .for_each(|(_, socket)| reset_on_close(&socket));
        let has_news =
            |monitor: &Monitor| matches!(&monitor.state, State::Connected { socket, .. } if is_ready(socket));
        let nodes: Vec<_> =
            self.watched.iter().filter(|(_, it)| has_news(it)).map(|(&node, _)| node).collect();
        nodes.into_iter().for_each(|node| self.serve(node, plane, manager));
    }

    fn serve(&mut self, node: NodeId, plane: &Plane, manager: &ConnectionManager) {
        let Some(monitor) = self.watched.get_mut(&node) else { return };
        let State::Connected { socket, frames, is_current } = &mut monitor.state else { return };
        let is_closed = loop {
            let frame = match frames.receive(&*socket) {
                Ok(Some(frame)) => frame,
                Ok(None) => return,
                Err(cause) => break cause.kind() == io::ErrorKind::UnexpectedEof,
            };
            let Ok(notices) = postcard::from_bytes::<Vec<Notice>>(&frame) else { break false };
            monitor.contested.extend(notices);
            monitor.contested.retain(|&communicator, _| plane.is_member(communicator));
            monitor.has_exited = false;
            *is_current = true;
        };
        if !*is_current {
            let why = Unreachable::Refused("it has closed the connection at once".into());
            monitor.state = State::Failed(why, Instant::now());
            return;
        }
        monitor.has_exited = is_closed;
        monitor.reconnect(node, manager);
    }

    /// Closes the monitors that nobody needs, and tries again those that failed.
    pub fn check(&mut self, manager: &ConnectionManager) {
        let now = Instant::now();
        self.watched.retain(|&node, monitor| {
            if Arc::strong_count(&monitor.users) == 1 {
                return monitor.has_exited || now - monitor.last_used < IDLE;
            }
            monitor.last_used = now;
            if !monitor.has_exited && matches!(monitor.state, State::Failed(_, since) if now - since >= IDLE)
            {
                monitor.reconnect(node, manager);
            }
            true
        });
    }
}

impl Monitor {
    fn reconnect(&mut self, node: NodeId, manager: &ConnectionManager) {
        self.state = State::Connecting;
        manager.connect(node, Purpose::Monitor);
    }
}

/// Whether the kernel has taken all of the message. If not, the connection must be dropped, which then resets it:
/// an orderly close would tell the watcher that this process has ended.
fn send(socket: &Stream, notices: &[Notice]) -> bool {
    let mut frames = Frames::new(0);
    let is_sent = postcard::to_stdvec(notices).is_ok_and(|bytes| {
        frames.queue(Frames::encode(&bytes));
        matches!(frames.flush(socket), Ok(true))
    });
    if !is_sent {
        reset_on_close(socket);
    }
    is_sent
}
