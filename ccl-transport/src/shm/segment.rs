//! The memory that one communicator's ranks on this host share.

use super::layout::{Header, Record};
use super::mapping::Mapping;
use super::{DescriptorServerAddress, Process, layout::Layout, sharing::Sharing};
use ccl_core::eventcount::{EventCount, Sleepers};
use ccl_core::{Error, Result, signature::mix};
use std::{ptr::NonNull, sync::Arc};

pub struct Segment {
    pub(super) mapping: Mapping,
    pub(super) layout: Layout,
    /// The communicator's ranks on this host, in order, each with its process.
    pub(super) members: Vec<(usize, Arc<Process>)>,
    /// This rank's place among them.
    pub(super) index: usize,
}

/// What it takes to wake a member. It is used only by what keeps the segment alive.
#[derive(Clone, Copy)]
pub(super) struct Waker(NonNull<Sleepers>, NonNull<EventCount>);

impl Waker {
    #[inline(always)]
    pub fn wake(self) {
        // SAFETY: the segment keeps both mapped.
        unsafe { self.0.as_ref().wake(self.1.as_ref()) }
    }
}

impl Segment {
    /// The arguments are those of [`Sharing`].
    pub fn share(
        id: u64,
        members: Vec<(usize, Arc<Process>)>,
        rank: usize,
        lanes: usize,
        leader: DescriptorServerAddress,
        on_wait: &mut dyn FnMut(&[usize]) -> Result<()>,
        own_fault: &dyn Fn(Error) -> Error,
    ) -> Result<Arc<Self>> {
        let layout = Layout::new(members.len(), lanes);
        let index = members.partition_point(|member| member.0 < rank);
        // Ranks that are told not to share memory may still be threads of one process.
        let id = mix(id, members[0].0 as u64);
        let sharing = Sharing { id, members: &members, rank, leader, on_wait, own_fault };
        let mapping = sharing.map(layout.segment_bytes(), 0..layout.record(layout.ranks))?;
        Ok(Arc::new(Self { mapping, layout, members, index }))
    }

    pub(super) fn index_of(&self, rank: usize) -> Option<usize> {
        let all_here = self.members.get(rank).is_some_and(|member| member.0 == rank);
        if all_here { Some(rank) } else { self.members.binary_search_by_key(&rank, |member| member.0).ok() }
    }

    pub(super) fn header(&self) -> &Header {
        // SAFETY: the layout has it there, aligned, and it is all atomics.
        unsafe { self.mapping.at(0).cast().as_ref() }
    }

    #[inline]
    pub(super) fn record(&self, index: usize) -> &Record {
        // SAFETY: as for the header; `index` is below the member count.
        unsafe { self.mapping.at(self.layout.record(index.min(self.layout.ranks - 1))).cast().as_ref() }
    }

    pub(super) fn waker(&self, index: usize) -> Waker {
        Waker(
            NonNull::from(&self.record(index).flight_recorder.flags.sleepers),
            self.members[index].1.eventcount().into(),
        )
    }

    /// To be called after [`ccl_core::eventcount::before_waking`].
    pub(super) fn wake(&self, index: usize) {
        self.waker(index).wake();
    }
}
