//! Lets a task be written as an `async` block. No runtime is involved: advancing the task polls the block once.

use bytemuck::Pod;
use ccl_core::comm::{Session, Task};
use ccl_core::executor::Progress;
use ccl_core::{Call, Collective, DataType, Result};
use std::ops::ControlFlow::{self, Break, Continue};
use std::task::{Context, Poll, Waker};
use std::{cell::Cell, future::poll_fn, pin::Pin, ptr, rc::Rc};

/// Sets the messages by which ranks describe their devices apart from the same call's data.
const GATHER_SALT: u64 = 0x6761_7468_6572;

/// A task's turn in the communicator's order.
pub struct Turn {
    /// Set while the block is polled.
    session: Cell<*mut ()>,
    stopped_at: Cell<Progress>,
}

impl Turn {
    /// Repeats `attempt` until it breaks with a value. Until then it says what it waits for.
    pub async fn until<T>(
        &self,
        mut attempt: impl FnMut(&mut Session) -> Result<ControlFlow<T, Progress>>,
    ) -> Result<T> {
        poll_fn(|_| {
            // SAFETY: only `Driven::advance` polls, and it lends its session for that long.
            let session = unsafe { &mut *self.session.get().cast::<Session>() };
            match attempt(session) {
                Ok(Continue(progress)) => {
                    self.stopped_at.set(progress);
                    Poll::Pending
                }
                Ok(Break(value)) => {
                    session.executor.steps_done += 1;
                    Poll::Ready(Ok(value))
                }
                Err(error) => Poll::Ready(Err(error)),
            }
        })
        .await
    }

    /// Waits for something that wakes nobody.
    pub async fn poll(&self, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
        self.until(|_| Ok(if holds()? { Break(()) } else { Continue(Progress::Polling) })).await
    }

    /// The same, for a value.
    pub async fn poll_for<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Result<T> {
        self.until(|_| Ok(attempt().map_or(Continue(Progress::Polling), Break))).await
    }

    /// Every rank's `value`, once all have come this far in the same call.
    pub async fn gather<T: Pod>(&self, value: T) -> Result<Vec<T>> {
        let (mut all, mut run) = (Vec::new(), None);
        self.until(|session| {
            let run = match &mut run {
                Some(run) => run,
                none => {
                    all.resize(session.comm.size(), T::zeroed());
                    let (input, output) = ((&raw const value).cast(), all.as_mut_ptr().cast());
                    session.stamp ^= GATHER_SALT;
                    let call = Call::new(Collective::Allgather, input, output, size_of::<T>(), DataType::U8);
                    let run = session.prepare(&call, ccl_core::signature::Purpose::Plain);
                    session.stamp ^= GATHER_SALT;
                    none.insert(run?)
                }
            };
            // SAFETY: both buffers live in this block, which is pinned and outlives the task's last advance.
            let progress = unsafe { session.advance(run) }?;
            Ok(if progress == Progress::Done { Break(()) } else { Continue(progress) })
        })
        .await?;
        Ok(all)
    }
}

struct Driven {
    turn: Rc<Turn>,
    block: Pin<Box<dyn Future<Output = Result<()>>>>,
    match_id: String,
}

// SAFETY: the block captures only what is `Send`, and both ends of the `Rc` move together. It holds nothing
// that is tied to a thread across an `await`.
unsafe impl Send for Driven {}

impl Task for Driven {
    fn advance(&mut self, session: &mut Session) -> Result<Progress> {
        self.turn.session.set(ptr::from_mut(session).cast());
        match self.block.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => result.map(|()| Progress::Done),
            Poll::Pending => Ok(self.turn.stopped_at.get()),
        }
    }

    fn match_id(&self) -> &str {
        &self.match_id
    }
}

/// If the communicator fails, the block is dropped where it stands.
pub fn task(match_id: &str, block: impl AsyncFnOnce(&Turn) -> Result<()> + Send + 'static) -> Box<dyn Task> {
    let turn =
        Rc::new(Turn { session: Cell::new(ptr::null_mut()), stopped_at: Cell::new(Progress::Polling) });
    Box::new(Driven {
        turn: turn.clone(),
        block: Box::pin(async move { block(&turn).await }),
        match_id: match_id.to_owned(),
    })
}
