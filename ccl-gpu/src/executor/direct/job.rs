//! A call that is on a queue or in a graph, and the memory that is kept for it meanwhile.

use super::control::Status;
use super::prepared::Prepared;
use super::shared_gpu::{SharedCall, SharedGpu};
use crate::executor::failure::Policy;
use ccl_core::comm::{Comm, OwnedCall};
use ccl_core::{Error, Result};
use std::sync::{Arc, Weak};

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

    pub fn as_shared_call(&self) -> SharedCall<'_> {
        SharedCall {
            status: &self.status,
            number: self.number,
            digest: self.digest,
            prepared: &self.prepared,
        }
    }

    /// Ends the call on the device. One kernel runs a whole group, so all of the group's communicators fail with it.
    pub fn fail(&self, error: Error) -> Error {
        let error = self.comm.fail(error);
        self.comms().for_each(|comm| drop(comm.fail(error.clone())));
        self.status.control.cancel();
        self.shared_gpu.iter().for_each(|shared_gpu| shared_gpu.cancel());
        self.policy.start_watchdog(&error);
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
    /// The count at which the next pruning is due.
    prune_at: usize,
}

impl Jobs {
    pub fn add(&mut self, job: Arc<Job>, graph: Option<Weak<()>>) {
        match graph {
            Some(graph) => self.captured.push((job, graph)),
            None => self.queued.push(job),
        }
        if self.queued.len() + self.captured.len() >= self.prune_at {
            self.prune();
        }
    }

    pub fn prune(&mut self) {
        self.queued.retain(|job| Arc::strong_count(job) > 1 || !job.status.has_finished(job.number));
        self.captured.retain(|(job, graph)| Arc::strong_count(job) > 1 || graph.strong_count() > 0);
        self.prune_at = 2 * self.queued.len() + self.captured.len() * 9 / 8 + 4;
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

pub fn check_all<'a>(comms: impl IntoIterator<Item = &'a Arc<Comm>>) -> Result<()> {
    comms.into_iter().try_for_each(|comm| comm.check())
}
