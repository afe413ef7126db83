//! The engine's calls on windows.

use super::direct::handshake::{Setup, block_on};
use super::direct::{Direct, PartBounds};
use super::{Engine, On, OneSided, State, Window};
use crate::Place;
use ccl_core::comm::Request;
use ccl_core::signature::{Purpose, UserCall};
use ccl_core::{Call, Collective, DataType, Result, error};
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
        let setup = self.window_setup();
        self.await_window(&setup, direct.make_window(&setup, bytes))
    }

    /// Collective: makes a window whose own part is the caller's memory. Ranks may bring different sizes.
    ///
    /// # Safety
    /// The queue is valid, and the memory stays allocated until all ranks have dropped the window.
    pub unsafe fn register_window(&self, start: *mut u8, bytes: usize, on: &On) -> Result<Arc<Window>> {
        let (address, mut state) = (start.addr() as u64, self.state.lock());
        // SAFETY: by the caller's promise.
        let direct = unsafe { self.direct_for(&mut state, on) }?;
        let allocation =
            direct.runtime.device.locate(Place::Pointer(address), bytes.max(1)).and_then(|found| {
                let rule = "a window needs plain device memory, not virtual, pooled, managed or host memory";
                found.ok_or_else(|| error!(InvalidArgument, "{address:#x} cannot be exported: {rule}"))
            });
        let allocation =
            allocation.inspect_err(|error| drop(self.refuse(Collective::Allgather, error.clone())))?;
        self.comm.compare_windows(0, DataType::U8)?;
        let offset = (address - allocation.base) as usize;
        let bounds = PartBounds { offset, bytes, allocation_bytes: allocation.bytes as usize };
        let setup = self.window_setup();
        self.await_window(&setup, direct.register_window(&setup, allocation.base, bounds))
    }

    fn window_setup(&self) -> Setup {
        Setup { comm: self.comm.clone(), user_call: UserCall::new(&Call::barrier(), Purpose::Window) }
    }

    fn await_window(
        &self,
        setup: &Setup,
        window: impl Future<Output = Result<Window>>,
    ) -> Result<Arc<Window>> {
        block_on(window, || self.comm.abort("was interrupted"))
            .map(Arc::new)
            .map_err(|error| setup.fail(error))
    }

    /// Queues a call on a window of this communicator.
    ///
    /// # Safety
    /// The queue is valid, and so are a copy's ends until the queue has passed it.
    pub unsafe fn start_one_sided(&self, window: &Arc<Window>, call: OneSided, on: &On) -> Result<Request> {
        let mut state = self.state.lock();
        // SAFETY: by the caller's promise.
        let request = unsafe {
            let direct = self.direct_for_window(&mut state, window, on)?;
            if let OneSided::Copy { from, to, bytes } = call {
                check_copy(direct, window, [from, to], bytes)?;
            }
            direct.start_one_sided(window, call, &on.queue)?.0
        };
        state.note(&request);
        drop(state);
        self.attend(&request);
        Ok(request)
    }

    /// Takes a signal of `peer` if there is one once the queue has done its earlier work, for which it waits.
    ///
    /// # Safety
    /// The queue is valid.
    pub unsafe fn test_signal(&self, window: &Arc<Window>, peer: usize, on: &On) -> Result<bool> {
        window.bytes_of(peer)?;
        // A wait for a rank that is gone takes its last signals, and then fails.
        let call = if self.comm.membership.is_alive(peer) {
            OneSided::Test { peer }
        } else {
            OneSided::Wait { peer }
        };
        let mut state = self.state.lock();
        // SAFETY: by the caller's promise.
        let (request, status) = unsafe {
            self.direct_for_window(&mut state, window, on)?.start_one_sided(window, call, &on.queue)
        }?;
        drop(state);
        request.wait().map(|_| status.has_found_signal())
    }

    unsafe fn direct_for_window<'a>(
        &self,
        state: &'a mut State,
        window: &Window,
        on: &On,
    ) -> Result<&'a mut Direct> {
        if !Arc::ptr_eq(&window.comm, &self.comm) {
            return Err(error!(InvalidArgument, "the window is of another communicator"));
        }
        // SAFETY: by the caller's promise.
        unsafe { self.direct_for(state, on) }
    }
}

fn check_copy(direct: &Direct, window: &Window, [from, to]: [Place; 2], bytes: usize) -> Result<()> {
    for end in [from, to].into_iter().filter(|&end| bytes > 0 && !window.contains(end, bytes)) {
        direct.runtime.device.locate(end, bytes)?;
    }
    if from.address().abs_diff(to.address()) < bytes as u64 {
        return Err(error!(InvalidArgument, "the buffer overlaps that stretch of the window"));
    }
    Ok(())
}
