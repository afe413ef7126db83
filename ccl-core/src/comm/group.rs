//! Calls that start together. Small allreduces that follow each other travel as one.

use super::batch::{Batch, is_fusable};
use super::{Comm, Request, task::OwnedCall};
use crate::signature::Purpose;
use crate::{Call, Collective, ErrorExt, Result};
use std::sync::Arc;

enum Work {
    Call(OwnedCall),
    Batch(Batch),
}

/// What starts as one call.
struct Entry {
    comm: Arc<Comm>,
    work: Work,
}

#[derive(Default)]
pub struct Group {
    entries: Vec<Entry>,
    /// For each call, its place in `entries`.
    entry_of: Vec<usize>,
    /// The places of the batches that are their communicators' last collectives, and so may still grow.
    open_batches: Vec<usize>,
}

impl Group {
    /// Checks a call, and keeps it for [`start`](Self::start).
    #[inline]
    pub fn add(&mut self, comm: &Arc<Comm>, call: &Call) -> Result<()> {
        comm.check()?;
        let open = self.open_batches.iter().position(|&at| Arc::ptr_eq(&self.entries[at].comm, comm));
        if let Some(at) = open.map(|open| self.open_batches[open])
            && let Work::Batch(batch) = &mut self.entries[at].work
            && batch.try_add(call)
        {
            self.entry_of.push(at);
            return Ok(());
        }
        self.add_entry(comm, call, open)
    }

    fn add_entry(&mut self, comm: &Arc<Comm>, call: &Call, open_batch: Option<usize>) -> Result<()> {
        comm.check_reentry()?;
        comm.validate(call).map_err(|error| error.within(call.collective))?;
        if let Some(open) = open_batch.filter(|_| !call.collective.is_point_to_point()) {
            self.open_batches.swap_remove(open);
        }
        let work = if is_fusable(call) {
            self.open_batches.push(self.entries.len());
            Work::Batch(Batch::new(call))
        } else {
            Work::Call(OwnedCall::new(call))
        };
        self.entry_of.push(self.entries.len());
        self.entries.push(Entry { comm: comm.clone(), work });
        Ok(())
    }

    /// Runs all calls to their end, and gives the first error.
    ///
    /// # Safety
    /// As for [`Comm::run`], for every call.
    pub unsafe fn run(self) -> Result<()> {
        let is_collective =
            |work: &Work| !matches!(work, Work::Call(call) if call.get().collective.is_point_to_point());
        let is_in_line =
            |entry: &Entry| is_collective(&entry.work) && Arc::ptr_eq(&entry.comm, &self.entries[0].comm);
        if !self.entries.iter().all(is_in_line) {
            // SAFETY: by the caller's promise, and every call is waited for.
            return unsafe { self.start() }
                .into_iter()
                .map(|request| request?.wait().map(drop))
                .fold(Ok(()), Result::and);
        }
        // One communicator's collectives run one after the other anyway, and need no queue for that.
        self.entries.into_iter().try_for_each(|Entry { comm, work }| match work {
            // SAFETY: by the caller's promise.
            Work::Call(call) => unsafe { comm.run(&call.get(), Purpose::Plain) }.map(drop),
            // SAFETY: as above.
            Work::Batch(batch) => unsafe { batch.run(&comm) },
        })
    }

    /// Gives what [`Comm::start`] would for each call that `add` accepted, in order. Fused calls share a request.
    ///
    /// # Safety
    /// As for [`Comm::start`], for every call.
    pub unsafe fn start(self) -> Vec<Result<Request>> {
        let mut entries: Vec<_> = self.entries.into_iter().enumerate().collect();
        // Receives go first, so that a send to this very rank is copied once.
        let is_receive =
            |work: &Work| matches!(work, Work::Call(call) if call.get().collective == Collective::Recv);
        entries.sort_by_key(|(_, entry)| !is_receive(&entry.work));
        let start = |(at, Entry { comm, work })| match work {
            // SAFETY: by the caller's promise.
            Work::Call(call) => (at, unsafe { comm.start(&call.get()) }),
            // SAFETY: as above.
            Work::Batch(batch) => (at, unsafe { batch.start(&comm) }),
        };
        let mut started: Vec<(usize, _)> = entries.into_iter().map(start).collect();
        started.sort_by_key(|&(at, _)| at);
        self.entry_of.into_iter().map(|at| started[at].1.clone()).collect()
    }
}
