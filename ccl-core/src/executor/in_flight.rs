//! Steps that move data without staging, several at a time.
//!
//! A direct send is posted when its step comes, and the executor goes on. Receives are posted ahead of their steps.
//! The checker proves plans for steps that run one by one, so this keeps to what gives the same result:
//!
//! - each peer's messages are sent and received in the order of the steps;
//! - nothing writes memory that an open transfer uses, or reads memory that an open receive fills;
//! - a receive is not posted ahead of a step that touches its memory.
//!
//! A step thus waits only for transfers of earlier steps, which it would have waited for anyway.

use super::bound_step::{BoundStep, Operand};
use super::{Cursor, Executor, Position, Progress, Schedule};
use crate::Result;
use crate::transport::{Delivery, MAX_POSTED_RECEIVES, Token, Transport};
use std::{ops::Range, ptr::NonNull};

/// Open sends, and posted receives, for all peers together. Each may hold a registration or a staging buffer.
const MAX_OPEN: usize = 32;
/// The reads and writes of coming steps that are kept track of, which bounds how far ahead receives are posted.
const MAX_ACCESSES: usize = 128;

/// What becomes of the current step.
pub(super) enum Admission {
    /// It may run in the ordinary way.
    Staged,
    /// It is in flight.
    Posted,
    /// It has to wait for this rank.
    Blocked(usize),
}

/// Addresses.
type Memory = Range<usize>;

fn overlap(a: &Memory, b: &Memory) -> bool {
    a.start < b.end && b.start < a.end
}

struct OpenSend {
    position: Position,
    peer: usize,
    memory: Memory,
    token: Token,
}

struct PostedReceive {
    position: Position,
    peer: usize,
    /// `None` for a message that its step will peek.
    memory: Option<Memory>,
    salt: u64,
}

/// All three lists are in the order of the steps.
#[derive(Default)]
pub(super) struct InFlight {
    sends: Vec<OpenSend>,
    receives: Vec<PostedReceive>,
    /// What the steps from the current one up to the horizon read and write.
    accesses: Vec<(Position, Memory)>,
    /// The first step whose receives have not been posted.
    horizon: Position,
}

/// A step that moves one stretch to or from a peer without staging.
struct DirectMove {
    message: Operand,
    data: *mut u8,
}

impl DirectMove {
    fn of(step: &BoundStep, areas: [*mut u8; 3], transport: &dyn Transport) -> Option<Self> {
        if !step.may_go_direct {
            return None;
        }
        let (from, to) = (step.sources[0], step.destinations[0]);
        let (message, local) = if step.sends { (to, from) } else { (from, to) };
        let data = areas[local.area as usize].wrapping_add(local.offset);
        let is_direct = step.must_go_direct || transport.prefers_direct(message.peer, message.bytes);
        is_direct.then_some(Self { message, data })
    }

    fn memory(&self) -> Memory {
        self.data.addr()..self.data.addr() + self.message.bytes
    }
}

/// The memory that a step touches, each with whether it writes there.
fn accesses(
    schedule: &Schedule,
    step: &BoundStep,
    areas: [*mut u8; 3],
) -> impl Iterator<Item = (Memory, bool)> {
    let operands = step.sources.iter().chain(&step.destinations).enumerate();
    operands.filter(|(_, operand)| !operand.is_message()).flat_map(move |(index, operand)| {
        let further = step.further.iter().map(move |stretch| (stretch.offsets[index], stretch.count));
        [(operand.offset, step.count)].into_iter().chain(further).map(move |(offset, count)| {
            let start = areas[operand.area as usize].addr() + offset;
            (start..start + count * schedule.width(operand.form), index >= step.sources.len())
        })
    })
}

