//! What an `ncclComm_t` stands for. It exists before its ranks have met, so that a start-up can be polled and aborted.

use crate::{
    dispatch::{COMMS, Comm, adopt, handle, pointer},
    handles::{Ref, Table},
};
use ccl::{Communicator, Result, internal, raw::On};
use ccl_core::{error, fork::PerProcess, sync::Mutex};
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::c_void,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

pub type ncclComm_t = *mut c_void;

/// How a start-up, split, shrink, grow or finalize has ended, once it has.
pub type Outcome = Arc<OnceLock<Result<()>>>;

static HANDLES: Table<Arc<NcclComm>> = Table::new("communicator", 0xCA);

/// The entries of [`COMMS`] that this face has made.
static LIVE: PerProcess<Mutex<BTreeSet<u64>>> = PerProcess::new();

/// A CUDA device, in the context that was current when a communicator was made.
#[derive(Clone)]
pub struct Gpu {
    pub ordinal: usize,
    pub device: Arc<dyn ccl_gpu::Device>,
}

impl Gpu {
    pub fn current() -> Result<Self> {
        ccl_gpu::current_cuda_device().map(|(ordinal, device)| Self { ordinal, device })
    }
}

pub struct NcclComm {
    pub gpu: Gpu,
    pub is_blocking: bool,
    /// Its entry in [`COMMS`], once the ranks have met.
    joined: OnceLock<u64>,
    /// Of the last task that was started on it.
    pub last_task: Mutex<Option<Outcome>>,
    /// Ends the waits of its tasks.
    pub is_aborted: AtomicBool,
    /// Its calls were stopped on purpose, so its failure is no news.
    pub is_revoked: AtomicBool,
    /// How often it has been shrunk to each set of ranks.
    pub shrinks: Mutex<BTreeMap<Vec<usize>, u64>>,
}

impl NcclComm {
    /// One whose ranks have yet to meet, and its handle.
    pub fn new(gpu: Gpu, is_blocking: bool) -> Result<(Arc<Self>, ncclComm_t)> {
        let comm = Arc::new(Self {
            gpu,
            is_blocking,
            joined: OnceLock::new(),
            last_task: Mutex::new(None),
            is_aborted: AtomicBool::new(false),
            is_revoked: AtomicBool::new(false),
            shrinks: Mutex::default(),
        });
        Ok((comm.clone(), pointer(HANDLES.insert(comm)?)))
    }

    #[inline]
    pub fn get(comm: ncclComm_t) -> Result<Ref<Arc<Self>>> {
        HANDLES.get(handle(comm))
    }

    /// Ends the handle.
    pub fn remove(comm: ncclComm_t) -> Result<Arc<Self>> {
        HANDLES.remove(handle(comm)).map(|comm| Arc::clone(&comm))
    }

    /// Collective: connects the ranks' devices. With that done here, no later call waits for a peer on the host.
    pub fn attach(&self, communicator: Communicator) -> Result<()> {
        let (engine, queue) = (internal::devices(&communicator), self.gpu.device.queue()?);
        engine.set_unattended();
        // SAFETY: the queue is ours.
        unsafe { engine.connect(&On::new(queue.raw())) }?;
        let (rank, size, ordinal) = (communicator.rank(), communicator.size(), self.gpu.ordinal);
        ccl_core::log!(
            Info,
            "rank {rank} of {size} is ready on CUDA device {ordinal}, {}",
            self.gpu.device.info().name
        );
        let entry = handle(adopt::<c_void>(communicator, Default::default())?);
        LIVE.get().lock().insert(entry);
        self.joined.get_or_init(|| entry);
        Ok(())
    }

    /// Gives the communicator up, and its device memory too unless that could wait for another's calls.
    pub fn detach(&self) {
        let Some((&entry, Ok(comm))) = self.joined.get().map(|entry| (entry, COMMS.remove(*entry))) else {
            return;
        };
        let engine = internal::devices(&comm.communicator);
        engine.release();
        engine.retire();
        drop(comm);
        let others = {
            let mut live = LIVE.get().lock();
            live.remove(&entry);
            live.clone()
        };
        let mut others = others.into_iter().flat_map(|entry| COMMS.get(entry));
        if others.all(|other| internal::devices(&other.communicator).is_idle()) {
            ccl_gpu::free_left_over();
        }
    }

    pub fn has_running_task(&self) -> bool {
        self.last_task.lock().as_ref().is_some_and(|outcome| outcome.get().is_none())
    }

    /// The communicator, whatever it is doing.
    #[inline]
    pub fn joined(&self) -> Result<Ref<Comm>> {
        if let Some(&entry) = self.joined.get() {
            return COMMS.get(entry);
        }
        let failure = self.last_task.lock().as_ref().and_then(|outcome| outcome.get()?.clone().err());
        Err(failure.unwrap_or_else(not_ready))
    }

    /// The communicator, if it can take a call.
    #[inline]
    pub fn ready(&self) -> Result<Ref<Comm>> {
        if self.has_running_task() {
            return Err(not_ready());
        }
        if self.is_revoked.load(SeqCst) {
            return Err(error!(InvalidUsage, "the communicator has been revoked, or shrunk after an error"));
        }
        self.joined()
    }
}

fn not_ready() -> ccl::Error {
    error!(
        InvalidUsage,
        "the communicator is not ready: end the group, and wait until ncclCommGetAsyncError gives ncclSuccess"
    )
}
