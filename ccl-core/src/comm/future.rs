//! Awaiting a request, on any executor.
//!
//! Wakers are the program's code: one may poll its task on the spot, or drop the task and a communicator with it.
//! Calls end under their communicator's locks, so wakers run on a thread of their own, which holds none.

use super::{PollStatus, Request, sleep::sleep_limit};
use crate::sync::Mutex;
use crate::{Result, fork::PerProcess, thread};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// The waker of a future's last poll.
type WakerSlot = Arc<Mutex<Option<Waker>>>;

/// The end of a call. Dropping it does not stop the call.
#[must_use = "errors come from the future"]
pub struct RequestFuture {
    request: Request,
    /// Set by the first poll that finds the call running.
    waiting: Option<Waiting>,
}

struct Waiting {
    waker: WakerSlot,
    waker_thread: mpsc::Sender<Wake>,
    moved_at: Instant,
}

struct Wake {
    waker: WakerSlot,
    due: Instant,
}

/// Kept by a call until it ends.
struct WakeOnDrop {
    waker: WakerSlot,
    waker_thread: mpsc::Sender<Wake>,
}

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        let _ = self.waker_thread.send(Wake { waker: self.waker.clone(), due: Instant::now() });
    }
}

impl IntoFuture for Request {
    type Output = Result<Option<usize>>;
    type IntoFuture = RequestFuture;

    fn into_future(self) -> RequestFuture {
        RequestFuture { request: self, waiting: None }
    }
}

impl Future for RequestFuture {
    type Output = Result<Option<usize>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let Self { request, waiting } = self.get_mut();
        let status = request.advance_for_future()?;
        if let Some(result) = request.result() {
            return Poll::Ready(result);
        }
        let waiting = match waiting {
            Some(waiting) => waiting,
            none => none.insert(Waiting::new(request)?),
        };
        let former = waiting.waker.lock().replace(context.waker().clone());
        drop(former);
        // The call may have ended before the waker was in place.
        if let Some(result) = request.result() {
            return Poll::Ready(result);
        }
        match status {
            PollStatus::Stuck => {}
            PollStatus::Polling => waiting.wake_after(sleep_limit(status, waiting.moved_at.elapsed())),
            PollStatus::Moved => {
                waiting.moved_at = Instant::now();
                context.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }
}

impl Waiting {
    fn new(request: &Request) -> Result<Self> {
        let (waker, waker_thread) = (WakerSlot::default(), waker_thread()?);
        request.keep(Box::new(WakeOnDrop { waker: waker.clone(), waker_thread: waker_thread.clone() }));
        Ok(Self { waker, waker_thread, moved_at: Instant::now() })
    }

    fn wake_after(&self, delay: Duration) {
        let _ = self.waker_thread.send(Wake { waker: self.waker.clone(), due: Instant::now() + delay });
    }
}

impl Drop for Waiting {
    /// The call may run for long, and must not keep the task alive meanwhile.
    fn drop(&mut self) {
        let waker = self.waker.lock().take();
        drop(waker);
    }
}

/// Starts the thread at the first use.
fn waker_thread() -> Result<mpsc::Sender<Wake>> {
    static SENDER: PerProcess<Mutex<Option<mpsc::Sender<Wake>>>> = PerProcess::new();
    let mut sender = SENDER.get().lock();
    if let Some(sender) = &*sender {
        return Ok(sender.clone());
    }
    let (new, wakes) = mpsc::channel();
    thread::spawn("ccl-waker", move || serve(&wakes))?;
    Ok(sender.insert(new).clone())
}

fn serve(wakes: &mpsc::Receiver<Wake>) {
    let mut pending = Vec::<Wake>::new();
    loop {
        let received = match pending.iter().map(|wake| wake.due).min() {
            Some(due) => wakes.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
            None => wakes.recv().ok(),
        };
        if let Some(new) = received {
            match pending.iter_mut().find(|wake| Arc::ptr_eq(&wake.waker, &new.waker)) {
                Some(wake) => wake.due = wake.due.min(new.due),
                None => pending.push(new),
            }
        }
        let now = Instant::now();
        for wake in pending.extract_if(.., |wake| wake.due <= now) {
            let Some(waker) = wake.waker.lock().take() else { continue };
            // One waker's panic must not leave all other futures asleep. Its payload could panic again.
            std::mem::forget(catch_unwind(AssertUnwindSafe(|| waker.wake())));
        }
    }
}
