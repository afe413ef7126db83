//! A custom operator runs inside a call of its communicator, so a further call from it would wait for ever.

use super::Comm;
use crate::{CustomOp, Op, Result, error};
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

thread_local! {
    /// The addresses of the communicators whose operators this thread is inside.
    static ENTERED: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// Spares programs without a custom operator the thread-local variable.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

struct Entered;

impl Entered {
    fn new(comm: usize) -> Self {
        let _ = ENTERED.try_with(|entered| entered.borrow_mut().push(comm));
        Self
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        let _ = ENTERED.try_with(|entered| entered.borrow_mut().pop());
    }
}

impl Comm {
    /// `op`, such that [`check_reentry`](Self::check_reentry) fails on any thread that runs it.
    pub(super) fn guard_operator(&self, op: &Op) -> Op {
        let Op::Custom(CustomOp { dtype, function }) = op.clone() else { return op.clone() };
        IS_IN_USE.store(true, Relaxed);
        let comm = std::ptr::from_ref(self).addr();
        let guarded = move |total: &mut [u8], next: &[u8]| {
            let _entered = Entered::new(comm);
            function(total, next);
        };
        Op::Custom(CustomOp { dtype, function: Arc::new(guarded) })
    }

    /// Fails inside a custom operator of this communicator. It comes before any call or wait.
    #[inline]
    pub fn check_reentry(&self) -> Result<()> {
        let comm = std::ptr::from_ref(self).addr();
        let is_inside = || ENTERED.try_with(|entered| entered.borrow().contains(&comm)).unwrap_or(false);
        if IS_IN_USE.load(Relaxed) && is_inside() {
            return Err(error!(
                InvalidUsage,
                "a custom operator cannot call or wait on its own communicator"
            ));
        }
        Ok(())
    }
}
