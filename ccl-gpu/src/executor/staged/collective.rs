//! Runs the host's own schedule for a collective on device buffers. Messages pass through a ring of pinned
//! memory, and every reduction runs on the device, so the bits are the host's over any transport.
//!
//! Copies to and from the device overlap with the transport: a step's sends wait in the ring while later
//! steps go on. That only adds room to the queues that the plans were proved with.

use super::blocked::BlockedQueue;
use super::staging::{Needs, Staging, aligned};
use crate::executor::{call::DeviceCall, task::Turn};
use crate::kernel::{Combine, Source};
use crate::{Command, Place, opencl::OPERANDS};
use ccl_core::comm::Session;
use ccl_core::executor::schedule::{Area, BoundStep, Operand};
use ccl_core::executor::{NarrowedMessage, Progress, Schedule};
use ccl_core::kernel::{self as host, Form};
use ccl_core::{Op, Result};
use std::collections::VecDeque;
use std::ops::ControlFlow::{self, Break, Continue};

/// How many steps of any size a call can have under way.
const STEPS_IN_FLIGHT: usize = 32;

#[derive(Clone)]
struct Message {
    peer: usize,
    /// In the ring.
    bytes: usize,
    narrowed: Option<NarrowedMessage>,
}

impl Message {
    fn wire_bytes(&self) -> usize {
        self.narrowed.as_ref().map_or(self.bytes, NarrowedMessage::bytes)
    }

    /// # Safety
    /// `from` holds the message, and `to` has room for it as it travels.
    unsafe fn write(&self, from: *const u8, to: *mut u8) {
        // SAFETY: by the caller's promise.
        unsafe {
            match &self.narrowed {
                Some(narrowed) => narrowed.encode(from, to),
                None => host::copy(from, &[to], self.bytes, false),
            }
        }
    }

    /// # Safety
    /// `from` holds the message as it travels, and `to` has room for it.
    unsafe fn read(&self, from: *const u8, to: *mut u8) {
        // SAFETY: by the caller's promise.
        unsafe {
            match &self.narrowed {
                Some(narrowed) => narrowed.decode(from, to),
                None => host::copy(from, &[to], self.bytes, false),
            }
        }
    }
}

/// A step that has been submitted, and still has its stretch of the ring.
struct Flight {
    submission: u64,
    /// Whether what it sends has to come from the device first.
    downloads: bool,
    message: Place,
    sends: VecDeque<Message>,
    salt: u64,
    /// The count of ring bytes taken, up to its end.
    end: usize,
}

struct Pipeline<'a> {
    call: &'a DeviceCall,
    schedule: &'a Schedule,
    staging: &'a Staging,
    needs: Needs,
    blocked: &'a mut BlockedQueue,
    flights: VecDeque<Flight>,
    /// What this rank has sent to itself, to have it rounded as a narrow wire rounds it for the others.
    to_itself: Option<Vec<u8>>,
    /// Bytes of the ring that were ever taken, and given back.
    taken: usize,
    freed: usize,
}

/// Fetches a factor that is in device memory. The caller's queue has reached the stream block.
pub async fn fetch_factor(
    turn: &Turn,
    call: &mut DeviceCall,
    staging: &Staging,
    blocked: &mut BlockedQueue,
) -> Result<()> {
    let (Some(from), to, dtype) = (call.factor_at, staging.ring(), call.arithmetic.dtype) else {
        return Ok(());
    };
    // SAFETY: the factor was checked like a buffer, and the ring is idle between calls.
    let submission = unsafe { blocked.submit(&[Command::Copy { from, to, bytes: dtype.size() }]) }?;
    turn.poll(|| blocked.has_finished(submission)).await?;
    let (element, accumulator) =
        (host::Source { data: to.address() as *const u8, form: Form::Raw }, &raw mut call.factor);
    // SAFETY: one element is there, and a sum's accumulator is at most a word wide.
    unsafe {
        host::Reduction::new(dtype, &Op::Sum, 1)?.combine(
            &[element],
            &[accumulator.cast()],
            Form::Partial,
            1,
            false,
        )
    }
}

