//! Calls that start together. Small allreduces that follow each other travel as one.

use super::task::{HostCall, OwnedCall};
use super::{Comm, Request, Session, Task};
use crate::executor::Progress;
use crate::signature::{Purpose, Signature};
use crate::{Call, Collective, Error, ErrorExt, Op, Result};
use std::collections::{BTreeMap, HashMap};
use std::{ptr, sync::Arc};

/// Above this, the two extra copies cost more than the crossing that they save.
const MAX_FUSED_CALL: usize = 4 << 10;
const MAX_BATCH: usize = 256 << 10;

#[derive(Default)]
pub struct Group {
    /// With the error of a call that was refused, which still takes its turn.
    calls: Vec<(Arc<Comm>, OwnedCall, Option<Error>)>,
}

impl Group {
    /// Checks a call, and keeps it for [`start`](Self::start).
    pub fn add(&mut self, comm: &Arc<Comm>, call: &Call) -> Result<()> {
        comm.check()?;
        comm.check_reentry()?;
        match comm.validate(call) {
            Ok(_) => self.calls.push((comm.clone(), OwnedCall::new(call), None)),
            Err(error) => return Err(self.refuse(comm, call.collective, error)),
        }
        Ok(())
    }

    /// Like [`Comm::refuse`], in the group's order.
    pub fn refuse(&mut self, comm: &Arc<Comm>, collective: Collective, error: Error) -> Error {
        let call = OwnedCall::new(&Call { collective, ..Call::barrier() });
        self.calls.push((comm.clone(), call, Some(error.clone())));
        error.within(collective)
    }

    /// Gives what [`Comm::start`] would for each call that `add` accepted, in order. Fused calls share a request.
    ///
    /// # Safety
    /// As for [`Comm::start`], for every call.
    pub unsafe fn start(self) -> Vec<Result<Request>> {
        let mut started: Vec<Option<Result<Request>>> = vec![None; self.calls.len()];
        let mut batches = HashMap::<*const Comm, Batch>::new();
        // Receives go first, so that a send to this very rank is copied once.
        let mut order: Vec<_> = self.calls.iter().enumerate().collect();
        order.sort_by_key(|(_, (_, call, _))| call.get().collective != Collective::Recv);
        for (at, (comm, call, refused)) in order {
            let (call, batch) = (call.get(), batches.entry(Arc::as_ptr(comm)).or_default());
            let fusable = refused.is_none() && is_fusable(&call);
            if !(call.collective.is_point_to_point() || fusable && batch.takes(&call)) {
                // SAFETY: by the caller's promise.
                unsafe { std::mem::take(batch).start(&self, &mut started) };
            }
            match refused {
                Some(error) => drop(comm.refuse(call.collective, error.clone())),
                None if fusable => batch.add(at, &call),
                // SAFETY: by the caller's promise.
                None => started[at] = Some(unsafe { comm.start(&call) }),
            }
        }
        // SAFETY: by the caller's promise.
        batches.into_values().for_each(|batch| unsafe { batch.start(&self, &mut started) });
        started.into_iter().flatten().collect()
    }
}

fn bytes(call: &Call) -> usize {
    call.count * call.dtype.size()
}

/// Decided from what the ranks agree on: an operator's parameter may differ by rank.
fn is_fusable(call: &Call) -> bool {
    let plain = !matches!(call.op, Op::PreMulSum(_) | Op::Custom(_));
    call.collective == Collective::Allreduce
        && plain
        && call.match_id.is_empty()
        && bytes(call) <= MAX_FUSED_CALL
}

#[derive(Default)]
struct Batch {
    members: Vec<usize>,
    /// The members' type and operator.
    kind: (u32, u8),
    bytes: usize,
    /// The start and end of each output.
    outputs: BTreeMap<usize, usize>,
}

impl Batch {
    fn takes(&self, call: &Call) -> bool {
        // A call that reads or writes an earlier one's result has to come after it.
        let is_written = |start: usize| {
            self.outputs.range(..start + bytes(call)).next_back().is_some_and(|(_, &end)| end > start)
        };
        let independent = !is_written(call.input.addr()) && !is_written(call.output.addr());
        self.kind == (call.dtype.code(), call.op.code())
            && self.bytes + bytes(call) <= MAX_BATCH
            && independent
    }

    fn add(&mut self, at: usize, call: &Call) {
        self.members.push(at);
        self.kind = (call.dtype.code(), call.op.code());
        self.bytes += bytes(call);
        if call.count > 0 {
            self.outputs.insert(call.output.addr(), call.output.addr() + bytes(call));
        }
    }

    unsafe fn start(self, group: &Group, started: &mut [Option<Result<Request>>]) {
        let Some((comm, first, _)) = self.members.first().map(|&at| &group.calls[at]) else { return };
        let request = if self.members.len() == 1 {
            // SAFETY: promised to `Group::start`.
            unsafe { comm.start(&first.get()) }
        } else {
            let calls: Vec<_> = self.members.iter().map(|&at| group.calls[at].1.clone()).collect();
            let signature = Signature::new(&first.get(), Purpose::Fused)
                .divided(calls.iter().map(|call| call.get().count));
            let count = calls.iter().map(|call| call.get().count).sum();
            let _announcement = comm.announce_call(&Call { count, ..first.get() });
            let task = Box::new(Fused { calls, packed: Vec::with_capacity(self.bytes), whole: None });
            comm.check().map(|()| comm.start_task(signature, task, false))
        };
        self.members.iter().for_each(|&at| started[at] = Some(request.clone()));
    }
}

/// Packs when its turn comes, since an earlier call may still write its inputs.
struct Fused {
    calls: Vec<OwnedCall>,
    packed: Vec<u8>,
    whole: Option<HostCall>,
}

impl Task for Fused {
    fn advance(&mut self, session: &mut Session) -> Result<Progress> {
        let calls = || self.calls.iter().map(OwnedCall::get).filter(|call| call.count > 0);
        let whole = self.whole.get_or_insert_with(|| {
            for call in calls() {
                // SAFETY: the inputs are valid, as promised to `Group::start`.
                self.packed.extend(unsafe { std::slice::from_raw_parts(call.input, bytes(&call)) });
            }
            let (data, count) = (self.packed.as_mut_ptr(), calls().map(|call| call.count).sum());
            // SAFETY: `packed` holds that many elements, and is not touched until the call is done.
            unsafe { HostCall::new(&Call { input: data, output: data, count, ..self.calls[0].get() }) }
        });
        let progress = whole.advance(session)?;
        if progress == Progress::Done {
            calls().fold(0, |offset, call| {
                // SAFETY: the outputs are valid, as promised to `Group::start`.
                unsafe {
                    ptr::copy_nonoverlapping(self.packed[offset..].as_ptr(), call.output, bytes(&call))
                };
                offset + bytes(&call)
            });
        }
        Ok(progress)
    }
}
