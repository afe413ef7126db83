//! Telling threads apart, and fencing all of them, at no cost to the thread that makes the calls.

use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};
use std::sync::LazyLock;

/// Differs between live threads, and is never 0. A thread-local variable would cost a call in a shared library.
#[inline(always)]
pub fn this_thread() -> usize {
    let control_block: usize;
    // SAFETY: each reads the address of the thread's control block, where the platform's ABI keeps it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) control_block, options(nostack, pure, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) control_block, options(nostack, pure, nomem));
    }
    control_block
}

pub fn can_fence_all() -> bool {
    static CAN: LazyLock<bool> =
        LazyLock::new(|| membarrier_query().contains_command(MembarrierCommand::PrivateExpedited));
    *CAN
}

/// Whether every thread of this process has just passed a full fence.
pub fn fence_all() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited)
        .and_then(|()| membarrier(MembarrierCommand::PrivateExpedited))
        .is_ok()
}
