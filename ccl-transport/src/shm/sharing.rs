//! One memory file that all of a communicator's ranks on this host map.

use super::mapping::{Mapping, memory_file};
use super::{DescriptorServer, DescriptorServerAddress, Process};
use ccl_core::{Error, Result};
use std::{collections::BTreeSet, os::fd::OwnedFd, sync::Arc};

/// The first of `members` makes the file, and the others fetch it from its process at `leader`. `on_wait` is called
/// with the live ranks that are waited for, and with the first member whether it lives or not.
pub(super) struct Sharing<'a> {
    /// Tells the file from all others that the leader's process hands out.
    pub id: u64,
    pub members: &'a [(usize, Arc<Process>)],
    pub rank: usize,
    pub leader: DescriptorServerAddress,
    pub on_wait: &'a mut dyn FnMut(&[usize]) -> Result<()>,
    /// Words a failure of this rank's own for the others.
    pub own_fault: &'a dyn Fn(Error) -> Error,
}

impl Sharing<'_> {
    /// Gives this rank's mapping of `bytes` zeroes, of which it has reserved some.
    pub fn map(self, bytes: usize, reserved: std::ops::Range<usize>) -> Result<Mapping> {
        let Self { id, members, rank, leader, on_wait, own_fault } = self;
        let map = |file: &OwnedFd| {
            let mapping = Mapping::new(file, bytes)?;
            mapping.reserve(reserved.clone()).map(|()| mapping)
        };
        let first = members[0].0;
        if rank != first {
            let file = leader.fetch_segment(id, rank, &mut || on_wait(&[first]));
            let blame = |error: Error| {
                if error.kind() == ccl_core::ErrorKind::System { own_fault(error) } else { error }
            };
            return file.and_then(|file| map(&file)).map_err(blame);
        }
        let (mapping, file) =
            match memory_file(bytes).and_then(|file| Ok((map(&file)?, file))).map_err(own_fault) {
                Ok((mapping, file)) => (Ok(mapping), Ok(file)),
                Err(error) => (Err(error.clone()), Err(error)),
            };
        let mut still_awaited = |awaited: &mut BTreeSet<usize>| {
            // The others still need the file if one dies, and their next call will name it.
            awaited.retain(|rank| !members.iter().any(|member| member.0 == *rank && member.1.is_dead()));
            if awaited.is_empty() { Ok(()) } else { on_wait(&awaited.iter().copied().collect::<Vec<_>>()) }
        };
        let others = members[1..].iter().map(|member| member.0).collect();
        DescriptorServer::get()?.offer(id, file, others, &mut still_awaited)?;
        mapping
    }
}
