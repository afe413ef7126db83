//! A Level Zero driver for tests. Intel's loader takes it only when `ZE_ENABLE_ALT_DRIVERS` names it.
//!
//! It is as unhelpful as the specification allows: commands run later, on another thread and out of order,
//! device memory faults when the host touches it, and a misuse aborts the process with its cause. It is also as
//! harsh as Intel's: see docs/contributing/gpus.md.
//!
//! A handle is a `Box` given away, so entry points take references and those that destroy take the `Box`.

/// Ends the process, because the program broke a rule of the specification.
macro_rules! misuse {
    ($($cause:tt)+) => {{
        eprintln!("Level Zero test driver: {}", format_args!($($cause)+));
        std::process::abort()
    }};
}

#[macro_use]
#[allow(dead_code)]
#[path = "../../src/level_zero/abi.rs"]
mod abi;
mod engine;
mod event;
mod ipc;
mod kernel;
mod list;
mod memory;
mod properties;
mod residency;
mod tables;
mod topology;
mod virtual_memory;

use abi::{Header, SUCCESS, Status};
use std::{mem::MaybeUninit, slice, sync::Mutex, sync::MutexGuard};

const NOT_READY: Status = 1;

/// Where an entry point puts a result.
type Out<'a, T> = &'a mut MaybeUninit<T>;

fn give<T>(out: Out<T>, value: T) -> Status {
    out.write(value);
    SUCCESS
}

extern "C" fn destroy<T>(_: Box<T>) -> Status {
    SUCCESS
}

/// For hints, which change nothing here.
extern "C" fn accept() -> Status {
    SUCCESS
}

/// A panic aborts at the entry point, so no lock is ever poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

/// A pointer to an array whose length is another argument.
#[repr(transparent)]
struct Array<T>(*mut T);

impl<T> Array<T> {
    fn items<'a>(self, count: usize) -> &'a mut [T] {
        if count == 0 || self.0.is_null() {
            return &mut [];
        }
        // SAFETY: only callers of the API make an `Array`, and they pass its length beside it.
        unsafe { slice::from_raw_parts_mut(self.0, count) }
    }

    /// Answers a query that gives a count when asked for none, and otherwise fills that many.
    fn answer<S>(self, count: &mut u32, all: &[S], fill: impl Fn(&mut T, &S)) -> Status {
        let asked = *count as usize;
        self.items(asked).iter_mut().zip(all).for_each(|(slot, item)| fill(slot, item));
        if asked == 0 || asked > all.len() {
            *count = all.len() as u32;
        }
        SUCCESS
    }
}

impl Header {
    /// Whether a structure of this type is chained behind this one.
    fn has_extension(&self, stype: u32) -> bool {
        // SAFETY: `next` is null or points to a structure that begins with a header.
        unsafe { self.next.as_ref() }.is_some_and(|next| next.stype == stype || next.has_extension(stype))
    }
}

/// Whether the variable has this value.
fn setting_is(name: &str, value: &str) -> bool {
    std::env::var(name).is_ok_and(|text| text.eq_ignore_ascii_case(value))
}
