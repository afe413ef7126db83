//! Work that takes one turn in a communicator's order of collectives.

use super::Comm;
use super::cache::{Key, Schedules};
use crate::executor::{Cursor, Executor, Progress, Schedule};
use crate::signature::Purpose;
use crate::transport::Buffers;
use crate::{Call, Error, Result};
use std::sync::Arc;

/// It is advanced by waiters and by the progress thread, one at a time, and must never block.
pub trait Task: Send {
    /// An error fails the communicator on all ranks.
    fn advance(&mut self, session: &mut Session) -> Result<Progress>;

    /// The communicator has failed, and its transport is revoked. The task may never have been advanced.
    fn cancel(&mut self, _error: &Error) {}

    /// See [`Call::match_id`].
    fn match_id(&self) -> &str {
        ""
    }

    /// For the trace: the host call that the task makes, if it is just that.
    fn call(&self) -> Option<Call<'_>> {
        None
    }
}

/// The communicator, during a task's turn.
pub struct Session<'a> {
    pub comm: &'a Comm,
    /// Raise its `steps_done` for progress made by other means, or the task counts as stuck.
    pub executor: &'a mut Executor,
    /// The digest up to this call, which all its messages carry.
    pub stamp: u64,
    pub(super) schedules: &'a mut Schedules,
}

/// A host collective inside a task. All ranks must make the same ones, one after another.
pub struct Run {
    schedule: Arc<Schedule>,
    cursor: Cursor,
}

impl Run {
    pub(super) fn new(schedule: Arc<Schedule>, cursor: Cursor) -> Self {
        Self { schedule, cursor }
    }
}

impl Session<'_> {
    /// `call` must be valid.
    pub fn prepare(&mut self, call: &Call, purpose: Purpose) -> Result<Run> {
        let schedule = self.schedules.get(self.comm, call, Key::new(call, purpose))?.schedule.clone();
        Ok(Run::new(schedule, Cursor::new(Buffers::of(call, self.stamp))))
    }

    /// # Safety
    /// The call's buffers stay valid until this gives `Done`, or the task is cancelled.
    pub unsafe fn advance(&mut self, run: &mut Run) -> Result<Progress> {
        // SAFETY: by the caller's promise.
        unsafe { self.executor.advance(&run.schedule, &mut run.cursor) }
    }
}

/// A call that outlives its caller's counts.
#[derive(Clone, Debug)]
pub struct OwnedCall {
    call: Call<'static>,
    input_counts: Vec<usize>,
    output_counts: Vec<usize>,
    match_id: String,
}

// SAFETY: it only holds addresses; using them is what is unsafe.
unsafe impl Send for OwnedCall {}
// SAFETY: as above.
unsafe impl Sync for OwnedCall {}

impl OwnedCall {
    pub fn new(call: &Call) -> Self {
        let Call { collective, input, output, count, dtype, root, tag, .. } = *call;
        Self {
            call: Call {
                op: call.op.clone(),
                root,
                tag,
                ..Call::new(collective, input, output, count, dtype)
            },
            input_counts: call.input_counts.to_vec(),
            output_counts: call.output_counts.to_vec(),
            match_id: call.match_id.to_owned(),
        }
    }

    pub fn get(&self) -> Call<'_> {
        Call { match_id: &self.match_id, ..self.call.clone() }
            .with_counts(&self.input_counts, &self.output_counts)
    }
}

pub(super) struct HostCall {
    call: OwnedCall,
    run: Option<Run>,
}

impl HostCall {
    /// # Safety
    /// The call is valid, and its buffers stay so until the task has ended.
    pub unsafe fn new(call: &Call) -> Self {
        Self { call: OwnedCall::new(call), run: None }
    }
}

impl Task for HostCall {
    fn advance(&mut self, session: &mut Session) -> Result<Progress> {
        let run = match &mut self.run {
            Some(run) => run,
            none => none.insert(session.prepare(&self.call.get(), Purpose::Plain)?),
        };
        // SAFETY: promised to `new`.
        unsafe { session.advance(run) }
    }

    fn match_id(&self) -> &str {
        &self.call.match_id
    }

    fn call(&self) -> Option<Call<'_>> {
        Some(self.call.get())
    }
}

/// The rest of a host call whose first attempt had to wait, or failed.
pub(super) struct Begun(Result<Run>);

impl Begun {
    /// # Safety
    /// The call's buffers stay valid until the task has ended.
    pub unsafe fn new(rest: Result<Run>) -> Self {
        Self(rest)
    }
}

impl Task for Begun {
    fn advance(&mut self, session: &mut Session) -> Result<Progress> {
        let run = self.0.as_mut().map_err(|error| error.clone())?;
        // SAFETY: promised to `new`.
        unsafe { session.advance(run) }
    }
}

/// Stands for a call that was refused.
pub(super) struct Nothing;

impl Task for Nothing {
    fn advance(&mut self, _: &mut Session) -> Result<Progress> {
        Ok(Progress::Done)
    }
}
