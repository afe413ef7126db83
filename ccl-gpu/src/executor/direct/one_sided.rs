//! Makes windows, and starts calls on them. A put or a get is a copy by the kernel, and a signal is an empty message
//! that needs no room.

use super::connection::{Connection, share};
use super::control::Status;
use super::handshake::{Pending, Setup, join_all, swap};
use super::job::{Job, Member};
use super::prepared::Prepared;
use super::window::{Part, Peer, Window};
use super::{Direct, transfers, uses_links};
use crate::executor::call::CallerQueue;
use crate::program::{Area, FIFO_BYTES, Operand, Program, Step, flags};
use crate::{Memory, MemoryKind, Place};
use bytemuck::{Pod, Zeroable};
use ccl_core::comm::{OwnedCall, Request};
use ccl_core::{Call, DataType, Result, error};
use std::{collections::BTreeMap, ptr, sync::Arc};

pub enum OneSided {
    /// Between two places that the device reaches, which do not overlap.
    Copy {
        from: Place,
        to: Place,
        bytes: usize,
    },
    Signal {
        peer: usize,
    },
    Wait {
        peer: usize,
    },
    /// A wait that ends at once if there is no signal.
    Test {
        peer: usize,
    },
}

/// Where a rank's part lies in its allocation.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PartBounds {
    pub offset: usize,
    pub bytes: usize,
    pub allocation_bytes: usize,
}

impl Direct {
    /// A window whose own part is new, and all zero. It is made as below.
    pub async fn make_window(&mut self, setup: &Setup, bytes: usize) -> Result<Window> {
        let allocation_bytes = bytes.max(1);
        let own = self.runtime.device.allocate(MemoryKind::PeerWritable, allocation_bytes)?;
        self.runtime.clear(own.place(), bytes)?;
        self.map_window(setup, own.into(), PartBounds { offset: 0, bytes, allocation_bytes }).await
    }

    /// A window whose own part lies in an allocation of the caller's, which starts at `base`.
    pub async fn register_window(&mut self, setup: &Setup, base: u64, bounds: PartBounds) -> Result<Window> {
        self.map_window(setup, Arc::new(Part { _allocation: None, start: Place::Pointer(base) }), bounds)
            .await
    }

    /// Waits for the other ranks of the host. An error is one to fail the communicator with.
    async fn map_window(
        &mut self,
        setup: &Setup,
        own: Arc<dyn Memory>,
        bounds: PartBounds,
    ) -> Result<Window> {
        let neighbours = setup.topology.neighbours(setup.rank);
        let counter_bytes = neighbours.len() * FIFO_BYTES;
        let counters =
            Arc::<dyn Memory>::from(self.runtime.device.allocate(MemoryKind::PeerWritable, counter_bytes)?);
        self.runtime.clear(counters.place(), counter_bytes)?;
        if uses_links(setup) {
            self.connect_to(setup, neighbours.to_vec()).await?;
        }
        let new_peer = |allocation: Arc<dyn Memory>, bounds: PartBounds, counters, connection| {
            let start = allocation.place().at(bounds.offset);
            let part = Arc::new(Part { _allocation: Some(allocation), start });
            Peer { part, bytes: bounds.bytes, counters, connection, orders: Default::default() }
        };
        let map = async |rank: usize, connection: &Arc<Connection>| {
            let (runtime, card) = (&self.runtime, &connection.card);
            let their_bounds = swap(setup, rank, bounds).await?;
            let allocation = share(setup, runtime, rank, card, &own, bounds.allocation_bytes).await?;
            let their_counters = share(setup, runtime, rank, card, &counters, counter_bytes).await?;
            Result::Ok(allocation.zip(their_counters).map(|(allocation, counters)| {
                (rank, new_peer(allocation, their_bounds, counters, Some(connection.clone())))
            }))
        };
        let linked = self.connections.iter().filter(|(_, connection)| connection.route.is_ok());
        let mappings = linked.map(|(&rank, connection)| -> Pending<_> {
            let mapping = map(rank, connection);
            Box::pin(async move { mapping.await.map_err(|error| setup.fail(error)) })
        });
        let mut peers = BTreeMap::new();
        for mapped in join_all(mappings.collect()).await {
            peers.extend(mapped?);
        }
        peers.insert(setup.rank, new_peer(own.clone(), bounds, counters.clone(), None));
        Ok(Window { comm: Arc::clone(setup), peers })
    }

    /// Also gives the status that the kernel reports to.
    ///
    /// # Safety
    /// The device owns the queue, and a copy's ends stay valid until it has run.
    pub unsafe fn start_one_sided(
        &mut self,
        window: &Arc<Window>,
        call: OneSided,
        queue: &CallerQueue,
    ) -> Result<(Request, Arc<Status>)> {
        // SAFETY: by the caller's promise.
        let is_captured = unsafe { self.runtime.is_capturing(queue) }?;
        let is_test = matches!(call, OneSided::Test { .. });
        if is_test && is_captured {
            return Err(error!(
                InvalidUsage,
                "test: its answer is for the host, so it cannot be part of a graph"
            ));
        }
        let (mut program, mut orders, mut suspensions) = (Program::default(), Vec::new(), 0);
        let (peer, sends) = match call {
            OneSided::Copy { .. } => (self.comm.rank, true),
            OneSided::Signal { peer } => (peer, true),
            OneSided::Wait { peer } | OneSided::Test { peer } => (peer, false),
        };
        if let OneSided::Copy { from, to, bytes } = call {
            let [from, to] = [from, to].map(|place| Area::Buffer(place.address()));
            program.sequences.push(transfers::copy_steps(&self.runtime, from, to, bytes));
            program.outputs.push((to, bytes));
        } else {
            let (message, other) =
                (vec![Operand::new(Area::Message { fifo: 0, salt: 0, length: 0 }, 0)], window.peer(peer)?);
            let (sources, targets) = if sends { (Vec::new(), message) } else { (message, Vec::new()) };
            program.sequences.push(vec![Step::copy(sources, targets, 0)]);
            program.fifos.push(window.counter(peer, sends)?);
            orders.push(&other.orders[usize::from(sends)]);
            // Any message of the peer's rings the doorbell, not just this signal.
            let is_time_sliced = other.connection.as_ref().is_some_and(|it| it.is_time_sliced);
            suspensions = if is_time_sliced && !sends && !is_test { 3 } else { 0 };
            program.flags = if is_test { flags::TESTS } else { 0 };
        }
        let call = match sends {
            true => Call::send(ptr::null(), 0, DataType::U8, peer, 0),
            false => Call::recv(ptr::null_mut(), 0, DataType::U8, peer, 0),
        };
        let members =
            vec![Member { comm: self.comm.clone(), call: OwnedCall::new(&call), is_proxied: false }];
        let prepared = Prepared {
            programs: vec![self.runtime.load(&program)?],
            _window: Some(window.clone()),
            ..Prepared::default()
        };
        let status = self.take_status()?;
        let job = Job { members, ..self.job(status.clone(), Arc::new(prepared)) };
        // SAFETY: by the caller's promise.
        let request = unsafe { self.start_group(job, queue, &orders, suspensions, is_captured) }?.remove(0);
        Ok((request, status))
    }
}
