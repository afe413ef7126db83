//! What follows a failed call in a program that may never ask for the error, as on PyTorch's backend or a SYCL queue.
//! Its queue stays held until the program has been given the error. If nobody takes it, the process ends.

use ccl_core::comm::Comm;
use ccl_core::settings::OnDeviceError;
use ccl_core::sync::Mutex;
use ccl_core::{Error, error, log, thread};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

/// How long an error waits to be taken.
pub const ERROR_TIMEOUT: Duration = Duration::from_secs(10);

/// How long the driver may take to fill a failed call's output.
pub const FILL_TIMEOUT: Duration = Duration::from_secs(30);

const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Something that can keep a queue from going on past a failed call.
pub trait Holder: Send + Sync {
    fn is_holding(&self) -> bool;

    /// For good.
    fn release(&self);
}

/// Nothing is run at exit, since handlers that wait for the device would wait for the held queue.
pub fn end_process(why: &str, error: &Error) -> ! {
    log!(Error, "{why}, so the process ends; CCL_ON_DEVICE_ERROR=release would let it go on: {error}");
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(1) }
}

/// For a queue that can neither go on nor stay held, whatever `CCL_ON_DEVICE_ERROR` says.
pub fn end_process_unfilled(error: &Error) -> ! {
    log!(
        Error,
        "the driver has not filled the output of a failed call within 30 s, so the process ends: {error}"
    );
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(1) }
}

/// Runs driver calls that a held queue waits for. If they should ever wait for that queue in turn, the process ends.
pub fn end_process_if_stuck<T>(comm: &Comm, work: impl FnOnce() -> T) -> T {
    let (_is_working, ended) = mpsc::channel::<()>();
    let error = comm.check().err().unwrap_or_else(|| error!(Aborted, "the communicator was dropped"));
    // Counting naps leaves out the time for which the process was stopped.
    let naps = FILL_TIMEOUT.as_millis() / LOOK_EVERY.as_millis();
    let _ = thread::spawn("ccl-watchdog", move || {
        if (0..naps).all(|_| ended.recv_timeout(LOOK_EVERY) == Err(mpsc::RecvTimeoutError::Timeout)) {
            end_process_unfilled(&error);
        }
    });
    work()
}

pub struct Policy {
    may_hold: bool,
    /// Whether the communicator's callers may never ask.
    is_unattended: AtomicBool,
    has_holding_calls: AtomicBool,
    has_watchdog: AtomicBool,
    is_released: AtomicBool,
    /// Whether the program has the error, and keeps the queues held on purpose.
    is_taken: AtomicBool,
    holders: Mutex<Vec<Weak<dyn Holder>>>,
}

impl Policy {
    pub fn new(comm: &Comm) -> Arc<Self> {
        Arc::new(Self {
            may_hold: comm.settings.on_device_error == OnDeviceError::Hold,
            is_unattended: AtomicBool::new(false),
            has_holding_calls: AtomicBool::new(false),
            has_watchdog: AtomicBool::new(false),
            is_released: AtomicBool::new(false),
            is_taken: AtomicBool::new(false),
            holders: Mutex::default(),
        })
    }

    pub fn set_unattended(&self) {
        self.is_unattended.store(true, Relaxed);
    }

    /// Whether a call that is being started is to hold its queue if it fails.
    pub fn holds(&self, is_foreign: bool) -> bool {
        let holds = self.may_hold && (is_foreign || self.is_unattended.load(Relaxed)) && !self.is_released();
        if holds {
            self.has_holding_calls.store(true, Relaxed);
        }
        holds
    }

    pub fn add(&self, holder: Weak<dyn Holder>) {
        let mut holders = self.holders.lock();
        holders.retain(|holder| holder.strong_count() > 0);
        holders.push(holder);
    }

    pub fn is_released(&self) -> bool {
        self.is_released.load(SeqCst)
    }

    pub fn set_taken(&self) {
        self.is_taken.store(true, SeqCst);
    }

    pub fn is_taken(&self) -> bool {
        self.is_taken.load(SeqCst)
    }

    /// The program has been given the communicator's error.
    pub fn release(&self) {
        self.is_released.store(true, SeqCst);
        self.holders.lock().iter().filter_map(Weak::upgrade).for_each(|holder| holder.release());
    }

    /// The communicator has failed. Whether a queue is held shows only once its call has failed on the device.
    pub fn start_watchdog(self: &Arc<Self>, error: &Error) {
        if !self.has_holding_calls.load(Relaxed) || self.is_released() || self.has_watchdog.swap(true, SeqCst)
        {
            return;
        }
        let (policy, cause) = (self.clone(), error.clone());
        if thread::spawn("ccl-watchdog", move || policy.end_process_if_held(&cause)).is_err() {
            end_process("a device call has failed, and no thread can wait for the program to notice", error);
        }
    }

    fn end_process_if_held(&self, error: &Error) {
        let mut held_for = Duration::ZERO;
        while !self.is_released() && !self.is_taken() {
            let holders: Vec<_> = self.holders.lock().iter().filter_map(Weak::upgrade).collect();
            if holders.is_empty() {
                return;
            }
            if holders.into_iter().any(|holder| holder.is_holding()) {
                held_for += LOOK_EVERY;
            }
            if held_for > ERROR_TIMEOUT {
                end_process(
                    "a device call has failed, and the program has not taken the error within 10 s",
                    error,
                );
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }
}