/// The caller's queue has reached the stream block.
pub async fn run(
    turn: &Turn,
    call: &DeviceCall,
    schedule: &Schedule,
    staging: &Staging,
    blocked: &mut BlockedQueue,
) -> Result<()> {
    let needs = Needs::of(schedule);
    let mut pipeline = Pipeline {
        call,
        schedule,
        staging,
        needs,
        blocked,
        flights: VecDeque::new(),
        to_itself: None,
        taken: 0,
        freed: 0,
    };
    for (step, chunk) in schedule.plan.in_order(schedule.chunking.chunks) {
        if let Some(step) = schedule.bind(step, chunk) {
            pipeline.step(turn, &step, chunk).await?;
        }
    }
    turn.until(|session| match pipeline.send_and_retire(session)? {
        Some(progress) => Ok(Continue(progress)),
        None => {
            Ok(session.executor.transport.poll()?.map_or(Break(()), |peer| Continue(Progress::Waiting(peer))))
        }
    })
    .await
}

impl Pipeline<'_> {
    /// Sends what is ready, in order. Says what the oldest flight waits for, if there is one.
    fn send_and_retire(&mut self, session: &mut Session) -> Result<Option<Progress>> {
        let (transport, mut blocked) = (&mut session.executor.transport, None);
        'sending: for flight in &mut self.flights {
            while let Some(message) = flight.sends.front() {
                if flight.downloads && !self.blocked.has_finished(flight.submission)? {
                    break 'sending;
                }
                let (peer, bytes, data) =
                    (message.peer, message.wire_bytes(), flight.message.address() as *const u8);
                if peer == session.comm.rank {
                    // SAFETY: both have room for the message, and the device is not writing it.
                    unsafe { message.write(data, self.to_itself.insert(vec![0; bytes]).as_mut_ptr()) };
                    flight.sends.pop_front();
                    continue;
                }
                let Some(room) = transport.reserve(peer, bytes)? else {
                    blocked = Some(Progress::Waiting(peer));
                    break 'sending;
                };
                // SAFETY: both have that many bytes, and the device is not writing the message.
                unsafe { message.write(data, room.as_ptr()) };
                transport.commit(peer, bytes, session.stamp.wrapping_add(flight.salt))?;
                flight.sends.pop_front();
                session.executor.steps_done += 1;
            }
        }
        transport.poll()?;
        while let Some(flight) = self.flights.front().filter(|flight| flight.sends.is_empty()) {
            if !self.blocked.has_finished(flight.submission)? {
                return Ok(Some(Progress::Polling));
            }
            self.freed = flight.end;
            self.flights.pop_front();
            session.executor.steps_done += 1;
        }
        Ok(self.flights.front().map(|_| blocked.unwrap_or(Progress::Polling)))
    }

    async fn take_from_ring(&mut self, turn: &Turn, bytes: usize) -> Result<Place> {
        let ring = self.staging.ring_bytes;
        let start =
            if self.taken % ring + bytes > ring { self.taken.next_multiple_of(ring) } else { self.taken };
        self.taken = start + bytes;
        // Each step lets other threads and communicators have a turn.
        let mut has_paused = false;
        turn.until(|session| match self.send_and_retire(session)? {
            Some(progress) if self.taken - self.freed > ring || self.flights.len() >= STEPS_IN_FLIGHT => {
                Ok(Continue(progress))
            }
            _ if !std::mem::replace(&mut has_paused, true) => Ok(Continue(Progress::Paused)),
            _ => Ok(Break(self.staging.ring().at(start % ring))),
        })
        .await
    }

    fn receive(
        &mut self,
        session: &mut Session,
        expected: &Message,
        salt: u64,
        into: Place,
    ) -> Result<ControlFlow<(), Progress>> {
        let sending = self.send_and_retire(session)?;
        let (peer, bytes, into) = (expected.peer, expected.wire_bytes(), into.address() as *mut u8);
        if peer == session.comm.rank {
            let Some(message) = self.to_itself.take() else {
                return Ok(Continue(sending.unwrap_or(Progress::Paused)));
            };
            // SAFETY: the step before sent these blocks, and no flight has this stretch of the ring.
            unsafe { expected.read(message.as_ptr(), into) };
            return Ok(Break(()));
        }
        let transport = &mut session.executor.transport;
        let Some(message) = transport.peek(peer)? else {
            return Ok(Continue(sending.unwrap_or(Progress::Waiting(peer))));
        };
        if (message.stamp, message.len) != (session.stamp.wrapping_add(salt), bytes) {
            session.executor.salts = [message.stamp.wrapping_sub(session.stamp), salt];
            return Ok(Continue(Progress::Refused(peer)));
        }
        // SAFETY: both have that many bytes, and no flight has this stretch of the ring.
        unsafe { expected.read(message.data.as_ptr(), into) };
        transport.release(peer).map(Break)
    }

    async fn step(&mut self, turn: &Turn, step: &BoundStep, chunk: usize) -> Result<()> {
        let [receives, sends] =
            [(0, &step.sources), (step.sources.len(), &step.destinations)].map(|(first, all)| {
                let message = |(index, &Operand { peer, bytes, .. })| Message {
                    peer,
                    bytes,
                    narrowed: NarrowedMessage::of(step, index),
                };
                (first..)
                    .zip(all)
                    .filter(|(_, operand)| operand.is_message())
                    .map(message)
                    .collect::<Vec<_>>()
            });
        // All sends of a step are alike, and a plain move passes on the very message that came.
        let passes_on = step.is_copy && !receives.is_empty();
        let messages = receives.iter().chain(sends.first().filter(|_| !passes_on));
        let (mut offsets, mut end) = (vec![0], 0);
        for message in messages {
            end += aligned(message.bytes);
            offsets.push(end);
        }
        let pinned = self.take_from_ring(turn, end).await?;
        for (transfer, &offset) in receives.iter().zip(&offsets) {
            turn.until(|session| self.receive(session, transfer, step.salt, pinned.at(offset))).await?;
        }

        let (device, outgoing) =
            (self.staging.on_device(), if passes_on { 0 } else { offsets[receives.len()] });
        let message_area = if step.is_copy { pinned } else { device };
        let start_of = |operand: &Operand, is_source: bool| match operand.area {
            area @ (Area::Input | Area::Output) => {
                self.call.places()[area as usize].at(chunk * self.schedule.stride_bytes)
            }
            Area::Scratch => device.at(self.needs.scratch_offset(chunk)),
            Area::Message | Area::Reply | Area::Published => {
                let received = receives.iter().position(|from| is_source && from.peer == operand.peer);
                message_area.at(received.map_or(outgoing, |at| offsets[at]))
            }
        };
        let mut commands = Vec::new();
        if !step.is_copy {
            let upload = |(message, &at): (&Message, &usize)| {
                Command::copy(pinned.at(at), device.at(at), message.bytes)
            };
            commands.extend(receives.iter().zip(&offsets).filter_map(upload));
        }
        for stretch in step.stretches() {
            let (from, to) = stretch.offsets.split_at(step.sources.len());
            let source = |(operand, &offset): (&Operand, &usize)| Source {
                place: start_of(operand, true).at(offset),
                form: operand.form,
            };
            let mut targets = Vec::new();
            for place in
                step.destinations.iter().zip(to).map(|(operand, &offset)| start_of(operand, false).at(offset))
            {
                targets.extend(Some(place).filter(|place| !targets.contains(place)));
            }
            self.describe(
                step,
                stretch.count,
                step.sources.iter().zip(from).map(source).collect(),
                targets,
                &mut commands,
            );
        }
        if let Some(message) = sends.first().filter(|_| !step.is_copy) {
            commands.extend(Command::copy(device.at(outgoing), pinned.at(outgoing), message.bytes));
        }
        // SAFETY: the schedule keeps within the call's buffers, and `Needs` within the staging memory.
        let submission = unsafe { self.blocked.submit(&commands) }?;
        let (message, sends) = (pinned.at(outgoing), sends.into());
        self.flights.push_back(Flight {
            submission,
            downloads: !passes_on,
            message,
            sends,
            salt: step.salt,
            end: self.taken,
        });
        Ok(())
    }

    /// Adds the commands for one stretch.
    fn describe(
        &self,
        step: &BoundStep,
        count: usize,
        mut sources: Vec<Source>,
        targets: Vec<Place>,
        commands: &mut Vec<Command>,
    ) {
        if step.is_copy {
            let bytes = count * self.schedule.width(step.result);
            return commands
                .extend(targets.into_iter().filter_map(|to| Command::copy(sources[0].place, to, bytes)));
        }
        let (arithmetic, carry) =
            (self.call.arithmetic, self.staging.on_device().at(self.needs.carry_offset()));
        let factor = self.call.factor;
        while sources.len() > OPERANDS {
            let total = Source { place: carry, form: Form::Partial };
            let first = sources.splice(..OPERANDS, [total]).collect();
            commands.push(Command::Combine(Combine {
                arithmetic,
                factor,
                count,
                sources: first,
                targets: vec![carry],
                result: Form::Partial,
            }));
        }
        commands.push(Command::Combine(Combine {
            arithmetic,
            factor,
            count,
            sources,
            targets,
            result: step.result,
        }));
    }
}
