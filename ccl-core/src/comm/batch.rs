//! Small allreduces of one type and operator that are packed, and travel as one.

use super::task::Run;
use super::{Comm, Extent, Request, Session, Task};
use crate::executor::Progress;
use crate::kernel::copy_one;
use crate::signature::{Purpose, Signature};
use crate::{Call, Collective::Allreduce, DataType, Op, Result};
use std::{ops::Range, sync::Arc};

/// Above this, the two extra copies cost more than the crossing that they save.
const MAX_FUSED_CALL_BYTES: usize = 4 << 10;

/// These keep a batch in the cache, and the search for overlaps short.
const MAX_BATCH_BYTES: usize = 64 << 10;
const MAX_BATCH_CALLS: usize = 1024;

/// Decided from what the ranks agree on: an operator's parameter may differ by rank.
#[inline]
pub fn is_fusable(call: &Call) -> bool {
    let is_plain = !matches!(call.op, Op::PreMulSum(_) | Op::Custom(_)) && call.match_id.is_empty();
    call.collective == Allreduce
        && is_plain
        && call.count.saturating_mul(call.dtype.size()) <= MAX_FUSED_CALL_BYTES
}

struct Member {
    input: *const u8,
    output: *mut u8,
    count: usize,
}

pub struct Batch {
    dtype: DataType,
    op: Op,
    members: Vec<Member>,
    /// Of all members.
    count: usize,
    /// The addresses that the members write, in order.
    outputs: Vec<Range<usize>>,
}

// SAFETY: it only holds addresses; using them is what is unsafe.
unsafe impl Send for Batch {}
// SAFETY: as above.
unsafe impl Sync for Batch {}

impl Batch {
    /// `first` is valid and fusable.
    pub fn new(first: &Call) -> Self {
        let (dtype, op) = (first.dtype, first.op.clone());
        let mut batch = Self { dtype, op, members: Vec::new(), count: 0, outputs: Vec::new() };
        batch.try_add(first);
        batch
    }

    /// Gives whether `call` is valid and has joined the batch.
    #[inline]
    pub fn try_add(&mut self, call: &Call) -> bool {
        if !is_fusable(call) || call.dtype != self.dtype || call.op.code() != self.op.code() {
            return false;
        }
        let width = self.dtype.size();
        let bytes = call.count * width;
        let has_room = self.count * width + bytes <= MAX_BATCH_BYTES && self.members.len() < MAX_BATCH_CALLS;
        let extent = Extent { input: bytes, output: bytes, in_place: Some(0) };
        if !has_room || extent.check_addresses(call).is_err() {
            return false;
        }
        if bytes > 0 {
            // A call that reads or writes an earlier one's result has to come after it.
            let (input, output) = (call.input.addr(), call.output.addr());
            let Some(place) = self.gap_for(output..output + bytes) else { return false };
            if input != output && self.gap_for(input..input + bytes).is_none() {
                return false;
            }
            self.outputs.insert(place, output..output + bytes);
        }
        self.members.push(Member { input: call.input, output: call.output, count: call.count });
        self.count += call.count;
        true
    }

    /// Where `addresses` belong among the outputs, unless they overlap one.
    #[inline]
    fn gap_for(&self, addresses: Range<usize>) -> Option<usize> {
        if self.outputs.last().is_none_or(|last| last.end <= addresses.start) {
            return Some(self.outputs.len());
        }
        let next = self.outputs.partition_point(|output| output.end <= addresses.start);
        (addresses.end <= self.outputs[next].start).then_some(next)
    }

    fn call(&self, input: *const u8, output: *mut u8) -> Call<'static> {
        Call::new(Allreduce, input, output, self.count, self.dtype).with_op(self.op.clone())
    }

    /// # Safety
    /// As for [`Comm::start`], for every member.
    pub unsafe fn start(self, comm: &Arc<Comm>) -> Result<Request> {
        match self.members[..] {
            // SAFETY: by the caller's promise.
            [Member { input, output, .. }] => unsafe { comm.start(&self.call(input, output)) },
            _ => self.submit(comm, |signature, task| Ok(comm.start_task(signature, task, false))),
        }
    }

    /// # Safety
    /// As for [`Comm::run`], for every member.
    pub unsafe fn run(self, comm: &Arc<Comm>) -> Result<()> {
        match self.members[..] {
            [Member { input, output, .. }] => {
                // SAFETY: by the caller's promise.
                unsafe { comm.run(&self.call(input, output), Purpose::Plain) }.map(drop)
            }
            _ => self.submit(comm, |signature, task| comm.submit(signature, task).0.wait().map(drop)),
        }
    }

    fn submit<T>(self, comm: &Comm, submit: impl FnOnce(Signature, Box<dyn Task>) -> Result<T>) -> Result<T> {
        comm.check()?;
        comm.check_reentry()?;
        let call = self.call(self.members[0].input, self.members[0].output);
        let _announcement = comm.announce_call(&call);
        let signature = Signature::new(&call, Purpose::Fused).divided(self.members.iter().map(|it| it.count));
        submit(signature, Box::new(Fused { batch: self, packed: Vec::new(), run: None }))
    }
}

/// Packs when its turn comes, since an earlier call may still write its inputs.
struct Fused {
    batch: Batch,
    packed: Vec<u8>,
    run: Option<Run>,
}

impl Fused {
    /// Calls `copy` with each member, its place in the packed buffer and its length.
    fn for_each_member(&mut self, copy: impl Fn(&Member, *mut u8, usize)) {
        let mut place = self.packed.as_mut_ptr();
        for member in &self.batch.members {
            let bytes = member.count * self.batch.dtype.size();
            copy(member, place, bytes);
            place = place.wrapping_add(bytes);
        }
    }
}

impl Task for Fused {
    fn advance(&mut self, session: &mut Session) -> Result<Progress> {
        let run = match &mut self.run {
            Some(run) => run,
            None => {
                self.packed.reserve_exact(self.batch.count * self.batch.dtype.size());
                // SAFETY: the inputs are valid, as promised to `Batch::start`, and `packed` has room for all.
                self.for_each_member(|member, place, bytes| unsafe {
                    copy_one(member.input, place, bytes, false)
                });
                let packed = self.packed.as_mut_ptr();
                self.run.insert(session.prepare(&self.batch.call(packed, packed), Purpose::Fused)?)
            }
        };
        // SAFETY: `packed` is not touched until the call is done.
        let progress = unsafe { session.advance(run) }?;
        if progress == Progress::Done {
            // SAFETY: the outputs are valid, as promised to `Batch::start`.
            self.for_each_member(|member, place, bytes| unsafe {
                copy_one(place, member.output, bytes, false)
            });
        }
        Ok(progress)
    }
}
