//! Locks that do not poison: a library must not panic in its host because some other thread did.
//!
//! Each is one futex word. `parking_lot` has the same interface, but queues its waiters in a table of the whole
//! process, which a forked child inherits with locks held and with entries of threads that it does not have.

pub use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
