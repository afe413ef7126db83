//! Memory that the ranks of a host map from each other.

use crate::lengths::Span;
use crate::plain_data::data_type;
use crate::raw::Call;
use crate::validation::validated;
use crate::{Communicator, PlainData, Result};
use ccl_core::{comm, error, signature::Purpose};
use std::ops::{Bound, RangeBounds};
use std::{fmt, marker::PhantomData, ptr::NonNull};

/// A part of the same length on each rank, which the other ranks of its host can read and write.
///
/// They may do so at any time, so safe code gets no slice of it: it copies with [`put`](Self::put) and
/// [`get`](Self::get), and names ranges for collectives. Accesses that no signal or collective orders give
/// unspecified values, but nothing worse. Dropping a window waits for no other rank.
///
/// ```
/// ccl::local(3, |comm| {
///     let (rank, mut got) = (comm.rank(), [0]);
///     let mut window = comm.window::<u64>(1)?;
///     window.put(&[rank as u64], (rank + 1) % 3, 0)?;
///     window.signal((rank + 1) % 3)?;
///     window.wait((rank + 2) % 3)?;
///     window.allreduce(.., ccl::Op::Sum)?;
///     window.get(&mut got, rank, 0)?;
///     assert_eq!(got, [3]);
///     Ok(())
/// })?;
/// # Ok::<(), ccl::Error>(())
/// ```
pub struct Window<T> {
    pub(crate) inner: comm::Window,
    element: PhantomData<T>,
}

impl Communicator {
    /// Collective: gives each rank a window of `len` elements, all zero. Ranks have to agree on `len` and `T`.
    /// It counts as two calls.
    pub fn window<T: PlainData>(&self, len: usize) -> Result<Window<T>> {
        const { assert!(align_of::<T>() <= 4096, "no window holds such elements") };
        Ok(Window { inner: self.member.window(len, data_type::<T>())?, element: PhantomData })
    }
}

impl<T: PlainData> Window<T> {
    /// The number of elements in each rank's part.
    pub fn len(&self) -> usize {
        self.inner.count()
    }

    /// Whether the parts have no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The ranks that share memory with this one, itself included. One-sided calls reach only these.
    pub fn peers(&self) -> &[usize] {
        self.inner.comm.topology.neighbours(self.inner.comm.rank)
    }

    /// Copies `source` into the part of `peer`, which may be this rank, from element `offset`.
    pub fn put(&self, source: &[T], peer: usize, offset: usize) -> Result<()> {
        // SAFETY: the slice has that many elements.
        unsafe { self.inner.put(source.as_ptr().cast(), source.len(), peer, offset) }
    }

    /// Fills `target` from the part of `peer`, which may be this rank, from element `offset`.
    pub fn get(&self, target: &mut [T], peer: usize, offset: usize) -> Result<()> {
        let target = Span::from(target);
        // SAFETY: the slice has that many elements, and is borrowed until they are validated.
        unsafe {
            validated::<T, _>(&self.inner.comm, target, || {
                self.inner.get(target.start, target.len, peer, offset)
            })
        }
    }

    /// Lets one [`wait`](Self::wait) of `peer` end. That rank then sees all that this thread wrote before.
    /// Signals add up, and this never blocks.
    pub fn signal(&self, peer: usize) -> Result<()> {
        self.inner.signal(peer)
    }

    /// Waits for a signal from `peer`, and uses it up. It fails if `peer` dies or drops its window first.
    pub fn wait(&self, peer: usize) -> Result<()> {
        self.inner.wait(peer)
    }

    /// [`wait`](Self::wait) that does not block. Gives whether there was a signal.
    pub fn test(&self, peer: usize) -> Result<bool> {
        self.inner.test(peer)
    }

    /// Where the part of `peer` is mapped in this process, for as long as this window lives. It starts on a page.
    pub fn part(&self, peer: usize) -> Result<NonNull<[T]>> {
        let start = self.inner.address(peer, 0, 0)?;
        Ok(NonNull::slice_from_raw_parts(start.cast(), self.len()))
    }

    /// Some of this rank's own elements, as the buffer of a call.
    pub(crate) fn span(&self, range: impl RangeBounds<usize>) -> Result<Span> {
        let range = within(range, self.len())?;
        let start = self.inner.address(self.inner.comm.rank, range.start, range.len())?;
        Ok(Span { start: start.as_ptr(), len: range.len(), is_writable: true })
    }

    /// Runs the call, once `bind` has given it spans of this window.
    pub(crate) fn run(
        &mut self,
        mut call: Call,
        bind: impl FnOnce(&Self, &mut Call) -> Result<()>,
    ) -> Result<()> {
        self.inner.check()?;
        let comm = &self.inner.comm;
        bind(self, &mut call).map_err(|error| comm.refuse(call.collective, error))?;
        // SAFETY: the spans lie in the window, which no other thread of this rank can touch meanwhile. What peers
        // write through their own mappings changes only the values, and the library decides nothing by those.
        unsafe { comm.run(&call, Purpose::Plain) }.map(drop)
    }
}

/// `range`, if it lies within `len` elements.
pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<std::ops::Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&at) => at,
        Bound::Excluded(&at) => at.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&at) => at.saturating_add(1),
        Bound::Excluded(&at) => at,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(error!(InvalidArgument, "{start}..{end} is not within {len} elements"));
    }
    Ok(start..end)
}

impl<T: PlainData> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.len()).field("peers", &self.peers()).finish()
    }
}
