//! The engine's calls on windows.

use super::direct::{Direct, handshake::block_on};
use super::{Engine, On, OneSided, State, Window, fail};
use ccl_core::{DataType, Result, comm::Request, error};
use std::sync::Arc;

impl Engine {
    /// # Safety
    /// Here and below, the queue is valid.
    unsafe fn direct_for<'a>(&self, state: &'a mut State, on: &On) -> Result<&'a mut Direct> {
        self.comm.check_owned().and_then(|()| self.comm.check())?;
        // SAFETY: by the caller's promise.
        let direct = unsafe { self.device_for(state, &on.queue) }?.direct();
        direct.ok_or_else(|| error!(Unsupported, "OpenCL cannot map a peer's memory, so it has no windows"))
    }

    /// Collective: gives each rank a part of `count` elements, all zero, on the queue's device.
    ///
    /// # Safety
    /// The queue is valid.
    pub unsafe fn window(&self, count: usize, dtype: DataType, on: &On) -> Result<Arc<Window>> {
        self.comm.compare_windows(count, dtype)?;
        let bytes = count.saturating_mul(dtype.size()).min(isize::MAX as usize);
        let mut state = self.state.lock();
        // SAFETY: by the caller's promise.
        let direct = unsafe { self.direct_for(&mut state, on) }?;
        let window = block_on(direct.make_window(bytes), || self.comm.abort("was interrupted"));
        window.map(Arc::new).map_err(|error| fail(&self.comm, "window", error))
    }

    /// Queues a call on a window of this communicator.
    ///
    /// # Safety
    /// The queue is valid, and so are a copy's ends until the queue has passed it.
    pub unsafe fn start_one_sided(&self, window: &Arc<Window>, call: OneSided, on: &On) -> Result<Request> {
        if !Arc::ptr_eq(&window.comm, &self.comm) {
            return Err(error!(InvalidArgument, "the window is of another communicator"));
        }
        let mut state = self.state.lock();
        // SAFETY: by the caller's promise.
        let request = unsafe { self.direct_for(&mut state, on)?.start_one_sided(window, call, &on.queue) }?;
        state.note(&request);
        drop(state);
        self.attend(&request);
        Ok(request)
    }
}