impl InFlight {
    /// Posts the receives of the coming steps, up to the first that has to wait.
    ///
    /// # Safety
    /// As for [`Executor::advance`].
    unsafe fn post_receives(
        &mut self,
        transport: &mut dyn Transport,
        schedule: &Schedule,
        cursor: &Cursor,
        scratch: *mut u8,
    ) -> Result<()> {
        let chunks = cursor.share.len(schedule);
        while self.horizon.0 < chunks + schedule.depth && self.accesses.len() < MAX_ACCESSES {
            let position = self.horizon;
            if let Some((step, areas)) = cursor.locate(schedule, position, chunks, scratch) {
                let direct = DirectMove::of(&step, areas, transport).filter(|_| step.receives);
                let memory = direct.as_ref().map(DirectMove::memory);
                let messages = || step.sources.iter().filter(|from| from.is_message());
                let is_full = |from: &Operand| {
                    self.receives.len() >= MAX_OPEN || self.posted(from.peer) >= MAX_POSTED_RECEIVES
                };
                if messages().any(is_full) || memory.as_ref().is_some_and(|memory| self.is_in_use(memory)) {
                    break;
                }
                let stamp = cursor.buffers.stamp.wrapping_add(step.salt);
                for &Operand { peer, bytes, .. } in messages() {
                    let data = direct.as_ref().and_then(|direct| NonNull::new(direct.data));
                    // SAFETY: no earlier step uses the memory any more, and later ones wait for this receive.
                    unsafe { transport.post_receive(peer, self.posted(peer), data, bytes, stamp) }?;
                    self.receives.push(PostedReceive {
                        position,
                        peer,
                        memory: memory.clone(),
                        salt: step.salt,
                    });
                }
                self.accesses.extend(accesses(schedule, &step, areas).map(|(memory, _)| (position, memory)));
            }
            let is_last = position.1 + 1 == schedule.plan.steps.len();
            self.horizon = if is_last { (position.0 + 1, 0) } else { (position.0, position.1 + 1) };
        }
        Ok(())
    }

    fn posted(&self, peer: usize) -> usize {
        self.receives.iter().filter(|receive| receive.peer == peer).count()
    }

    /// Whether an open transfer, or a step before the horizon, uses any of `memory`.
    fn is_in_use(&self, memory: &Memory) -> bool {
        let sends = self.sends.iter().map(|send| &send.memory);
        let receives = self.receives.iter().flat_map(|receive| &receive.memory);
        let steps = self.accesses.iter().map(|(_, memory)| memory);
        sends.chain(receives).chain(steps).any(|used| overlap(used, memory))
    }

    /// The receives of the steps before `position`, all of which are direct.
    fn passed_receives(&self, position: Position) -> impl Iterator<Item = &PostedReceive> {
        self.receives.iter().take_while(move |receive| receive.position < position)
    }

    /// Whether the step at `position` needs an earlier step's transfer to be complete.
    fn conflicts(&self, position: Position, mut accesses: impl Iterator<Item = (Memory, bool)>) -> bool {
        accesses.any(|(memory, writes)| {
            let mut filling = self.passed_receives(position).flat_map(|receive| &receive.memory);
            filling.any(|filling| overlap(filling, &memory))
                || writes && self.sends.iter().any(|send| overlap(&send.memory, &memory))
        })
    }

    /// The peer of the oldest transfer that is open, of the steps before `position`.
    fn oldest_peer(&self, position: Position) -> Option<usize> {
        let send = self.sends.first().map(|send| (send.position, send.peer));
        let receive = self.passed_receives(position).next().map(|receive| (receive.position, receive.peer));
        send.into_iter().chain(receive).min().map(|(_, peer)| peer)
    }

    /// Forgets the steps before `position`, apart from their open transfers.
    fn pass(&mut self, position: Position) {
        self.accesses.retain(|(at, _)| *at >= position);
        self.receives.retain(|receive| receive.position >= position || receive.memory.is_some());
    }
}

