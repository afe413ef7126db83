//! Making a window, which all of a communicator's ranks do together.

use super::Member;
use super::startup::own_fault;
use crate::shm::share_window;
use ccl_core::comm::{Window, check_interrupt};
use ccl_core::signature::Purpose;
use ccl_core::window::WindowMap;
use ccl_core::{Call, Collective, DataType, ErrorExt, Result, error};

impl Member {
    /// Gives each rank `count` elements of zeroes, which the ranks of its host map.
    pub fn window(&self, count: usize, dtype: DataType) -> Result<Window> {
        let comm = &self.comm;

        let Some(bytes) = count.checked_mul(dtype.size()).filter(|&bytes| bytes <= isize::MAX as usize)
        else {
            let error = error!(InvalidArgument, "len overflows: no window holds so many {dtype}");
            comm.refuse(Collective::Allgather, error.clone());
            return Err(error.within("window"));
        };
        comm.compare_windows(count, dtype)?;

        let id = comm.completed()?;
        let window = self.map_window(id, bytes).and_then(|map| Window::new(comm.clone(), map, dtype.size()));
        let window = window.map_err(|error| comm.fail(error.within(format_args!("window #{id}"))))?;
        // From here every part has its pages, and a rank that could not map the window has failed the others.
        // SAFETY: a barrier has no buffers.
        unsafe { comm.run(&Call::barrier(), Purpose::Window) }.map(|_| window)
    }

    fn map_window(&self, id: u64, bytes: usize) -> Result<WindowMap> {
        let (comm, rank) = (&self.comm, self.comm.rank);
        let rank_infos = &self.job.rank_infos;
        let process = |other: usize| self.job.processes.get(&self.ranks[other]).cloned();
        let neighbours = comm.topology.neighbours(rank);
        let members = neighbours.iter().filter_map(|&other| Some((other, process(other)?))).collect();
        let mut deadline = comm.deadline();
        let mut on_wait = |missing: &[usize]| {
            comm.check().and(check_interrupt())?;
            if let Some(&dead) = missing.iter().find(|&&other| process(other).is_some_and(|it| it.is_dead()))
            {
                return Err(rank_infos.death(self.ranks[dead], dead));
            }
            let cause = || (missing.first().copied(), format!("ranks {missing:?} have not mapped it"));
            deadline.check(rank, "its memory", cause)
        };
        let leader = rank_infos.nearby[&self.ranks[neighbours[0]]].descriptor_server;
        share_window([comm.id, id], bytes, members, rank, leader, &mut on_wait, &|error| {
            own_fault(rank, error)
        })
    }
}
