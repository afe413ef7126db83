//! A queue: a compute list and perhaps a copy list, kept in one order by events.

use super::{
    Context,
    api::{Owned, Raw},
    event::Event,
    list::{append, barrier},
    memory::Memory,
    replay::Recordings,
};
use crate::{Command, MemoryKind, Place, RawQueue};
use ccl_core::Result;
use std::{collections::VecDeque, ops::Range, ptr, sync::Arc};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Its owner appends commands of their own too.
    Caller,
    Side,
    TimedSide,
}

struct Submission {
    list: Raw,
    done: Arc<Event>,
    /// The event of the other list that this one waits for.
    _after: Option<Arc<Event>>,
    /// Where the device writes its clock, at the start and at the end.
    stamps: Option<Memory>,
}

pub struct Queue {
    purpose: Purpose,
    unfinished: VecDeque<Submission>,
    finished: u64,
    recordings: Recordings,
    spare_stamps: Vec<Memory>,
    span: Option<Range<u64>>,
    compute: Owned,
    copy: Option<Owned>,
    // Last, as the recordings refer to its kernels.
    context: Arc<Context>,
}

impl Queue {
    pub fn new(context: &Arc<Context>, purpose: Purpose) -> Result<Self> {
        let engines = context.gpu.engines;
        let (compute, copy) = if purpose == Purpose::Caller {
            (engines.usual, None)
        } else {
            (context.side_engine()?, engines.copy)
        };
        Ok(Self {
            purpose,
            unfinished: VecDeque::new(),
            finished: 0,
            recordings: Recordings::new(compute),
            spare_stamps: Vec::new(),
            span: None,
            compute: context.immediate_list(compute)?,
            copy: copy.map(|engine| context.immediate_list(engine)).transpose()?,
            context: context.clone(),
        })
    }

    /// Copy engines move data to and from the host; within the device, the compute engine copies faster.
    fn list_for(&self, commands: &[Command]) -> Raw {
        let crosses = |command: &Command| {
            matches!(
                command,
                Command::Copy { from: Place::Host(_), .. } | Command::Copy { to: Place::Host(_), .. }
            )
        };
        let copy = self.copy.as_ref().filter(|_| !commands.is_empty() && commands.iter().all(crosses));
        copy.unwrap_or(&self.compute).raw
    }

    /// # Safety
    /// As for [`submit`](crate::Queue::submit), and `stamps` lives as long as the operands.
    unsafe fn append(&mut self, list: Raw, commands: &[Command], stamps: Option<u64>) -> Result<()> {
        let number = self.finished + self.unfinished.len() as u64;
        // SAFETY: the list is ours, and a recorded list is idle when it is given out.
        unsafe {
            let stamp = |offset| {
                let Some(stamps) = stamps else { return Ok(()) };
                barrier(list, None, None)?;
                call!(zeCommandListAppendWriteGlobalTimestamp(
                    list,
                    stamps + offset,
                    Raw::NULL,
                    0,
                    ptr::null()
                ))
            };
            if self.purpose == Purpose::Caller {
                barrier(list, None, None)?;
            }
            stamp(0)?;
            match self.recordings.list(&self.context, commands, number, self.finished)? {
                Some(recorded) => call!(zeCommandListImmediateAppendCommandListsExp(
                    list,
                    1,
                    &recorded,
                    Raw::NULL,
                    0,
                    ptr::null()
                ))?,
                None => append(&self.context, list, commands)?,
            }
            stamp(8)
        }
    }

    fn note_times(&mut self, stamps: Memory) {
        // SAFETY: this is pinned memory, aligned and of that size, and the device has finished with it.
        let [start, end] = unsafe { (stamps.place.address() as *const [u64; 2]).read_volatile() };
        if let Some(clock) = *self.context.clock.lock() {
            let start = self.span.take().map_or_else(|| clock.host_time(start), |span| span.start);
            self.span = Some(start..clock.host_time(end));
        }
        self.spare_stamps.push(stamps);
    }
}

impl crate::Queue for Queue {
    fn raw(&self) -> RawQueue {
        let (context, device) = (self.context.raw.pointer(), self.context.gpu.device.pointer());
        RawQueue::LevelZero { context, device, list: self.compute.raw.pointer() }
    }

    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()> {
        self.pending()?;
        let list = self.list_for(commands);
        let after = self.unfinished.back().filter(|last| last.list != list).map(|last| last.done.clone());
        let done = Arc::new(self.context.events.take()?);
        let stamps = (self.purpose == Purpose::TimedSide && !commands.is_empty())
            .then(|| {
                self.spare_stamps.pop().map_or_else(|| self.context.allocate(MemoryKind::Pinned, 16), Ok)
            })
            .transpose()?;
        // SAFETY: the list is ours, the submission keeps events and stamps, and the caller keeps the operands.
        unsafe {
            if let Some(after) = &after {
                barrier(list, None, Some(after))?;
            }
            // Commands before one that was refused still run, so the submission counts in either case.
            let appended = self.append(list, commands, stamps.as_ref().map(|stamps| stamps.place.address()));
            barrier(list, Some(&done), None)?;
            self.unfinished.push_back(Submission { list, done, _after: after, stamps });
            appended
        }
    }

    fn pending(&mut self) -> Result<usize> {
        while self.unfinished.front().map_or(Ok(false), |first| first.done.is_signalled())? {
            self.finished += 1;
            if let Some(stamps) = self.unfinished.pop_front().and_then(|first| first.stamps) {
                self.note_times(stamps);
            }
        }
        Ok(self.unfinished.len())
    }

    fn finish(&mut self) -> Result<()> {
        if self.purpose == Purpose::Caller {
            // SAFETY: there are no operands.
            unsafe { self.submit(&[]) }?;
        }
        if let Some(last) = self.unfinished.back() {
            last.done.wait(u64::MAX)?;
        }
        self.pending().map(drop)
    }

    fn take_span(&mut self) -> Option<Range<u64>> {
        self.span.take()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // It fails only when the device is lost, and then nothing runs any more.
        let _ = crate::Queue::finish(self);
    }
}
