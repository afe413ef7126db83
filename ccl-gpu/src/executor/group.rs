//! Device calls that start together. The collectives go first, in order. Then all sends and receives of a
//! queue stand behind one stream block, since they may wait for each other.

use super::{Engine, On, call::DeviceCall, exchange::Transfer, wait_for};
use ccl_core::comm::Request;
use ccl_core::{Call, Collective, Error, ErrorExt, Result};
use std::{sync::Arc, time::Duration};

#[derive(Default)]
pub struct Group {
    calls: Vec<Kept>,
}

struct Kept {
    engine: Arc<Engine>,
    collective: Collective,
    /// A call that was refused still takes its turn.
    checked: Result<DeviceCall>,
}

/// The sends and receives of one queue, and the position of each in the group.
#[derive(Default)]
struct Exchanges {
    transfers: Vec<Transfer>,
    positions: Vec<usize>,
}

impl Group {
    /// Checks a call, and keeps it for [`start`](Self::start).
    ///
    /// # Safety
    /// As for [`Engine::start`].
    pub unsafe fn add(&mut self, engine: &Arc<Engine>, call: &Call, on: &On) -> Result<()> {
        engine.comm.check()?;
        // SAFETY: by the caller's promise.
        let checked = unsafe { engine.check(call, on) };
        let result = checked.as_ref().map(drop).map_err(|error| error.clone().within(call.collective));
        self.calls.push(Kept { engine: engine.clone(), collective: call.collective, checked });
        result
    }

    /// Gives what [`Engine::start`] would for each call that `add` accepted, in order.
    ///
    /// # Safety
    /// As for [`Engine::start`], for every call.
    pub unsafe fn start(self) -> Vec<Result<Request>> {
        // SAFETY: by the caller's promise.
        unsafe { self.set_up_together() };
        let mut started: Vec<Option<Result<Request>>> = vec![None; self.calls.len()];
        let engines: Vec<_> = self.calls.iter().map(|call| call.engine.clone()).collect();
        let mut queues = Vec::<Exchanges>::new();
        for (at, Kept { engine, collective, checked }) in self.calls.into_iter().enumerate() {
            let _announcement =
                checked.as_ref().ok().and_then(|call| engine.comm.announce_call(&call.arguments()));
            match checked {
                Err(error) => drop(engine.refuse(collective, error)),
                Ok(call) if collective.is_point_to_point() => {
                    let same = |queue: &Exchanges| queue.transfers[0].call.queue.id() == call.queue.id();
                    let index = queues.iter().position(same).unwrap_or(queues.len());
                    queues.resize_with(queues.len().max(index + 1), Default::default);
                    queues[index].positions.push(at);
                    queues[index].transfers.push(Transfer::new(engine.comm.clone(), call));
                }
                Ok(call) => {
                    // SAFETY: by the caller's promise.
                    let request = engine.comm.check().and_then(|()| unsafe { engine.start_collective(call) });
                    started[at] = Some(request.map_err(|error| engine.refuse(collective, error)));
                }
            }
        }
        for Exchanges { transfers, positions } in queues {
            // SAFETY: by the caller's promise.
            let requests = unsafe { engines[positions[0]].start_exchanges(transfers) };
            for (index, at) in positions.into_iter().enumerate() {
                let request = requests.as_ref().map(|requests| requests[index].clone()).map_err(Error::clone);
                started[at] = Some(request.inspect(|request| engines[at].state.lock().note(request)));
            }
        }
        for (engine, request) in engines.iter().zip(&started) {
            request.iter().flatten().for_each(|request| engine.attend(request));
        }
        started.into_iter().flatten().collect()
    }

    /// One thread may stand for several ranks, whose first collectives would wait for each other one by one.
    unsafe fn set_up_together(&self) {
        let begin = |Kept { engine, collective, checked }: &Kept| {
            let call = checked.as_ref().ok().filter(|_| !collective.is_point_to_point())?;
            let mut state = engine.state.lock();
            // SAFETY: promised to `start`.
            unsafe { state.station(&engine.comm, &call.queue) }.ok()?.0.begin_setup(call)
        };
        let mut setups: Vec<_> = self.calls.iter().filter_map(begin).collect();
        wait_for(Duration::MAX, || {
            setups.retain(|setup| setup.test().is_none());
            setups.is_empty()
        });
    }
}
