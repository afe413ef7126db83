//! A window in host memory: one file, with each rank's counters and then its data, on whole pages.

use super::{DescriptorServerAddress, Process, sharing::Sharing};
use ccl_core::signature::mix;
use ccl_core::window::{Part, WindowMap};
use ccl_core::{Error, Result, error};
use rustix::param::page_size;
use std::sync::Arc;

/// The arguments are those of [`Sharing`]. `id` is the window's, and `comm` the communicator's.
pub fn share_window(
    [comm, id]: [u64; 2],
    bytes: usize,
    members: Vec<(usize, Arc<Process>)>,
    rank: usize,
    leader: DescriptorServerAddress,
    on_wait: &mut dyn FnMut(&[usize]) -> Result<()>,
    own_fault: &dyn Fn(Error) -> Error,
) -> Result<WindowMap> {
    let ranks = members.len();
    check_host_memory(ranks, bytes).map_err(own_fault)?;
    let data_offset = WindowMap::counter_bytes(ranks).next_multiple_of(page_size());
    let stride = data_offset + bytes.next_multiple_of(page_size());
    // The first to touch a page decides its NUMA node, so each rank reserves its own part.
    let own = members.partition_point(|member| member.0 < rank) * stride;
    // Ranks that are told not to share memory may still be threads of one process.
    let file_id = mix(mix(!comm, !id), members[0].0 as u64);
    let sharing = Sharing { id: file_id, members: &members, rank, leader, on_wait, own_fault };
    let mapping = sharing.map(ranks * stride, own..own + stride)?;
    let part = |(index, (rank, process)): (usize, &(usize, Arc<Process>))| Part {
        rank: *rank,
        data: mapping.at(index * stride + data_offset),
        counters: mapping.at(index * stride).cast(),
        eventcount: process.eventcount().into(),
    };
    let parts = members.iter().enumerate().map(part).collect();
    // SAFETY: the file is new and has that layout, and the owner keeps it and the processes' pages mapped.
    Ok(unsafe { WindowMap::new(id, bytes, parts, Box::new((mapping, members))) })
}

/// The kernel takes a memory file of any size, and would then kill a process to find the pages.
fn check_host_memory(ranks: usize, bytes: usize) -> Result<()> {
    let host = rustix::system::sysinfo();
    let memory = (host.totalram + host.totalswap) as usize * host.mem_unit as usize;
    if ranks.saturating_mul(bytes) > memory {
        return Err(error!(
            System,
            "{ranks} parts of {bytes} bytes are more than the host's {memory} bytes of memory"
        ));
    }
    Ok(())
}
