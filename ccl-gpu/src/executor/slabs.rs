//! The memory that sends and receives pass through. One queue's groups run one at a time, so they can share it.

use super::call::CallerQueue;
use crate::Memory;
use ccl_core::Result;
use std::sync::Arc;
use std::thread::{self, ThreadId};

/// Allocations grow by doubling, so that there are few of them.
pub fn allocation_for(bytes: usize) -> usize {
    bytes.next_power_of_two().max(64 << 10)
}

struct Slab {
    /// The queue that took it last, and its thread, which can have a default stream of its own.
    user: Option<(usize, ThreadId)>,
    memory: Arc<dyn Memory>,
    bytes: usize,
}

#[derive(Default)]
pub struct Slabs(Vec<Slab>);

impl Slabs {
    /// `queue` is `None` for a graph, which may run at any time and so shares with nobody.
    pub fn take(
        &mut self,
        queue: Option<&CallerQueue>,
        bytes: usize,
        allocate: impl FnOnce(usize) -> Result<Box<dyn Memory>>,
    ) -> Result<Arc<dyn Memory>> {
        let user = queue.map(|queue| (queue.id(), thread::current().id()));
        let is_free =
            |slab: &Slab| user.is_some() && slab.user == user || Arc::strong_count(&slab.memory) == 1;
        if let Some(slab) = self.0.iter_mut().find(|slab| slab.bytes >= bytes && is_free(slab)) {
            slab.user = user;
            return Ok(slab.memory.clone());
        }
        let bytes = allocation_for(bytes);
        let memory = Arc::<dyn Memory>::from(allocate(bytes)?);
        self.0.push(Slab { user, memory: memory.clone(), bytes });
        Ok(memory)
    }
}
