//! What the faces for oneCCL and NCCL keep beside a communicator, whichever face made it.

use ccl::{DataType, Result};
use ccl_core::{error, sync::Mutex};
use std::{
    collections::BTreeMap,
    ffi::c_int,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

#[derive(Default)]
pub struct State {
    pub device: c_int,
    /// From `onecclCommInitAll`: one thread may drive all ranks, one after another.
    pub single_process: bool,
    pub operators: Mutex<BTreeMap<c_int, PreMulSum>>,
    pub registrations: Registrations,
}

#[derive(Clone, Copy)]
pub struct PreMulSum {
    pub dtype: DataType,
    pub factor: f64,
    /// The address of a factor in device memory, which is read when the queue comes to a call.
    pub factor_at: Option<usize>,
}

/// The address of each registered buffer, by its handle. Such a buffer is no faster than any other.
#[derive(Default)]
pub struct Registrations(Mutex<BTreeMap<usize, usize>>);

impl Registrations {
    /// Gives a handle that no other communicator has.
    pub fn add(&self, address: usize) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let handle = NEXT.fetch_add(1, Relaxed);
        self.0.lock().insert(handle, address);
        handle
    }

    pub fn address(&self, handle: usize) -> Result<usize> {
        self.0.lock().get(&handle).copied().ok_or_else(|| {
            error!(InvalidArgument, "handle {handle:#x} is not registered with this communicator")
        })
    }

    /// A null handle is allowed.
    pub fn remove(&self, handle: usize) -> Result<()> {
        if handle != 0 {
            self.address(handle)?;
            self.0.lock().remove(&handle);
        }
        Ok(())
    }
}
