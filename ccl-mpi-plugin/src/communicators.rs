//! Communicators of our own, which the program's messages never meet.
//!
//! Only some ranks of `MPI_COMM_WORLD` may ever call us, so it cannot be duplicated. Each new set of processes
//! gets a communicator instead, and a pair uses the oldest that holds both.

use crate::{abi::Code, check};
use mpi::{
    ffi::{self, MPI_Comm},
    raw::AsRaw,
    topology::{Communicator, Group, SimpleCommunicator},
};
use std::{collections::BTreeMap, ffi::c_int, mem::zeroed};

/// Tells our `MPI_Comm_create_group` from one of the program's.
const CREATION_TAG: c_int = 0x4343;

pub struct PrivateComm {
    pub communicator: MPI_Comm,
    /// Sorted.
    world_ranks: Vec<c_int>,
    /// Messages sent to each rank, and received from all.
    pub sent: Vec<u64>,
    pub received: u64,
}

/// A communicator, and a rank there.
#[derive(Clone, Copy)]
pub struct Route {
    pub comm: usize,
    pub rank: c_int,
}

#[derive(Default)]
pub struct Communicators {
    /// The oldest first.
    pub all: Vec<PrivateComm>,
    /// By world rank.
    routes: BTreeMap<c_int, Route>,
}

/// Every method needs MPI to be initialised, as a session ensures.
impl Communicators {
    /// All of these processes took part in making a communicator that holds them, so they all give the same answer.
    fn covers(&self, world_ranks: &[c_int]) -> bool {
        self.all
            .iter()
            .any(|comm| world_ranks.iter().all(|rank| comm.world_ranks.binary_search(rank).is_ok()))
    }

    pub fn create_comm(&mut self, world_ranks: &[c_int]) -> Result<(), Code> {
        let world = SimpleCommunicator::world();
        if world_ranks.len() == world.size() as usize {
            // SAFETY: the handle is MPI's own.
            return unsafe { self.split_from(world.as_raw()) };
        }
        if self.covers(world_ranks) {
            return Ok(());
        }
        // The last resort: in Open MPI its messages are open to a wildcard receive of the program's.
        let group = world.group().include(world_ranks);
        // SAFETY: the handles are valid.
        self.add(world_ranks.to_vec(), |new| unsafe {
            ffi::MPI_Comm_create_group(world.as_raw(), group.as_raw(), CREATION_TAG, new)
        })
    }

    /// # Safety
    /// `parent` is an intracommunicator.
    pub unsafe fn split_from(&mut self, parent: MPI_Comm) -> Result<(), Code> {
        let world = SimpleCommunicator::world();
        // SAFETY: each handle is used after the call that makes it has succeeded, and the lists are equally long.
        let mut world_ranks = unsafe {
            let (mut group, mut size) = (zeroed(), 0);
            check(ffi::MPI_Comm_group(parent, &mut group))?;
            check(ffi::MPI_Group_size(group, &mut size))?;
            let (ranks, mut world_ranks): (Vec<_>, _) = ((0..size).collect(), vec![0; size as usize]);
            let all = world.group();
            check(ffi::MPI_Group_translate_ranks(
                group,
                size,
                ranks.as_ptr(),
                all.as_raw(),
                world_ranks.as_mut_ptr(),
            ))?;
            check(ffi::MPI_Group_free(&mut group))?;
            world_ranks
        };
        world_ranks.sort_unstable();
        if self.covers(&world_ranks) {
            return Ok(());
        }
        // SAFETY: by the caller. Unlike a duplicate, a split runs none of the program's attribute callbacks.
        self.add(world_ranks, |new| unsafe { ffi::MPI_Comm_split(parent, 0, world.rank(), new) })
    }

    fn add(&mut self, world_ranks: Vec<c_int>, make: impl FnOnce(&mut MPI_Comm) -> Code) -> Result<(), Code> {
        // SAFETY: a constant of the MPI.
        let mut communicator = unsafe { ffi::RSMPI_COMM_NULL };
        check(make(&mut communicator))?;
        // SAFETY: it has just been made.
        check(unsafe { ffi::MPI_Comm_set_errhandler(communicator, ffi::RSMPI_ERRORS_RETURN) })?;
        for (rank, &world_rank) in (0..).zip(&world_ranks) {
            self.routes.entry(world_rank).or_insert(Route { comm: self.all.len(), rank });
        }
        let sent = vec![0; world_ranks.len()];
        self.all.push(PrivateComm { communicator, world_ranks, sent, received: 0 });
        Ok(())
    }

    pub fn route(&self, world_rank: c_int) -> Result<Route, Code> {
        self.routes.get(&world_rank).copied().ok_or(ffi::MPI_ERR_RANK as Code)
    }
}
