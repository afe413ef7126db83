//! The commonest small calls, compiled to one straight pass: send from the input, then receive into the output.
//!
//! A pass that would have to wait long stops at a step of the schedule, and the executor goes on from there.

use super::schedule::{Area, BoundStep};
use super::{Cursor, spin_for};
use crate::Result;
use crate::kernel::{self, Form, Reduction, Source, StandardFloatMode};
use crate::transport::Transport;

/// With longer messages or more operands than these, the executor's own cost no longer shows.
const MAX_BYTES: usize = 16 << 10;
const MAX_SOURCES: usize = 8;

/// Bytes to or from a peer, at an offset in the input or the output.
#[derive(Clone, Copy)]
struct Move {
    peer: usize,
    offset: usize,
    bytes: usize,
}

/// This rank's own part, from the input to the output.
#[derive(Clone, Copy)]
struct Kept {
    from: usize,
    to: usize,
    bytes: usize,
}

/// Reduces what is received, and the input, into the output.
struct Reduce {
    reduction: Reduction,
    /// Where the input comes among the sources, and its offset.
    own: (usize, usize),
    to: usize,
    count: usize,
}

#[derive(Default)]
pub struct FastPath {
    sends: Vec<Move>,
    kept: Option<Kept>,
    /// The schedule's steps that those two stand for.
    sending_steps: usize,
    /// A step each, unless they are reduced.
    receives: Vec<Move>,
    reduce: Option<Reduce>,
    only_peer: Option<usize>,
}

impl FastPath {
    /// `None` if the steps have another shape.
    pub(super) fn new(steps: &[BoundStep], reduction: Option<&Reduction>) -> Option<Self> {
        let is_small = |step: &BoundStep| step.sources.iter().all(|from| from.bytes <= MAX_BYTES);
        steps.iter().all(|step| is_small(step) && step.further.is_empty() && step.salt == 0).then_some(())?;
        let is_sending = |step: &&BoundStep| step.is_copy && step.sources[0].area == Area::Input;
        let mut fast_path =
            Self { sending_steps: steps.iter().take_while(is_sending).count(), ..Self::default() };
        let (sending, receiving) = steps.split_at(fast_path.sending_steps);
        for step in sending {
            let from = step.sources[0].offset;
            for to in &step.destinations {
                match to.area {
                    Area::Message if fast_path.sends.iter().all(|send| send.peer != to.peer) => {
                        fast_path.sends.push(Move { peer: to.peer, offset: from, bytes: to.bytes });
                    }
                    Area::Output if fast_path.kept.is_none() => {
                        fast_path.kept = Some(Kept { from, to: to.offset, bytes: to.bytes });
                    }
                    _ => return None,
                }
            }
        }
        for step in receiving {
            let [to] = step.destinations[..] else { return None };
            (to.area == Area::Output).then_some(())?;
            let messages = step.sources.iter().filter(|from| from.area == Area::Message);
            let moves = messages.map(|from| Move { peer: from.peer, offset: to.offset, bytes: from.bytes });
            fast_path.receives.extend(moves);
            if step.is_copy && step.receives {
                continue;
            }
            let own = step.sources.iter().position(|from| from.area == Area::Input)?;
            let is_plain =
                step.result == Form::Final && step.sources.iter().all(|from| from.form == Form::Raw);
            let fits = fast_path.receives.len() + 1 == step.sources.len()
                && (2..=MAX_SOURCES).contains(&step.sources.len());
            (receiving.len() == 1 && is_plain && fits).then_some(())?;
            let (reduction, own) = (reduction?.clone(), (own, step.sources[own].offset));
            fast_path.reduce = Some(Reduce { reduction, own, to: to.offset, count: step.count });
        }
        let peers = || fast_path.sends.iter().chain(&fast_path.receives).map(|message| message.peer);
        fast_path.only_peer =
            peers().min().filter(|&peer| peers().max() == Some(peer) && fast_path.receives.len() < 2);
        Some(fast_path)
    }

    /// The one rank that it sends to or receives from, if there is only one.
    #[inline]
    pub fn only_peer(&self) -> Option<usize> {
        self.only_peer
    }

    /// The peer and length of each message that a pass has sent, if it left `cursor` so.
    #[inline]
    pub fn sent(&self, cursor: &Cursor) -> impl Iterator<Item = (usize, usize)> {
        let sends = if cursor.step > 0 { &self.sends[..] } else { &[] };
        sends.iter().map(|send| (send.peer, send.bytes))
    }

    /// Gives whether the call is done; if not, `cursor` is at the step that has to wait.
    ///
    /// # Safety
    /// The cursor is new, and its buffers are valid for the call that this was made for. `PAIR`, which compiles
    /// the loops away, needs an [`only_peer`](Self::only_peer).
    #[inline(always)]
    pub unsafe fn run<const PAIR: bool>(
        &self,
        transport: &mut (impl Transport + ?Sized),
        cursor: &mut Cursor,
        spin_count: u32,
    ) -> Result<bool> {
        let Cursor { input, output, stamp, .. } = *cursor;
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
        macro_rules! take {
            ($receive:expr) => {
                match spin_for(transport, $receive.peer, spin_count)? {
                    Some(message) if (message.stamp, message.len) == (stamp, $receive.bytes) => {
                        message.data.as_ptr()
                    }
                    _ => return Ok(false),
                }
            };
        }

        // Nothing is sent until there is room for all, so that the executor can start afresh.
        each!(send in &self.sends => {
            let Some(room) = transport.reserve(send.peer, send.bytes)? else { return Ok(false) };
            // SAFETY: the schedule keeps each move within its buffer, and the room has that length.
            unsafe { kernel::copy_one(input.wrapping_add(send.offset), room.as_ptr(), send.bytes, false) }
        });
        each!(send in &self.sends => transport.commit(send.peer, send.bytes, stamp)?);
        if let Some(Kept { from, to, bytes }) = self.kept
            && input.wrapping_add(from) != output.wrapping_add(to)
        {
            // SAFETY: as above; a call's buffers overlap only exactly.
            unsafe { kernel::copy_one(input.wrapping_add(from), output.wrapping_add(to), bytes, false) };
        }
        cursor.step = self.sending_steps;
        // Looking for the answer any sooner would take away the cache line that the peer is about to write.
        let unflushed = transport.poll()?;

        if let Some(Reduce { reduction, own, to, count }) = &self.reduce {
            // Reading the mode takes longer than a small sum, so it is done while the messages are on their way.
            let mode = StandardFloatMode::enter();
            let mut sources = [Source { data: input.wrapping_add(own.1), form: Form::Raw }; MAX_SOURCES];
            each!((place, receive) in self.receives.iter().enumerate() => {
                sources[place + usize::from(place >= own.0)].data = take!(receive)
            });
            let sources = &sources[..if PAIR { 2 } else { self.receives.len() + 1 }];
            // SAFETY: the input, the messages and the output each hold `count` elements.
            unsafe {
                reduction.combine_in(&mode, sources, &[output.wrapping_add(*to)], Form::Final, *count, false)
            }?;
            each!(receive in &self.receives => transport.release(receive.peer)?);
            cursor.step += 1;
        } else if self.receives.is_empty() {
            return Ok(unflushed.is_none());
        } else {
            each!(receive in &self.receives => {
                let data = take!(receive);
                // SAFETY: the message has that length, and the schedule keeps each move within its buffer.
                unsafe { kernel::fetch_one(data, output.wrapping_add(receive.offset), receive.bytes) };
                transport.release(receive.peer)?;
                cursor.step += 1
            });
        }
        Ok(transport.poll()?.is_none())
    }
}
