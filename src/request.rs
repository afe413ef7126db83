//! A non-blocking call that owns its buffer.

use crate::raw::Call;
use crate::{Communicator, Result};
use ccl_core::{comm, error};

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
#[must_use = "errors, a bad argument too, come from the request"]
pub struct Request<B: Send + 'static> {
    running: Result<comm::Request>,
    buffer: Option<B>,
}

impl<B: Send + 'static> Request<B> {
    /// # Safety
    /// If `bound` is `Ok`, `buffer` keeps the call's memory valid wherever it is moved.
    pub(crate) unsafe fn start(comm: &Communicator, call: &Call, bound: Result<()>, buffer: B) -> Self {
        let bound = bound.map_err(|error| comm.refuse(call.collective, error));
        // SAFETY: the buffer is kept until the call has ended, even if this is dropped.
        Self { running: bound.and_then(|()| unsafe { comm.core().start(call) }), buffer: Some(buffer) }
    }

    /// Whether the call has ended, so that [`wait`](Self::wait) returns at once. It does not block.
    pub fn test(&self) -> Result<bool> {
        self.running.as_ref().map_err(Clone::clone)?.test().transpose().map(|ended| ended.is_some())
    }

    /// Waits for the call to end.
    pub fn wait(mut self) -> Result<B> {
        self.running.as_ref().map_err(Clone::clone)?.wait()?;
        self.buffer.take().ok_or_else(|| error!(InvalidUsage, "the request has been waited for"))
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        if let (Ok(running), Some(buffer)) = (&self.running, self.buffer.take()) {
            running.keep(Box::new(buffer));
        }
    }
}
