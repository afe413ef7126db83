//! A non-blocking call that owns its buffer.

use crate::raw::{Call, RequestFuture};
use crate::validation::Validation;
use crate::{Communicator, Result};
use ccl_core::{comm, error};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// A running call. It advances in the background, and holds its buffer `B` until it has ended.
///
/// Dropping it lets the call run on, and loses its result. It owns the buffer because a borrow could be
/// cut short by `mem::forget`; to borrow, use [`Communicator::scope`].
///
/// ```
/// ccl::local(2, |comm| {
///     let request = comm.start_allreduce(vec![1.0f32; 1000], ccl::Op::Sum);
///     // ... compute ...
///     assert_eq!(request.wait()?[0], 2.0);
///     Ok(())
/// })?;
/// # Ok::<(), ccl::Error>(())
/// ```
///
/// It is also a future, for any executor. The task sleeps until the call has ended, and a thread of the library
/// then wakes it. The call starts when the request is made, not when it is first polled.
///
/// ```
/// async fn average(comm: &ccl::Communicator, gradients: Vec<f32>) -> ccl::Result<Vec<f32>> {
///     comm.start_allreduce(gradients, ccl::Op::Avg).await
/// }
/// ```
#[must_use = "errors, a bad argument too, come from the request"]
pub struct Request<B: Send + 'static> {
    running: Result<comm::Request>,
    /// Set by the first poll.
    future: Option<RequestFuture>,
    held: Option<Held<B>>,
}

/// The validation comes first, so that it is dropped while the buffer is there.
struct Held<B> {
    validation: Option<Validation>,
    buffer: B,
}

impl<B: Send + 'static> Request<B> {
    /// # Safety
    /// If `bound` is `Ok`, `buffer` keeps the call's memory valid wherever it is moved.
    pub(crate) unsafe fn start(
        comm: &Communicator,
        call: &Call,
        bound: Result<()>,
        validation: Option<Validation>,
        buffer: B,
    ) -> Self {
        let held = Some(Held { validation, buffer });
        let bound = bound.map_err(|error| comm.refuse(call.collective, error));
        // SAFETY: the buffer is kept until the call has ended, even if this is dropped.
        Self { running: bound.and_then(|()| unsafe { comm.core().start(call) }), future: None, held }
    }

    /// Whether the call has ended, so that [`wait`](Self::wait) returns at once. It does not block.
    pub fn test(&self) -> Result<bool> {
        self.running.as_ref().map_err(Clone::clone)?.test().transpose().map(|ended| ended.is_some())
    }

    /// Waits for the call to end.
    pub fn wait(mut self) -> Result<B> {
        self.running.as_ref().map_err(Clone::clone)?.wait()?;
        self.take_buffer()
    }

    /// Only once the call has succeeded.
    fn take_buffer(&mut self) -> Result<B> {
        let held = self.held.take().ok_or_else(|| error!(InvalidUsage, "the request has been waited for"))?;
        held.validation.map_or(Ok(()), Validation::check).map(|()| held.buffer)
    }
}

// The call uses the buffer's elements, which stay where they are, and never the request itself.
impl<B: Send + 'static> Unpin for Request<B> {}

impl<B: Send + 'static> Future for Request<B> {
    type Output = Result<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<B>> {
        let this = self.get_mut();
        let running = this.running.as_ref().map_err(Clone::clone)?;
        let future = this.future.get_or_insert_with(|| running.clone().into_future());
        ready!(Pin::new(future).poll(context))?;
        Poll::Ready(this.take_buffer())
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        if let (Ok(running), Some(held)) = (&self.running, self.held.take()) {
            running.keep(Box::new(held));
        }
    }
}
