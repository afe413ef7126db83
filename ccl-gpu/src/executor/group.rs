//! Device calls that start together. The collectives go first, in order. Then all sends and receives of a
//! queue start as one, since they may wait for each other.

use super::direct::handshake::{Pending, block_on, join_all};
use super::{Engine, On, call::DeviceCall, transfer::Transfer};
use ccl_core::comm::Request;
use ccl_core::{Call, Error, ErrorExt, Result};
use std::sync::Arc;

#[derive(Default)]
pub struct Group {
    calls: Vec<(Arc<Engine>, DeviceCall)>,
}

/// The sends and receives of one queue, and the position of each in the group.
#[derive(Default)]
struct Batch {
    transfers: Vec<Transfer>,
    positions: Vec<usize>,
}

impl Group {
    /// Checks a call, and keeps it for [`start`](Self::start).
    ///
    /// # Safety
    /// As for [`Engine::start`].
    pub unsafe fn add(&mut self, engine: &Arc<Engine>, call: &Call, on: &On) -> Result<()> {
        // SAFETY: by the caller's promise.
        let checked = unsafe {
            engine.check_alive(call, on)?;
            engine.check(&mut engine.state.lock(), call, on)
        };
        self.calls.push((engine.clone(), checked.map_err(|error| error.within(call.collective))?));
        Ok(())
    }

    /// Gives what [`Engine::start`] would for each call that `add` accepted, in order.
    ///
    /// # Safety
    /// As for [`Engine::start`], for every call.
    pub unsafe fn start(self) -> Vec<Result<Request>> {
        self.set_up_together();
        let mut started: Vec<Option<Result<Request>>> = vec![None; self.calls.len()];
        let engines: Vec<_> = self.calls.iter().map(|(engine, _)| engine.clone()).collect();
        let mut batches = Vec::<Batch>::new();
        for (position, (engine, call)) in self.calls.into_iter().enumerate() {
            let (collective, _announcement) =
                (call.collective(), engine.comm.announce_call(&call.arguments()));
            if let Err(error) = engine.comm.check() {
                started[position] = Some(Err(error));
            } else if collective.is_point_to_point() {
                let is_same = |batch: &Batch| {
                    let first = &batch.transfers[0].call;
                    first.queue.id() == call.queue.id() && first.context == call.context
                };
                let index = batches.iter().position(is_same).unwrap_or(batches.len());
                batches.resize_with(batches.len().max(index + 1), Default::default);
                batches[index].positions.push(position);
                batches[index].transfers.push(Transfer { comm: engine.comm.clone(), call });
            } else {
                // SAFETY: by the caller's promise.
                let request = unsafe { engine.state.lock().start_collective(call) };
                started[position] = Some(request.map_err(|error| engine.refuse(collective, error)));
            }
        }
        for Batch { transfers, positions } in batches {
            let connection = |(&position, transfer): (&usize, &Transfer)| {
                engines[position].state.lock().connection_for(&transfer.call)
            };
            let connections = positions.iter().zip(&transfers).map(connection).collect();
            // SAFETY: by the caller's promise.
            let requests =
                unsafe { engines[positions[0]].state.lock().start_transfers(transfers, connections) };
            for (index, position) in positions.into_iter().enumerate() {
                let request = requests.as_ref().map(|requests| requests[index].clone()).map_err(Error::clone);
                started[position] =
                    Some(request.inspect(|request| engines[position].state.lock().note(request)));
            }
        }
        for (engine, request) in engines.iter().zip(&started) {
            request.iter().flatten().for_each(|request| engine.attend(request));
        }
        started.into_iter().flatten().collect()
    }

    /// One thread may stand for several ranks, whose first calls would wait for each other one by one.
    fn set_up_together(&self) {
        let mut unready = Vec::<(&Arc<Engine>, Vec<&DeviceCall>)>::new();
        for (engine, call) in
            self.calls.iter().filter(|(engine, call)| !engine.state.lock().is_ready_for(call))
        {
            match unready.iter_mut().find(|known| Arc::ptr_eq(known.0, engine)) {
                Some((_, calls)) => calls.push(call),
                None => unready.push((engine, vec![call])),
            }
        }
        if unready.is_empty() {
            return;
        }
        let mut states: Vec<_> = unready.iter().map(|(engine, _)| engine.state.lock()).collect();
        // An error fails its communicator, where each call then finds it.
        let setups = states
            .iter_mut()
            .zip(&unready)
            .map(|(state, (engine, calls))| -> Pending<_> { Box::pin(state.set_up(&engine.comm, calls)) });
        let interrupt = || unready.iter().for_each(|(engine, _)| engine.comm.abort("was interrupted"));
        block_on(join_all(setups.collect()), interrupt);
    }
}
