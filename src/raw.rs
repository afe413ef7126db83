//! Calls on raw memory, with types known only at run time: for bindings to other languages.

use crate::{Communicator, Error, Result};
use ccl_core::{comm, signature::Purpose};

pub use ccl_core::{Call, Collective};

#[doc(hidden)]
pub use ccl_core::comm::{Extent, extent, set_interrupt_check};

impl Communicator {
    /// Runs `call` to its end. For a receive, gives the rank that sent.
    ///
    /// # Safety
    /// The call's buffers are valid for its counts, and nothing else writes them or reads the output meanwhile.
    #[inline]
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

    /// For a call that a binding refuses itself. It is counted all the same, so that this rank's next call does
    /// not pair with the others' last. Gives `error` with the collective's name in front.
    pub fn refuse(&self, collective: Collective, error: Error) -> Error {
        self.core().refuse(collective, error)
    }
}

/// A running call. Dropping it does not stop the call.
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

/// Calls, on any communicators, that start together. See [`Communicator::group`].
#[derive(Default)]
pub struct Group(pub(crate) comm::Group);

impl Group {
    /// Checks `call` and keeps it.
    pub fn add(&mut self, comm: &Communicator, call: &Call) -> Result<()> {
        self.0.add(comm.core(), call)
    }

    /// [`Communicator::refuse`], in the group's order.
    pub fn refuse(&mut self, comm: &Communicator, collective: Collective, error: Error) -> Error {
        self.0.refuse(comm.core(), collective, error)
    }

    /// Gives what [`Communicator::start`] would for each call that was accepted, in order.
    ///
    /// # Safety
    /// As for [`Communicator::start`], for every call.
    pub unsafe fn start(self) -> Vec<Result<Request>> {
        // SAFETY: by the caller's promise.
        unsafe { self.0.start() }.into_iter().map(|started| started.map(Request)).collect()
    }
}
