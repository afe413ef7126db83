//! How bytes reach other ranks. A transport knows no collective and no data type, and never blocks.

mod device;
pub mod fast_path;

pub use device::{DeviceInterface, DeviceMemory, DeviceNetwork, DeviceRegistration};
pub use fast_path::{Buffers, FastPath};

use crate::{Result, error};
use std::{ptr::NonNull, sync::Arc};

/// Messages that any transport takes for one peer before that peer has released the first.
/// The plan checker proves every algorithm free of deadlock at this depth.
pub const QUEUE_DEPTH: usize = 4;

/// A message between hosts that every network takes, in pieces if it has to. Some take longer ones.
pub const NETWORK_MESSAGE_BYTES: usize = 512 << 10;

/// Networks take twice the promised depth, since receivers give room back in batches.
pub const REMOTE_DEPTH: usize = 2 * QUEUE_DEPTH;

/// The most that messages which came before their receives may take up, in one communicator.
pub const MAX_UNEXPECTED_BYTES: usize = 16 << 20;

/// A received message, lent until it is released.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub data: NonNull<u8>,
    pub len: usize,
    /// What the sender committed with it: for a collective, the digest of its calls so far.
    pub stamp: u64,
}

/// Names a direct send to one peer, until it is found complete.
pub type Token = u32;

/// The messages from one peer that receives can be posted for at once.
pub const MAX_POSTED_RECEIVES: usize = 2 * QUEUE_DEPTH;

/// The state of a receive that skips staging.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Pending,
    Done,
    /// The next message is not the expected one, and is left for `peek`. None of it was written, unless it follows
    /// one that had the expected stamp.
    Unexpected {
        len: usize,
        stamp: u64,
    },
}

/// An ordered, bounded queue of messages to and from every other rank of one communicator.
///
/// A communicator has one for send and receive, and one for each channel of its collectives. Peers are its ranks.
/// Messages may be empty. A peer that is gone is no error here: its queue just stays as it is, what it sent
/// can still be read, and the communicator's membership says why nothing more comes.
///
/// # Safety
/// Reserved room can be written, and a peeked message read, for its whole length until it is committed or released.
pub unsafe trait Transport: Send {
    /// Room for the next message to `peer`, or `None` while the queue is full.
    /// Asking again before `commit` gives the same room.
    fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>>;

    /// Sends the room that was reserved with this `len`.
    fn commit(&mut self, peer: usize, len: usize, stamp: u64) -> Result<()>;

    /// The oldest message from `peer` that has not been released.
    fn peek(&mut self, peer: usize) -> Result<Option<Message>>;

    /// Is done with the message that `peek` gave.
    fn release(&mut self, peer: usize) -> Result<()>;

    /// Like `reserve`, for an answer as long as the message peeked from `peer`. The room may be that very
    /// message, whose cache lines are already here. The caller releases first, then commits.
    #[inline]
    fn reserve_reply(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.reserve(peer, len)
    }

    /// Like `reserve`, but all peers that are named before the next `commit` get the same room, which is then
    /// committed to each. It is for ranks of this host, where it has more than two.
    fn publish(&mut self, _peer: usize, _len: usize) -> Result<Option<NonNull<u8>>> {
        Err(error!(Unsupported, "this transport has no memory that several ranks read"))
    }

    /// Whether these bytes of the caller's lie in a window, which the ranks of this host map.
    #[inline]
    fn is_lendable(&mut self, _data: NonNull<u8>, _len: usize) -> bool {
        false
    }

    /// Like `reserve`, for the bytes that were last found lendable. The room is `data` itself if `peer` can read
    /// it there. It then has to stay unchanged until the peer has read it, which is so once `poll` gives `None`.
    #[inline]
    fn lend(&mut self, peer: usize, _data: NonNull<u8>, len: usize) -> Result<Option<NonNull<u8>>> {
        self.reserve(peer, len)
    }

