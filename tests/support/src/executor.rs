//! The smallest executor, which polls only when it is woken.

use crate::DEADLINE;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Runs a future on this thread. Gives its output, and how often it was polled.
pub fn block_on<F: IntoFuture>(future: F) -> (F::Output, usize) {
    let mut future = std::pin::pin!(future.into_future());
    let (sender, woken) = mpsc::channel();
    let waker = Arc::new(Signal(sender)).into();
    let mut polls = 0;
    loop {
        polls += 1;
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return (output, polls),
            Poll::Pending => woken.recv_timeout(DEADLINE).expect("the future was never woken"),
        }
    }
}
