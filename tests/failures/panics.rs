//! Panics while a scope's calls are running.

use crate::{failed, outcomes};
use ccl::ErrorKind::{Aborted, Timeout};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[test]
fn a_panic_in_a_scope_ends_its_calls_before_their_buffers_go() {
    let unwound = Barrier::new(2);
    let results = outcomes(2, |comm| {
        if comm.rank() == 0 {
            let mut buffer = [0u8];
            let scope =
                || comm.scope(|scope| scope.recv(&mut buffer, 1, 0).map(|()| resume_unwind(Box::new(()))));
            assert!(catch_unwind::<_, ccl::Result<()>>(AssertUnwindSafe(scope)).is_err());
        }
        unwound.wait();
        comm.send(&[7u8], 0, 0)
    });
    results.iter().for_each(|result| _ = failed(result, Aborted, "panicked while its calls were running"));
}

#[test]
fn a_panic_in_the_hosts_logger_does_not_end_a_scope() {
    static LINES: AtomicUsize = AtomicUsize::new(0);
    test_support::in_ranks(1, &[("CCL_WARN_AFTER", "0.05"), ("CCL_TIMEOUT", "0.5")], |_| {
        let comm = ccl::init().unwrap();
        ccl_core::log::set_sink(Some(Box::new(|_, _| panic!("line {}", LINES.fetch_add(1, Relaxed)))));
        let mut buffer = [0u8];
        failed(&comm.scope(|scope| scope.recv(&mut buffer, 0, 0)), Timeout, "gave up");
        assert!(LINES.load(Relaxed) > 0);
    });
}
