//! What keeps PSM3 over TCP from ending the process when it sends to a peer that has died. That cannot be ruled out by
//! asking first, since the peer may die at any moment.

use std::{hint::black_box, ptr, sync::atomic::AtomicUsize};

/// Several times what the provider's two frames take.
const STACK_WORDS: usize = 256;

/// Stands in for a request of PSM3's. Nothing reads it.
static SINK: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

/// Called right before a send, by the function that makes it.
///
/// When the connection is broken, `psm3_ips_proto_mq_isend` returns its error without setting the request, and
/// `psm3_mq_isend2` then writes through that pointer, an uninitialised local of `psmx3_tagged_send_generic`. This fills
/// the stack where that local will lie with a pointer that is safe to write through, so the error reaches us.
#[inline(never)]
pub fn prepare_stack() {
    black_box(&[SINK.as_ptr(); STACK_WORDS]);
}

/// Runs `action` with `SIGPIPE` blocked, and drops one that it raises. PSM3 writes without `MSG_NOSIGNAL`.
pub fn without_sigpipe<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is an empty set, and the calls change only this thread's mask.
    let (pipe, before) = unsafe {
        let (mut pipe, mut before) = std::mem::zeroed();
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        (pipe, before)
    };
    let result = action();
    // SAFETY: the sets are valid, and the wait takes no time.
    unsafe {
        if libc::sigismember(&before, libc::SIGPIPE) == 0 {
            libc::sigtimedwait(&pipe, ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &pipe, ptr::null_mut());
        }
    }
    result
}
