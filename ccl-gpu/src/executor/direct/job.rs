//! A call that is on a queue or in a graph, and the memory that is kept for it meanwhile.

use super::connection::Connection;
use super::control::Status;
use super::pool::Block;
use super::proxy::Proxy;
use super::runtime::Loaded;
use super::shared_gpu::SharedGpu;
use crate::Memory;
use crate::executor::failure::Policy;
use ccl_core::comm::{Comm, OwnedCall};
use ccl_core::{Error, Result};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, RwLock, Weak};

/// All that one kind of call needs each time that it runs.
#[derive(Default)]
pub struct Prepared {
    pub programs: Vec<Arc<Loaded>>,
    pub proxy: Option<Proxy>,
    /// The bytes that the device writes to each peer itself, and those that it leaves to the proxy.
    pub traffic: Vec<(usize, usize)>,
    pub proxied_bytes: usize,
    pub algorithm: &'static str,
    pub blocks: Vec<Block>,
    pub memory: Option<Arc<dyn Memory>>,
    pub connections: Vec<Arc<Connection>>,
    pub _window: Option<Arc<super::Window>>,
}

impl Prepared {
    /// The proxy wakes a suspended call for every message that it has moved, so a long call leaves that much more often.
    pub fn suspensions_for_proxy(&self) -> usize {
        self.proxy.as_ref().map_or(0, |_| 4 * self.programs[0].rounds.saturating_sub(2))
    }
}

/// A send or receive of a group. Its FIFO's name is its place there.
pub struct Member {
    pub comm: Arc<Comm>,
    pub call: OwnedCall,
    pub is_proxied: bool,
}

pub struct Job {
    pub comm: Arc<Comm>,
    pub policy: Arc<Policy>,
    pub status: Arc<Status>,
    pub number: u64,
    pub digest: u64,
    pub prepared: Arc<Prepared>,
    /// Empty for a collective, whose FIFOs are named by their peers.
    pub members: Vec<Member>,
    pub shared_gpu: Option<Arc<SharedGpu>>,
}

impl Job {
    pub fn comms(&self) -> impl Iterator<Item = &Arc<Comm>> {
        self.members.iter().map(|member| &member.comm).chain([&self.comm])
    }

    /// Ends the call on the device. One kernel runs a whole group, so all of the group's communicators fail with it.
    pub fn fail(&self, error: Error) -> Error {
        let error = self.comm.fail(error);
        self.comms().for_each(|comm| drop(comm.fail(error.clone())));
        self.status.control.cancel();
        self.shared_gpu.iter().for_each(|shared_gpu| shared_gpu.cancel());
        self.policy.watch(&error);
        error
    }
}

/// With what its graph keeps alive.
pub type CapturedJob = (Arc<Job>, Weak<()>);

/// The jobs of one communicator. They are dropped here, on a caller's thread, as their memory may go with them.
#[derive(Default)]
pub struct Jobs {
    queued: Vec<Arc<Job>>,
    captured: Vec<CapturedJob>,
    /// The count at which the next sweep is due.
    sweep_at: usize,
}

impl Jobs {
    pub fn add(&mut self, job: Arc<Job>, graph: Option<Weak<()>>) {
        match graph {
            Some(graph) => self.captured.push((job, graph)),
            None => self.queued.push(job),
        }
        if self.queued.len() + self.captured.len() >= self.sweep_at {
            self.sweep();
        }
    }

    pub fn sweep(&mut self) {
        self.queued.retain(|job| Arc::strong_count(job) > 1 || !job.status.has_finished(job.number));
        self.captured.retain(|(job, graph)| Arc::strong_count(job) > 1 || graph.strong_count() > 0);
        self.sweep_at = 2 * self.queued.len() + self.captured.len() * 9 / 8 + 4;
    }

    pub fn have_left_their_queues(&self) -> bool {
        self.queued.iter().all(|job| job.status.has_finished(job.number))
    }

    pub fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }

    /// The captured calls whose graphs still exist.
    pub fn captured(&self) -> usize {
        self.captured.iter().filter(|(_, graph)| graph.strong_count() > 0).count()
    }
}

static STARTING: RwLock<()> = RwLock::new(());
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

/// Counts a call of this process as unfinished, from before its launch.
pub struct Unfinished(());

impl Unfinished {
    pub fn new() -> Self {
        let _starting = STARTING.read();
        UNFINISHED.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        UNFINISHED.fetch_sub(1, SeqCst);
    }
}

/// Runs something that waits for the whole device, but only if no call of this process is unfinished, and lets none
/// start meanwhile. Such a call might wait for a later one, which the driver would keep from starting.
pub fn if_process_is_idle<T>(action: impl FnOnce() -> T) -> Option<T> {
    let _alone = STARTING.try_write().ok()?;
    (UNFINISHED.load(SeqCst) == 0).then(action)
}

pub fn check_all<'a>(comms: impl IntoIterator<Item = &'a Arc<Comm>>) -> Result<()> {
    comms.into_iter().try_for_each(|comm| comm.check())
}
