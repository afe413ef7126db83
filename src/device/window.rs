//! Windows on device memory.

use super::{Buffer, Calls, Device};
use crate::raw::{self, On};
use crate::{PlainData, Result, plain_data::data_type};
use ccl_gpu::{Memory, OneSided};
use std::{fmt, marker::PhantomData, sync::Arc};

/// A part of the same length in each rank's device memory, which the devices of its host can read and write.
///
/// Accesses that no signal or collective orders give unspecified values. Dropping a window waits for no other rank.
pub struct Window<T> {
    inner: Arc<ccl_gpu::Window>,
    device: Device,
    element: PhantomData<T>,
}

impl<T: PlainData> Window<T> {
    /// The ranks whose parts this one reaches, itself included.
    pub fn peers(&self) -> Vec<usize> {
        self.inner.peers()
    }

    /// The part of `peer`, as this rank's device sees it. The rank's own part can be the buffer of any call.
    pub fn part(&self, peer: usize) -> Result<Buffer<T>> {
        let (memory, len) = (self.inner.part(peer)?, self.inner.bytes_of(peer)? / size_of::<T>());
        Ok(Buffer { memory, start: 0, len, device: self.device.clone(), element: PhantomData })
    }

    fn stretch(&self, peer: usize, offset: usize, len: usize) -> Result<Buffer<T>> {
        self.part(peer)?.slice(offset..offset.saturating_add(len))
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Window")
            .field("bytes", &self.inner.bytes_of(self.inner.comm.rank).unwrap_or(0))
            .field("peers", &self.inner.peers())
            .finish()
    }
}

/// These are ordered on the queue at once, even within a [`group`](Calls::group).
impl Calls<'_> {
    /// Collective: gives each rank a window of `len` elements on the queue's device, all zero. It waits for the
    /// other ranks, which have to agree on `len` and `T`.
    pub fn window<T: PlainData>(&mut self, len: usize) -> Result<Window<T>> {
        // SAFETY: the queue is borrowed.
        let inner = unsafe { self.comm.devices.window(len, data_type::<T>(), &On::new(self.queue.raw())) }?;
        Ok(Window { inner, device: self.queue.device.clone(), element: PhantomData })
    }

    /// Copies `source` into the part of `peer`, which may be this rank, from element `offset`.
    pub fn put<T: PlainData>(
        &mut self,
        window: &Window<T>,
        source: &Buffer<T>,
        peer: usize,
        offset: usize,
    ) -> Result<()> {
        self.copy(window, source, &window.stretch(peer, offset, source.len)?)
    }

    /// Fills `target` from the part of `peer`, which may be this rank, from element `offset`.
    pub fn get<T: PlainData>(
        &mut self,
        window: &Window<T>,
        target: &mut Buffer<T>,
        peer: usize,
        offset: usize,
    ) -> Result<()> {
        self.copy(window, &window.stretch(peer, offset, target.len)?, target)
    }

    /// Lets one [`wait`](Self::wait) of `peer` end. That rank's queue then sees all that this one wrote before.
    pub fn signal<T>(&mut self, window: &Window<T>, peer: usize) -> Result<()> {
        self.one_sided(window, OneSided::Signal { peer }, Vec::new())
    }

    /// Later work of the queue waits for a signal from `peer`, and uses it up.
    pub fn wait<T>(&mut self, window: &Window<T>, peer: usize) -> Result<()> {
        self.one_sided(window, OneSided::Wait { peer }, Vec::new())
    }

    /// Uses up a signal from `peer` if there is one, and says whether there was. It blocks until the queue has done
    /// its earlier work, but does not wait for `peer`.
    pub fn test<T>(&mut self, window: &Window<T>, peer: usize) -> Result<bool> {
        // SAFETY: the queue is borrowed.
        unsafe { self.comm.devices.test_signal(&window.inner, peer, &On::new(self.queue.raw())) }
    }

    fn copy<T: PlainData>(
        &mut self,
        window: &Window<T>,
        source: &Buffer<T>,
        target: &Buffer<T>,
    ) -> Result<()> {
        self.queue.check(source).and(self.queue.check(target))?;
        let (from, to, bytes) = (source.place(), target.place(), source.len * size_of::<T>());
        self.one_sided(
            window,
            OneSided::Copy { from, to, bytes },
            vec![source.memory.clone(), target.memory.clone()],
        )
    }

    fn one_sided<T>(
        &mut self,
        window: &Window<T>,
        call: OneSided,
        buffers: Vec<Arc<dyn Memory>>,
    ) -> Result<()> {
        // SAFETY: the queue is borrowed, a copy's lengths are checked, and the queue keeps the buffers.
        let request =
            unsafe { self.comm.devices.start_one_sided(&window.inner, call, &On::new(self.queue.raw())) }?;
        self.queue.keep(raw::Request(request), buffers.into());
        Ok(())
    }
}