    /// Pushes queued messages on and wakes sleeping peers. The caller polls whenever it is stuck, and ends a
    /// call only on `None`; otherwise this names a peer whose messages still need polling or the caller's memory.
    fn poll(&mut self) -> Result<Option<usize>>;

    /// A peer with a message waiting, searching from `first` round all ranks; for a receive from any source.
    fn any_waiting(&mut self, first: usize) -> Result<Option<usize>>;

    /// Gives up after a failure. On return nothing touches memory that was lent by a direct call.
    fn cancel(&mut self) {}

    /// Only runs `path`. It is here to be compiled for each transport, with the calls above inlined.
    ///
    /// # Safety
    /// As for [`FastPath::run`].
    unsafe fn run_fast_path(&mut self, path: &FastPath, buffers: Buffers, spin_count: u32) -> Result<usize> {
        // SAFETY: by the caller's promise.
        unsafe { path.run::<false>(self, buffers, spin_count) }
    }

    /// Whether a plain move of `len` bytes to or from `peer` should use the calls below.
    /// Either end may go direct without the other.
    #[inline]
    fn prefers_direct(&self, _peer: usize, _len: usize) -> bool {
        false
    }

    /// What lets the calls below take device memory, for peers on other hosts.
    fn device_network(&self) -> Option<Arc<dyn DeviceNetwork>> {
        None
    }

    /// Starts to send the next message from the caller's memory, or gives `None` while the queue is full.
    ///
    /// # Safety
    /// The bytes stay valid and unchanged until `test_send` gives `true`, `poll` gives `None`, or `cancel` returns.
    unsafe fn post_send(
        &mut self,
        _peer: usize,
        _data: *const u8,
        _len: usize,
        _stamp: u64,
    ) -> Result<Option<Token>> {
        Err(error!(Unsupported, "this transport has no direct sends"))
    }

    /// Whether a send is complete. To keep [`QUEUE_DEPTH`], that must not wait for the peer to receive.
    fn test_send(&mut self, _peer: usize, _token: Token) -> Result<bool> {
        Err(error!(Unsupported, "this transport has no direct sends"))
    }

    /// Says what the message is that comes `ahead` places after the oldest from `peer`, so that it can go straight
    /// to `data` if it has this length and stamp. Without `data` this is only a hint, and the message is peeked as
    /// usual. Posting for the same message again changes nothing. `ahead` is below [`MAX_POSTED_RECEIVES`].
    ///
    /// # Safety
    /// The memory stays valid, and is not touched, until `test_receive` ends that receive or `cancel` returns.
    unsafe fn post_receive(
        &mut self,
        _peer: usize,
        _ahead: usize,
        _data: Option<NonNull<u8>>,
        _len: usize,
        _stamp: u64,
    ) -> Result<()> {
        Ok(())
    }

    /// Lets the only message from `peer` with this `stamp` go straight to `data`, wherever in the order it comes. Its
    /// receive is still posted, with the same arguments, once it is the oldest.
    ///
    /// # Safety
    /// As for `post_receive`.
    unsafe fn expect(&mut self, _peer: usize, _data: NonNull<u8>, _len: usize, _stamp: u64) {}

    /// The state of the oldest message from `peer`, whose receive was posted with memory. `Done` releases it.
    fn test_receive(&mut self, _peer: usize) -> Result<Delivery> {
        Err(error!(Unsupported, "this transport has no direct receives"))
    }
}

/// Looks for a message from `peer` up to `spin_count` times.
#[inline(always)]
pub(crate) fn spin_for<T: Transport + ?Sized>(
    transport: &mut T,
    peer: usize,
    mut spin_count: u32,
) -> Result<Option<Message>> {
    loop {
        let message = transport.peek(peer)?;
        spin_count -= 1;
        if message.is_some() || spin_count == 0 {
            return Ok(message);
        }
        std::hint::spin_loop();
    }
}
