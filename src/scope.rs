//! Non-blocking calls on borrowed buffers.

use crate::raw::{self, Call};
use crate::validation::Validation;
use crate::{Communicator, Result};
use std::{cell::Cell, cell::RefCell, marker::PhantomData};

/// Starts calls that have all ended when [`Communicator::scope`] or [`Communicator::group`] returns.
pub struct Scope<'comm, 'env> {
    pub(crate) comm: &'comm Communicator,
    /// Where calls are held back until the end.
    group: Option<RefCell<raw::Group>>,
    running: RefCell<Vec<Result<raw::Request>>>,
    /// Set while the library starts calls whose requests are not in `running` yet.
    is_starting: Cell<bool>,
    /// Dropped only once no call runs.
    validations: RefCell<Vec<Validation>>,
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
        Scope::new(self, None).run(body)
    }

    /// Like [`scope`](Self::scope), but the calls start together when `body` returns, and small allreduces
    /// that follow each other travel as one. All ranks have to group their allreduces alike.
    /// If a call is refused, or `body` fails or panics, none of them starts.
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
        Scope::new(self, Some(RefCell::default())).run(body)
    }
}

impl<'comm> Scope<'comm, '_> {
    fn new(comm: &'comm Communicator, group: Option<RefCell<raw::Group>>) -> Self {
        Self {
            comm,
            group,
            running: RefCell::default(),
            is_starting: Cell::new(false),
            validations: RefCell::default(),
            env: PhantomData,
        }
    }

    fn run<R>(mut self, body: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        let mut value = body(&self);
        if let Some(group) = self.group.take().map(RefCell::into_inner) {
            // SAFETY: promised to `add`, and the scope does not end before the calls have.
            value = value.and_then(|value| self.start(|_| unsafe { group.run() }).map(|()| value));
        }
        let wait = |request: &Result<raw::Request>| request.as_ref().map_err(Clone::clone)?.wait().map(drop);
        let ended = self.running.get_mut().iter().map(wait).fold(Ok(()), Result::and);
        self.running.get_mut().clear();
        let value = value?;
        ended?;
        self.validations.take().into_iter().try_for_each(Validation::check).map(|()| value)
    }

    /// Checks a buffer when all calls have ended.
    #[inline]
    pub(crate) fn validate(&self, validation: Option<Validation>) {
        self.validations.borrow_mut().extend(validation);
    }

    fn start<T>(&self, start: impl FnOnce(&mut Vec<Result<raw::Request>>) -> T) -> T {
        let was_interrupted = self.is_starting.replace(true);
        let value = start(&mut self.running.borrow_mut());
        self.is_starting.set(was_interrupted);
        value
    }

    /// # Safety
    /// If `bound` is `Ok`, the call's buffers outlive the scope.
    pub(crate) unsafe fn add(&self, call: &Call, bound: Result<()>) -> Result<()> {
        match (&self.group, bound) {
            (Some(group), Ok(())) => group.borrow_mut().add(self.comm, call),
            (Some(group), Err(error)) => Err(group.borrow_mut().refuse(self.comm, call.collective, error)),
            (None, Ok(())) => self.start(|running| {
                // SAFETY: by the caller's promise, and the scope does not end before the call has.
                unsafe { self.comm.start(call) }.map(|request| running.push(Ok(request)))
            }),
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
    /// Calls are left only after a panic, in the body or in the library. Their buffers are about to go.
    fn drop(&mut self) {
        let is_running = |request: &raw::Request| request.test().is_none();
        if self.is_starting.get() || self.running.get_mut().iter().flatten().any(is_running) {
            self.comm.core().abort("panicked while its calls were running");
            self.comm.core().drain();
        }
    }
}
