//! Non-blocking calls on borrowed buffers.

use crate::raw::{self, Call};
use crate::{Communicator, Result};
use std::{cell::RefCell, marker::PhantomData};

/// Starts calls that have all ended when [`Communicator::scope`] or [`Communicator::group`] returns.
pub struct Scope<'comm, 'env> {
    pub(crate) comm: &'comm Communicator,
    /// Where calls are held back until the end.
    group: Option<RefCell<raw::Group>>,
    running: RefCell<Vec<raw::Request>>,
    /// Invariant, so that no buffer which ends sooner can be passed.
    env: PhantomData<&'env mut &'env ()>,
}

impl Communicator {
    /// Runs `body`, whose calls start at once and advance in the background, and then waits for them.
    ///
    /// ```
    /// ccl::local(2, |comm| {
    ///     let (mut early, mut late) = (vec![1; 100], vec![0; 100]);
    ///     comm.scope(|scope| {
    ///         scope.allreduce(&mut early, ccl::Op::Sum)?;
    ///         late.fill(2); // while `early` is summed
    ///         scope.allreduce(&mut late, ccl::Op::Sum)
    ///     })?;
    ///     assert_eq!((early[0], late[0]), (2, 4));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn scope<'env, R>(&self, body: impl FnOnce(&Scope<'_, 'env>) -> Result<R>) -> Result<R> {
        Scope { comm: self, group: None, running: RefCell::default(), env: PhantomData }.run(body)
    }

    /// Like [`scope`](Self::scope), but the calls start together when `body` returns, and small allreduces
    /// that follow each other travel as one. All ranks have to group their allreduces alike.
    ///
    /// ```
    /// ccl::local(3, |comm| {
    ///     let (mine, mut theirs) = ([comm.rank() as u8], [0u8]);
    ///     comm.group(|group| {
    ///         group.send(&mine, (comm.rank() + 1) % 3, 0)?;
    ///         group.recv(&mut theirs, (comm.rank() + 2) % 3, 0)
    ///     })
    /// })?;
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn group<'env, R>(&self, body: impl FnOnce(&Scope<'_, 'env>) -> Result<R>) -> Result<R> {
        Scope { comm: self, group: Some(RefCell::default()), running: RefCell::default(), env: PhantomData }
            .run(body)
    }
}

impl Scope<'_, '_> {
    fn run<R>(mut self, body: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        let value = body(&self);
        // SAFETY: promised to `add`, and every request is waited for here.
        let grouped =
            self.group.take().map(|group| unsafe { group.into_inner().start() }).unwrap_or_default();
        let requests = self.running.take().into_iter().map(Ok).chain(grouped);
        let results: Vec<_> = requests.map(|request| request?.wait()).collect();
        let value = value?;
        results.into_iter().try_for_each(|result| result.map(drop)).map(|()| value)
    }

    /// # Safety
    /// If `bound` is `Ok`, the call's buffers outlive the scope.
    pub(crate) unsafe fn add(&self, call: &Call, bound: Result<()>) -> Result<()> {
        match (&self.group, bound) {
            (Some(group), Ok(())) => group.borrow_mut().add(self.comm, call),
            (Some(group), Err(error)) => Err(group.borrow_mut().refuse(self.comm, call.collective, error)),
            (None, Ok(())) => {
                // SAFETY: by the caller's promise, and the request is waited for even if the body panics.
                unsafe { self.comm.start(call) }.map(|request| self.running.borrow_mut().push(request))
            }
            (None, Err(error)) => Err(self.comm.refuse(call.collective, error)),
        }
    }

    /// [`Communicator::barrier`], which has ended when the scope has.
    pub fn barrier(&self) -> Result<()> {
        // SAFETY: a barrier has no buffers.
        unsafe { self.add(&Call::barrier(), Ok(())) }
    }
}

impl Drop for Scope<'_, '_> {
    /// Calls are left only if the body panicked. Their buffers are about to go.
    fn drop(&mut self) {
        for request in self.running.take() {
            if request.test().is_none() {
                self.comm.core().abort("panicked while its calls were running");
            }
            let _ = request.wait();
        }
    }
}
