//! What a network has to do: move tagged messages between processes, in any order, without blocking.
//!
//! There are two kinds of message. An *eager message* has the tag [`EAGER_TAG`], and is taken by one of several
//! receives that are always posted for any source. It holds a small payload, or announces a *body*, which
//! follows in pieces with tags of their own. A piece may arrive before its receive is posted; that happens
//! within a few polls of its eager message's completion, so it may wait wherever it is.
//!
//! A network may take pieces at several *ports*, so that it can close one without losing the others. A process tells
//! a peer which to use in an *offer*, and each header says where its pieces went.

use ccl_core::transport::{DeviceInterface, DeviceMemory};
use ccl_core::{Error, Result, error};
use std::{ptr::NonNull, time::Instant};

/// The tag of every eager message, and of nothing else.
pub const EAGER_TAG: u32 = 0;

/// Another process, or this one, by a small number that can index a table.
pub type Peer = usize;

/// Below [`PORTS`].
pub type Port = usize;
pub const PORTS: usize = 4;
/// The port of eager messages, and the only one of most networks.
pub const MAIN_PORT: Port = 0;

/// A network with further ports has no tags from here on, and gets a piece's port in the bits above.
const TAGS_PER_PORT: u32 = 1 << 30;

pub fn with_port(port: Port, tag: u32) -> u32 {
    port as u32 * TAGS_PER_PORT + tag
}

pub fn split_port(tag: u32) -> (Port, u32) {
    ((tag / TAGS_PER_PORT) as Port, tag % TAGS_PER_PORT)
}

/// The most that [`Network::stripes`] gives.
pub const MAX_STRIPES: u32 = 8;

/// Names an operation until it completes. Tokens are small and are used again, so they can index a table.
pub type Token = usize;

/// Whatever a network needs to find a registration again.
pub type Region = usize;

/// What a network can do. The first three are the same for all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The longest message of the layers above: `NETWORK_MESSAGE_BYTES`, or a multiple of it.
    pub message_bytes: usize,
    /// The longest eager message, its 64-byte header included: 128 bytes or more, best the eager limit.
    pub eager_bytes: usize,
    /// The largest tag: 32,767 or more.
    pub max_tag: u32,
    /// How many ports a piece may come to: 1 to [`PORTS`].
    pub ports: usize,
    /// The longest piece of a body. Consecutive pieces have consecutive tags, to stripe by. Ranks may differ in it
    /// only if it is 32 KiB or more, and no receive is preposted. The sender cuts, so a receive may be longer.
    pub piece_bytes: usize,
    /// The size from which bodies use the caller's memory. `None` if [`Network::cancel`] cannot be kept.
    pub direct_from: Option<usize>,
    /// How many pieces may have their receives posted before they are announced. Unless this is 0,
    /// [`Network::cancel`] takes any receive that no message has matched off the network.
    pub preposted_receives: usize,
    /// No thread of ours may call this network, only the program's own.
    pub callers_only: bool,
}

/// A network whose NICs may not reach each other though the hosts do, and which start-up therefore tries.
#[derive(Clone, Debug)]
pub struct Fabric {
    /// This process's, in words.
    pub nics: String,
    pub is_striped: bool,
    /// Every connection must be made while all processes are known to be alive.
    pub needs_all_connections: bool,
}

/// Memory lent to a network.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub data: NonNull<u8>,
    pub len: usize,
    /// `None` for the caller's memory. Unless that is on a device, it stays registered no longer than the operation.
    pub region: Option<Region>,
}

/// A hint that comes with a send. A network may ignore it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sending {
    Plain,
    /// Another send to this peer follows at once.
    More,
    /// This piece of a body, which is not the first, so it need not follow its header closely.
    Stripe(u32),
    /// Flow control, which the peer may never read because it has finished.
    Credit,
    /// A whole message from a sender so far ahead that a `Credit` may come back.
    Ahead,
}

/// What became of a send or receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// A send is complete already, and no completion follows. Never the answer to a receive.
    Done,
    /// Exactly one completion follows.
    Pending,
    /// Nothing happened; try again after a poll.
    Busy,
    /// Nothing happened, since the caller's memory cannot be used. Try again with a staging buffer.
    NeedsStaging,
}

/// The end of an operation.
#[derive(Clone, Debug)]
pub struct Completion {
    pub token: Token,
    /// The length received (anything for a send), or why this one operation failed.
    pub outcome: Result<usize, Error>,
}

/// A break in the way to a peer.
#[derive(Clone, Debug)]
pub struct Loss {
    pub when: Instant,
    pub cause: Error,
}

impl Loss {
    pub fn now(cause: Error) -> Self {
        Self { when: Instant::now(), cause }
    }
}

/// Sets a peer's entry in a table that has one for every lower number.
pub fn set_entry<T>(table: &mut Vec<T>, peer: Peer, entry: T) {
    match table.get_mut(peer) {
        Some(old) => *old = entry,
        None => table.push(entry),
    }
}

