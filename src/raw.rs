//! Calls on raw memory, with types known only at run time: for bindings to other languages.

use crate::{Communicator, Error, Result};
use ccl_core::{ErrorExt, comm, signature::Purpose};
use std::{mem::take, sync::Arc};

pub use ccl_core::{Call, Collective, comm::RequestFuture};
pub use ccl_gpu::{On, RawQueue};

impl Communicator {
    /// Runs `call` to its end. For a receive, gives the rank that sent.
    ///
    /// # Safety
    /// The call's buffers are valid for its counts, and nothing else writes them or reads the output meanwhile.
    #[inline(always)]
    pub unsafe fn run(&self, call: &Call) -> Result<Option<usize>> {
        // SAFETY: by the caller's promise.
        unsafe { self.core().run(call, Purpose::Plain) }
    }

    /// Starts `call`. A bad argument is refused here; other errors come from the request.
    ///
    /// # Safety
    /// As for [`run`](Self::run), until the request has ended or this communicator has been dropped.
    /// The arrays of counts are copied.
    pub unsafe fn start(&self, call: &Call) -> Result<Request> {
        // SAFETY: by the caller's promise.
        unsafe { self.core().start(call) }.map(Request)
    }

    /// Queues `call` on device memory: it starts after the queue's earlier work, and later work waits for it.
    /// A bad argument is refused here; other errors come from the request, which need not be waited for.
    ///
    /// # Safety
    /// The queue's handles are valid, and no other thread uses the queue meanwhile. The buffers stay valid
    /// until the queue has passed the call; a `cl_mem` is retained for that long.
    pub unsafe fn start_on(&self, call: &Call, on: &On) -> Result<Request> {
        // SAFETY: by the caller's promise.
        unsafe { self.devices.start(call, on) }.map(Request)
    }

    /// For a call that a binding refuses itself. It is counted all the same, so that this rank's next call does
    /// not pair with the others' last. Gives `error` with the collective's name in front.
    pub fn refuse(&self, collective: Collective, error: Error) -> Error {
        self.core().refuse(collective, error)
    }
}

/// A running call, which can also be awaited. Dropping it does not stop the call.
#[derive(Clone)]
pub struct Request(pub(crate) comm::Request);

impl Request {
    /// What [`wait`](Self::wait) would give, if the call has ended. It does not block.
    pub fn test(&self) -> Option<Result<Option<usize>>> {
        self.0.test()
    }

    /// Waits for the call to end. For a receive, gives the rank that sent.
    pub fn wait(&self) -> Result<Option<usize>> {
        self.0.wait()
    }
}

impl IntoFuture for Request {
    type Output = Result<Option<usize>>;
    type IntoFuture = RequestFuture;

    fn into_future(self) -> RequestFuture {
        self.0.into_future()
    }
}

/// Calls, on any communicators, that start together. See [`Communicator::group`].
///
/// A group starts whole or not at all. If it has failed or is dropped, each of its collectives counts as refused, so
/// that this rank's next call does not pair with one of the others' group.
#[derive(Default)]
pub struct Group {
    host: comm::Group,
    devices: ccl_gpu::Group,
    /// Every call so far, in order.
    entries: Vec<Entry>,
    failure: Option<Error>,
}

struct Entry {
    comm: Arc<comm::Comm>,
    collective: Collective,
    /// `None` if the call was refused.
    memory: Option<Memory>,
}

enum Memory {
    Host,
    Device,
}

impl Group {
    /// Checks `call` and keeps it. An error fails the group.
    pub fn add(&mut self, comm: &Communicator, call: &Call) -> Result<()> {
        let added = self.host.add(comm.core(), call);
        self.note(comm, call.collective, added.map(|()| Memory::Host))
    }

    /// Checks a call on device memory and keeps it. Such calls start after the group's others, and a queue's
    /// sends and receives run together, after its collectives.
    ///
    /// # Safety
    /// As for [`Communicator::start_on`], from here on.
    pub unsafe fn add_on(&mut self, comm: &Communicator, call: &Call, on: &On) -> Result<()> {
        // SAFETY: by the caller's promise.
        let added = unsafe { self.devices.add(&comm.devices, call, on) };
        self.note(comm, call.collective, added.map(|()| Memory::Device))
    }

    /// [`Communicator::refuse`], in the group's order. It fails the group.
    pub fn refuse(&mut self, comm: &Communicator, collective: Collective, error: Error) -> Error {
        let error = error.within(collective);
        let _ = self.note(comm, collective, Err(error.clone()));
        error
    }

    fn note(&mut self, comm: &Communicator, collective: Collective, added: Result<Memory>) -> Result<()> {
        let result = added.as_ref().map(drop).map_err(Clone::clone);
        self.entries.push(Entry { comm: comm.core().clone(), collective, memory: added.ok() });
        result.inspect_err(|error| self.fail(error.clone()))
    }

    /// Keeps all of the group's calls from starting.
    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// The first error that has failed the group, if one has.
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Gives what [`Communicator::start`] would for each call that was accepted, in order. If the group has
    /// failed, that is its error.
    ///
    /// # Safety
    /// As for [`Communicator::start`], for every call.
    pub unsafe fn start(mut self) -> Vec<Result<Request>> {
        if let Some(error) = &self.failure {
            let accepted = self.entries.iter().filter(|entry| entry.memory.is_some());
            return accepted.map(|_| Err(error.clone())).collect();
        }
        let entries = take(&mut self.entries);
        // SAFETY: by the caller's promise.
        let started = unsafe { [take(&mut self.host).start(), take(&mut self.devices).start()] };
        let mut started = started.map(Vec::into_iter);
        let next = |entry: Entry| started[entry.memory? as usize].next();
        entries.into_iter().filter_map(next).map(|started| started.map(Request)).collect()
    }

    /// [`start`](Self::start), and a wait for every call. Gives the first error.
    ///
    /// # Safety
    /// As for [`Communicator::run`], for every call.
    pub unsafe fn run(mut self) -> Result<()> {
        self.check()?;
        if self.entries.iter().all(|entry| matches!(entry.memory, Some(Memory::Host))) {
            self.entries.clear();
            // SAFETY: by the caller's promise.
            return unsafe { take(&mut self.host).run() };
        }
        // SAFETY: by the caller's promise.
        unsafe { self.start() }.into_iter().map(|request| request?.wait().map(drop)).fold(Ok(()), Result::and)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        for Entry { comm, collective, .. } in self.entries.drain(..) {
            comm.refuse(collective, ccl_core::error!(InvalidArgument, "its group did not start"));
        }
    }
}
