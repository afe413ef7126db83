//! Makes windows, and starts calls on them. A put or a get is a copy by the kernel, and a signal is an empty message
//! that needs no room.

use super::connection::{Connection, share};
use super::handshake::{Pending, join_all};
use super::job::{Job, Member};
use super::prepared::Prepared;
use super::window::{Peer, Window, ends_offset};
use super::{Direct, transfers, uses_links};
use crate::executor::{call::CallerQueue, fail};
use crate::program::{Area, FIFO_BYTES, Operand, Program, Step};
use crate::{Memory, MemoryKind, Place};
use ccl_core::comm::{OwnedCall, Request};
use ccl_core::{Call, DataType, Result};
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
}

impl Direct {
    /// Waits for the other ranks of the host. An error is one to fail the communicator with.
    pub async fn make_window(&mut self, bytes: usize) -> Result<Window> {
        let comm = self.comm.clone();
        let neighbours = comm.topology.neighbours(comm.rank);
        let whole = ends_offset(bytes) + neighbours.len() * FIFO_BYTES;
        let own = Arc::<dyn Memory>::from(self.runtime.device.allocate(MemoryKind::PeerWritable, whole)?);
        self.runtime.clear(own.place(), whole)?;
        if uses_links(&comm) {
            self.connect_to(neighbours.to_vec()).await?;
        }
        let linked: Vec<_> =
            self.connections.iter().filter(|(_, connection)| connection.route.is_ok()).collect();
        let map = |&(&rank, connection): &(&usize, &Arc<Connection>)| -> Pending<_> {
            let (comm, runtime, own, card) = (&comm, &self.runtime, &own, connection.card);
            Box::pin(async move {
                share(comm, runtime, rank, &card, own, whole)
                    .await
                    .map_err(|error| fail(comm, "window", error))
            })
        };
        let parts = join_all(linked.iter().map(map).collect()).await;
        let peer = |part, connection| Peer { part, connection, orders: Default::default() };
        let mut peers = BTreeMap::from([(comm.rank, peer(own.clone(), None))]);
        for ((&rank, connection), part) in linked.into_iter().zip(parts) {
            peers.extend(part?.map(|part| (rank, peer(part, Some(connection.clone())))));
        }
        Ok(Window { comm: comm.clone(), bytes, peers })
    }

    /// # Safety
    /// The device owns the queue, and a copy's ends stay valid until it has run.
    pub unsafe fn start_one_sided(
        &mut self,
        window: &Arc<Window>,
        call: OneSided,
        queue: &CallerQueue,
    ) -> Result<Request> {
        let (mut program, mut orders, mut suspensions) = (Program::default(), Vec::new(), 0);
        let (peer, sends) = match call {
            OneSided::Copy { .. } => (self.comm.rank, true),
            OneSided::Signal { peer } => (peer, true),
            OneSided::Wait { peer } => (peer, false),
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
            suspensions =
                3 * usize::from(!sends && other.connection.as_ref().is_some_and(|it| it.is_time_sliced));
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
        let job = Job { members, ..self.job(status, Arc::new(prepared)) };
        // SAFETY: by the caller's promise.
        unsafe {
            let is_captured = self.runtime.is_capturing(queue)?;
            Ok(self.start_group(job, queue, &orders, suspensions, is_captured)?.remove(0))
        }
    }
}