/// One process's opened network. Calls never overlap, but come from any thread.
///
/// An `Err` from `send` or `receive` fails that operation only; one from `poll` fails the whole network.
/// It is dropped before the memory of operations that are still pending is freed.
///
/// # Safety
/// It touches only the bytes of an operation that is pending, and reports no more bytes than that has room for.
pub unsafe trait Network: Send {
    /// The name that reports show, such as `tcp` or `ofi (verbs)`.
    fn name(&self) -> String;

    fn limits(&self) -> Limits;

    /// What other processes pass to `add_peer`.
    fn address(&self) -> Vec<u8>;

    /// Learns a peer, at start-up and before it sends. It must not connect or allocate buffers yet.
    /// `peer` is the next number from 0, or a removed one that has no operation left.
    /// The address may be this process's own, when ranks are threads.
    fn add_peer(&mut self, peer: Peer, address: &[u8]) -> Result<()>;

    /// Frees what is kept of a peer whose process has ended, and ends its operations as far as that needs no wait.
    /// Their completions follow.
    fn remove_peer(&mut self, _peer: Peer) {}

    /// Into how many pieces a long body for this peer is best cut, if [`Limits::piece_bytes`] gives fewer.
    fn stripes(&mut self, _to: Peer) -> u32 {
        1
    }

    /// Where this peer takes the pieces of the next body.
    fn port(&mut self, _to: Peer) -> Port {
        MAIN_PORT
    }

    /// An offer that a peer is due, which fits in an eager message.
    fn next_offer(&mut self) -> Option<(Peer, Vec<u8>)> {
        None
    }

    fn accept_offer(&mut self, _from: Peer, _offer: &[u8]) {}

    fn fabric(&self) -> Option<Fabric> {
        None
    }

    /// Whether hardware uses staging buffers, which must then be whole pages that a forked child does not get.
    fn pins_memory(&self) -> bool {
        false
    }

    /// Registers a staging buffer for sends and receives, until `deregister` or the network's drop.
    fn register(&mut self, _data: NonNull<u8>, _len: usize) -> Result<Region> {
        Ok(0)
    }

    fn deregister(&mut self, _region: Region) {}

    fn takes_device_memory(&self, _interface: DeviceInterface) -> bool {
        false
    }

    /// Lets any part of `memory` be lent like the caller's own.
    fn register_device_memory(&mut self, _memory: DeviceMemory) -> Result<()> {
        Err(error!(Unsupported, "this network takes no device memory"))
    }

    fn deregister_device_memory(&mut self, _address: u64) {}

    fn is_device_memory(&self, _data: *const u8) -> bool {
        false
    }

    /// Copies between a staging buffer and device memory, and waits for that.
    ///
    /// # Safety
    /// The spans are valid, and equally long.
    unsafe fn copy_through_nic(&mut self, _from: Span, _to: Span) -> Result<()> {
        Err(error!(Unsupported, "this network takes no device memory"))
    }

    /// Starts a send. Once complete it must arrive with no further call here, even if the process exits.
    ///
    /// # Safety
    /// The span stays valid and unchanged until the send completes or is cancelled.
    unsafe fn send(&mut self, to: Peer, tag: u32, span: Span, how: Sending, token: Token) -> Result<Posted>;

    /// Starts a receive: of an eager message from anyone, or of a piece of exactly this length from one peer.
    ///
    /// # Safety
    /// The span stays valid, and is not touched, until the receive completes or is cancelled.
    unsafe fn receive(&mut self, from: Option<Peer>, tag: u32, span: Span, token: Token) -> Result<Posted>;

    /// Makes progress and appends what completed. With `only`, it may leave other peers for a later poll.
    fn poll(&mut self, only: Option<Peer>, completions: &mut Vec<Completion>) -> Result<()>;

    /// Has the control thread call [`Endpoint::wake_sleepers`](super::Endpoint::wake_sleepers) once a poll would
    /// make progress, until `disarm`. Gives `false` if it cannot.
    fn arm(&mut self) -> bool {
        false
    }

    fn disarm(&mut self) {}

    /// Begins to take back the caller's memory from a pending operation. The completion still follows, whenever
    /// and with whatever outcome.
    /// Tags are used again in the end, so a message must not be left unmatched at a peer that is alive.
    fn cancel(&mut self, token: Token);

    /// Says that nobody waits for a pending operation any more. It still runs to its end if it can.
    fn disregard(&mut self, _token: Token) {}

    /// Whether the network no longer touches the caller's memory of a cancelled operation. Asking makes that so within
    /// seconds, whatever state the peer is in.
    fn reclaim(&mut self, _token: Token) -> bool {
        true
    }

    /// Whether more may yet arrive from a peer whose process has ended, if the network can tell.
    fn may_deliver(&self, _from: Peer) -> Option<bool> {
        None
    }

    /// The last time that messages to or from a peer may have been lost with no operation failing.
    fn loss(&self, _peer: Peer) -> Option<&Loss> {
        None
    }
}
