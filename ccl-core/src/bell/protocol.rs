//! The sleep and wake protocol. A sleeper signs up, looks once more, then sleeps; a waker publishes, then
//! looks for sleepers. With a fence on each side, at least one sees the other.

use super::platform::{AtomicU32, fence, futex_wait, futex_wake};
use std::{num::NonZeroU32, sync::atomic::Ordering::*, time::Duration};

/// One for each process, so that a thread can sleep on several communicators at once.
#[derive(Default)]
#[repr(transparent)]
pub struct Bell(AtomicU32);

/// Which of a process's threads sleep on one communicator, as futex bits. Threads may share a bit.
#[derive(Default)]
#[repr(transparent)]
pub struct Sleepers(AtomicU32);

/// Lets a thread sleep, unless the bell has rung since it was drawn.
#[derive(Clone, Copy)]
pub struct Ticket {
    rings: u32,
    bit: NonZeroU32,
}

impl Bell {
    pub fn ticket(&self, thread: u32) -> Ticket {
        Ticket {
            rings: self.0.load(Acquire),
            bit: NonZeroU32::new(1 << (thread % 32)).unwrap_or(NonZeroU32::MIN),
        }
    }

    /// For a thread that signed up with this ticket and then found nothing to do.
    pub fn sleep(&self, ticket: Ticket, limit: Duration) {
        futex_wait(&self.0, ticket.rings, ticket.bit, limit);
    }
}

/// Goes between publishing something and [`Sleepers::wake`]. One serves any number of them.
#[inline]
pub fn before_waking() {
    fence(SeqCst);
}

impl Sleepers {
    pub fn sign_up(&self, ticket: Ticket) {
        self.0.fetch_or(ticket.bit.get(), Release);
        fence(SeqCst);
    }

    #[inline]
    pub fn wake(&self, bell: &Bell) {
        if self.0.load(Relaxed) != 0
            && let Some(bits) = NonZeroU32::new(self.0.swap(0, Acquire))
        {
            bell.0.fetch_add(1, Release);
            futex_wake(&bell.0, bits);
        }
    }
}
