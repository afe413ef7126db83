//! The commonest small calls as one straight pass: send from the input, then receive into the output.
//!
//! The pass is compiled into each transport, with that transport's methods inlined. If it would have to wait long,
//! it stops, and the executor goes on from that step of the schedule.

use super::{Transport, spin_for};
use crate::kernel::{self, Form, Reduction, Source, StandardFloatMode};
use crate::{Call, Result};

/// With more operands than this, the executor's own cost no longer shows.
pub(crate) const MAX_SOURCES: usize = 8;

/// Bytes to or from a peer, at an offset in the input or the output.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub peer: usize,
    pub offset: usize,
    pub bytes: usize,
    /// Added to the stamp.
    pub salt: u64,
}

/// This rank's own part, from the input to the output.
#[derive(Clone, Copy)]
pub(crate) struct LocalCopy {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

/// Reduces what is received, and the input, into the output.
#[derive(Clone)]
pub(crate) struct Reduce {
    pub reduction: Reduction,
    /// Where the input comes among the sources.
    pub own_place: usize,
    pub from: usize,
    pub to: usize,
    pub count: usize,
}

#[derive(Clone, Default)]
pub struct FastPath {
    pub(crate) sends: Vec<Transfer>,
    /// The sends all have the same bytes, which are written once.
    pub(crate) is_published: bool,
    pub(crate) local_copy: Option<LocalCopy>,
    /// The schedule's steps that the sends and the local copy stand for.
    pub(crate) sending_steps: usize,
    /// A step each, unless they are reduced.
    pub(crate) receives: Vec<Transfer>,
    pub(crate) reduce: Option<Reduce>,
    pub(crate) only_peer: Option<usize>,
    pub(crate) max_bytes: usize,
}

/// One call's buffers, and the stamp of its messages.
#[derive(Clone, Copy)]
pub struct Buffers {
    pub input: *const u8,
    pub output: *mut u8,
    pub stamp: u64,
}

impl Buffers {
    #[inline(always)]
    pub fn of(call: &Call, stamp: u64) -> Self {
        Self { input: call.input, output: call.output, stamp }
    }
}

impl FastPath {
    /// What a pass gives in place of a number of steps, if the call has ended.
    pub const DONE: usize = usize::MAX;

    /// The rank that it sends to or receives from, if there is only one, and one message each way at most.
    #[inline]
    pub fn only_peer(&self) -> Option<usize> {
        self.only_peer
    }

    /// No message is longer.
    #[inline]
    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    /// The peer and length of each message that a pass has sent, if it gave `steps`.
    #[inline]
    pub fn sent(&self, steps: usize) -> impl Iterator<Item = (usize, usize)> {
        let sends = if steps > 0 { &self.sends[..] } else { &[] };
        sends.iter().map(|send| (send.peer, send.bytes))
    }

    /// Gives [`DONE`](Self::DONE), or how many steps ran before one had to wait.
    ///
    /// # Safety
    /// The buffers are valid for the call that this was made for. `PAIR` compiles the loops away, and needs an
    /// [`only_peer`](Self::only_peer).
    #[inline(always)]
    pub unsafe fn run<const PAIR: bool>(
        &self,
        transport: &mut (impl Transport + ?Sized),
        Buffers { input, output, stamp }: Buffers,
        spin_count: u32,
    ) -> Result<usize> {
        macro_rules! each {
            ($item:pat in $list:expr => $body:expr) => {
                for $item in $list {
                    $body;
                    if PAIR {
                        break;
                    }
                }
            };
        }
        let mut steps = self.sending_steps;
        macro_rules! receive {
            ($transfer:expr) => {{
                let expected = (stamp.wrapping_add($transfer.salt), $transfer.bytes);
                match spin_for(transport, $transfer.peer, spin_count)? {
                    Some(message) if (message.stamp, message.len) == expected => message.data.as_ptr(),
                    _ => return Ok(steps),
                }
            }};
        }

        // Nothing is sent until there is room for all, so that the executor can start afresh.
        let is_published = !PAIR && self.is_published;
        each!((place, send) in self.sends.iter().enumerate() => {
            let room = match is_published {
                true => transport.publish(send.peer, send.bytes)?,
                false => transport.reserve(send.peer, send.bytes)?,
            };
            let Some(room) = room else { return Ok(0) };
            if !is_published || place == 0 {
                // SAFETY: the schedule keeps each transfer within its buffer, and the room has that length.
                unsafe { kernel::copy_one(input.wrapping_add(send.offset), room.as_ptr(), send.bytes, false) }
            }
        });
        each!(send in &self.sends => transport.commit(send.peer, send.bytes, stamp.wrapping_add(send.salt))?);
        if let Some(LocalCopy { from, to, bytes }) = self.local_copy
            && input.wrapping_add(from) != output.wrapping_add(to)
        {
            // SAFETY: as above; a call's buffers overlap only exactly.
            unsafe { kernel::copy_one(input.wrapping_add(from), output.wrapping_add(to), bytes, false) };
        }
        // Looking for the answer any sooner would take away the cache line that the peer is about to write.
        let mut unflushed = transport.poll()?;

        if let Some(Reduce { reduction, own_place, from, to, count }) = &self.reduce {
            // Reading the mode takes longer than a small sum, so it is done while the messages are on their way.
            let mode = StandardFloatMode::enter();
            let (own, sum) = (input.wrapping_add(*from), output.wrapping_add(*to));
            if PAIR {
                let transfer = &self.receives[0];
                let theirs = receive!(transfer).cast_const();
                let [left, right] = if *own_place == 0 { [own, theirs] } else { [theirs, own] };
                // SAFETY: the input, the message and the output each hold `count` elements.
                unsafe { reduction.combine_pair(&mode, left, right, sum, *count) }?;
            } else {
                let mut sources = [Source { data: own, form: Form::Raw }; MAX_SOURCES];
                for (place, transfer) in self.receives.iter().enumerate() {
                    sources[place + usize::from(place >= *own_place)].data = receive!(transfer);
                }
                let sources = &sources[..=self.receives.len()];
                // SAFETY: as above.
                unsafe { reduction.combine_in(&mode, sources, &[sum], Form::Final, *count, false) }?;
            }
            each!(transfer in &self.receives => transport.release(transfer.peer)?);
            steps += 1;
            unflushed = transport.poll()?;
        } else if !self.receives.is_empty() {
            each!(transfer in &self.receives => {
                let data = receive!(transfer);
                // SAFETY: the message has that length, and the schedule keeps each transfer within its buffer.
                unsafe { kernel::fetch_one(data, output.wrapping_add(transfer.offset), transfer.bytes) };
                transport.release(transfer.peer)?;
                steps += 1
            });
            unflushed = transport.poll()?;
        }
        Ok(if unflushed.is_none() { Self::DONE } else { steps })
    }
}