impl Executor {
    /// Posts what can be posted, and decides on the cursor's step.
    ///
    /// # Safety
    /// As for [`advance`](Self::advance).
    #[inline(never)]
    pub(super) unsafe fn admit(
        &mut self,
        schedule: &Schedule,
        step: &BoundStep,
        areas: [*mut u8; 3],
        cursor: &mut Cursor,
    ) -> Result<Admission> {
        let (transport, position) = (&mut *self.transport, (cursor.round, cursor.step));
        let direct = DirectMove::of(step, areas, transport);
        if direct.is_none() && !cursor.is_direct {
            return Ok(Admission::Staged);
        }
        let in_flight = self.in_flight.get_or_insert_default();
        if !std::mem::replace(&mut cursor.is_direct, true) {
            in_flight.sends.clear();
            in_flight.receives.clear();
            in_flight.accesses.clear();
            in_flight.horizon = position;
        }
        in_flight.pass(position);
        // SAFETY: by the caller's promise.
        unsafe { in_flight.post_receives(transport, schedule, cursor, self.scratch.as_mut_ptr()) }?;

        let is_blocked = in_flight.horizon <= position
            || in_flight.conflicts(position, accesses(schedule, step, areas))
            || match direct {
                Some(_) => step.sends && in_flight.sends.len() >= MAX_OPEN,
                // Only a peer's oldest message can be peeked.
                None => in_flight.passed_receives(position).any(|receive| {
                    step.sources.iter().any(|from| from.is_message() && from.peer == receive.peer)
                }),
            };
        if let Some(peer) = in_flight.oldest_peer(position).filter(|_| is_blocked) {
            return Ok(Admission::Blocked(peer));
        }
        let Some(direct) = direct else { return Ok(Admission::Staged) };
        if step.sends {
            let Operand { peer, bytes, .. } = direct.message;
            let stamp = cursor.buffers.stamp.wrapping_add(step.salt);
            // SAFETY: the steps that write the memory wait for this send, and so does the end of the call.
            let Some(token) = unsafe { transport.post_send(peer, direct.data, bytes, stamp) }? else {
                return Ok(Admission::Blocked(peer));
            };
            in_flight.sends.push(OpenSend { position, peer, memory: direct.memory(), token });
        }
        self.steps_done += 1;
        Ok(Admission::Posted)
    }

    /// Ends the transfers that are complete, once the steps have stopped with `stop` or at the end of the call. Gives
    /// what the call then waits for, which is the oldest transfer if any is open.
    #[inline(never)]
    pub(super) fn complete_transfers(
        &mut self,
        cursor: &Cursor,
        stop: Option<Progress>,
    ) -> Result<Option<Progress>> {
        let Some(in_flight) = &mut self.in_flight else { return Ok(stop) };
        let (position, steps) = ((cursor.round, cursor.step), self.steps_done);
        in_flight.pass(position);
        let mut index = 0;
        while let Some(&OpenSend { peer, token, .. }) = in_flight.sends.get(index) {
            let is_first = in_flight.sends[..index].iter().all(|earlier| earlier.peer != peer);
            if is_first && self.transport.test_send(peer, token)? {
                in_flight.sends.remove(index);
                self.steps_done += 1;
            } else {
                index += 1;
            }
        }
        let mut index = 0;
        while let Some(&PostedReceive { peer, salt, .. }) =
            in_flight.receives.get(index).filter(|it| it.position < position)
        {
            let is_first = in_flight.receives[..index].iter().all(|earlier| earlier.peer != peer);
            match if is_first { self.transport.test_receive(peer)? } else { Delivery::Pending } {
                Delivery::Pending => index += 1,
                Delivery::Done => {
                    in_flight.receives.remove(index);
                    self.steps_done += 1;
                }
                Delivery::Unexpected { stamp, .. } => {
                    self.salts = [stamp.wrapping_sub(cursor.buffers.stamp), salt];
                    return Ok(Some(Progress::Refused(peer)));
                }
            }
        }
        Ok(match stop {
            Some(Progress::Refused(_)) => stop,
            Some(_) if self.steps_done != steps => Some(Progress::Paused),
            _ => in_flight.oldest_peer(position).map(Progress::Waiting).or(stop),
        })
    }
}
