//! Put, get, signal and wait on a window. They take no turn among the collectives, and stay out of the digest.

use super::{Comm, PollStatus, diagnosis::Watchdog, waiter::Waiter};
use crate::eventcount::before_waking;
use crate::flight_recorder::Lane;
use crate::signature::{Purpose, Signature};
use crate::window::WindowMap;
use crate::{Call, Collective, DataType, Error, ErrorExt, Result, error};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};

impl Comm {
    /// Collective: fails, on all ranks alike, unless they ask for the same window.
    pub fn compare_windows(self: &Arc<Self>, count: usize, dtype: DataType) -> Result<()> {
        let mine = [count as u64, dtype.code().into()];
        let mut all = vec![[0u64; 2]; self.size()];
        let gather =
            Call::new(Collective::Allgather, mine.as_ptr().cast(), all.as_mut_ptr().cast(), 2, DataType::U64);
        // SAFETY: both buffers have those lengths, and outlive the call.
        unsafe { self.run(&gather, Purpose::Window) }?;
        let Some(other) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
        let describe = |[count, code]: [u64; 2]| format!("{count} {}", DataType::from_code(code as u32));
        let (first, second, number) = (describe(all[0]), describe(all[other]), self.completed()?);
        let error =
            error!(Mismatch, "window #{number}: len is {first} on rank 0 but {second} on rank {other}");
        Err(self.fail(error.blaming(other)))
    }
}

/// One rank's handle of a window. Offsets and lengths are in elements.
pub struct Window {
    pub comm: Arc<Comm>,
    map: Arc<WindowMap>,
    width: usize,
    /// This rank's place among those of the host.
    index: usize,
    /// For each of those, how many of its signals a wait has taken.
    taken: Box<[AtomicU64]>,
}

impl Window {
    /// `map` has a part for each rank of this host, of whole elements that are `width` bytes wide.
    pub fn new(comm: Arc<Comm>, map: WindowMap, width: usize) -> Result<Self> {
        let rank = comm.rank;
        let index =
            map.index_of(rank).ok_or_else(|| error!(Startup, "the window has no part for rank {rank}"))?;
        let taken = comm.topology.neighbours(rank).iter().map(|_| AtomicU64::new(0)).collect();
        let window = Self { comm, map: Arc::new(map), width: width.max(1), index, taken };
        window.comm.windows.insert(window.address(rank, 0, 0)?, window.map.clone());
        Ok(window)
    }

    /// The elements in each rank's part.
    pub fn count(&self) -> usize {
        self.map.bytes / self.width
    }

    /// Fails once the communicator has failed or been dropped.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.comm.check()?;
        if self.comm.has_left.load(Relaxed) {
            return Err(error!(InvalidUsage, "the window's communicator has been dropped"));
        }
        Ok(())
    }

    #[inline]
    fn index_of(&self, peer: usize) -> Result<usize> {
        self.map.index_of(peer).ok_or_else(|| self.out_of_reach(peer))
    }

    #[cold]
    fn out_of_reach(&self, peer: usize) -> Error {
        let (rank, size) = (self.comm.rank, self.comm.size());
        if peer >= size {
            return error!(InvalidArgument, "peer is {peer}, but the ranks are 0 to {}", size - 1);
        }
        let who = self.comm.membership.identity(peer);
        error!(
            Unsupported,
            "rank {peer} ({who}) shares no memory with rank {rank}, and one-sided calls reach only the ranks of one \
             host; use send and recv"
        )
        .blaming(peer)
    }

    /// Where `count` elements at `offset` in the part of `peer` are mapped.
    #[inline]
    pub fn address(&self, peer: usize, offset: usize, count: usize) -> Result<NonNull<u8>> {
        self.comm.check_owned()?;
        self.index_of(peer)?;
        let bytes = |elements: usize| elements.saturating_mul(self.width);
        self.map.address(peer, bytes(offset), bytes(count)).ok_or_else(|| {
            error!(
                InvalidArgument,
                "{count} elements at offset {offset} do not fit a window of {}",
                self.count()
            )
        })
    }

    /// A rank's own part outlasts the communicator, so that it can recover its data.
    #[inline]
    fn reach(&self, peer: usize, offset: usize, count: usize) -> Result<*mut u8> {
        if peer != self.comm.rank {
            self.check()?;
        }
        self.address(peer, offset, count).map(NonNull::as_ptr)
    }

    /// # Safety
    /// `source` has `count` elements.
    pub unsafe fn put(&self, source: *const u8, count: usize, peer: usize, offset: usize) -> Result<()> {
        let target = self.reach(peer, offset, count).map_err(|error| error.within("put"))?;
        // SAFETY: both ends have that many elements.
        unsafe { copy_shared(source, target, count * self.width) };
        Ok(())
    }

    /// # Safety
    /// `target` has room for `count` elements.
    pub unsafe fn get(&self, target: *mut u8, count: usize, peer: usize, offset: usize) -> Result<()> {
        let source = self.reach(peer, offset, count).map_err(|error| error.within("get"))?;
        // SAFETY: both ends have that many elements.
        unsafe { copy_shared(source, target, count * self.width) };
        Ok(())
    }

    /// Lets one wait of `peer` end, which then sees all that this thread has written.
    pub fn signal(&self, peer: usize) -> Result<()> {
        self.check()?;
        let to = self.index_of(peer).map_err(|error| error.within("signal"))?;
        self.map.signals(self.index, to).fetch_add(1, Release);
        before_waking();
        if let Some(theirs) = self.comm.membership.flight_recorder(peer) {
            theirs.flags.sleepers.wake(self.map.eventcount(to));
        }
        Ok(())
    }

    #[inline]
    fn take_signal(&self, from: usize) -> bool {
        let sent = self.map.signals(from, self.index).load(Acquire);
        self.taken[from].fetch_update(Relaxed, Relaxed, |taken| (taken < sent).then_some(taken + 1)).is_ok()
    }

    /// Takes a signal of `peer`, if there is one. It fails if none can come any more.
    pub fn test(&self, peer: usize) -> Result<bool> {
        self.check()?;
        let from = self.index_of(peer).map_err(|error| error.within("test"))?;
        if self.take_signal(from) {
            return Ok(true);
        }
        match self.loss(peer, from) {
            // Its last signal may have come just before it went.
            Some(_) if self.take_signal(from) => Ok(true),
            Some(error) => Err(self.comm.fail(error.within(self.signature(peer).with_tag(self.map.id)))),
            None => Ok(false),
        }
    }

    /// Why `peer` will send no more signals, if it will not.
    fn loss(&self, peer: usize, from: usize) -> Option<Error> {
        if !self.comm.membership.is_alive(peer) {
            return Some(super::diagnosis::lost(&self.comm, peer));
        }
        (self.map.freed(from).load(Acquire) != 0).then(|| {
            let who = self.comm.membership.identity(peer);
            error!(RankLost, "rank {peer} ({who}) has freed the window").blaming(peer)
        })
    }

    /// Waits for a signal of `peer`, and takes it.
    pub fn wait(&self, peer: usize) -> Result<()> {
        let comm = &*self.comm;
        self.check().and(comm.check_reentry())?;
        let from = self.index_of(peer).map_err(|error| error.within("wait"))?;
        let (mut waiter, mut watchdog) = (Waiter::default(), Watchdog::new(Lane::PointToPoint));
        let mut has_come = || {
            if waiter.is_spinning() {
                if self.take_signal(from) {
                    return Ok(true);
                }
            } else if self.test(peer)? {
                return Ok(true);
            } else {
                let awaited = || vec![(self.signature(peer), self.map.id, Some(peer))];
                watchdog.inspect_transfers(comm, 0, awaited).map_err(|error| comm.fail(error))?;
            }
            waiter.pause(comm, PollStatus::Stuck);
            Ok(false)
        };
        let result = loop {
            match has_come() {
                Ok(false) => {}
                ended => break ended.map(drop),
            }
        };
        watchdog.reset(comm);
        result
    }

    /// How a wait appears in the flight recorder.
    fn signature(&self, peer: usize) -> Signature {
        Signature::new(&Call::recv(ptr::null_mut(), 0, DataType::U8, peer, 0), Purpose::Window)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // A forked child has none of the memory.
        if self.comm.check_owned().is_ok() {
            self.map.freed(self.index).store(1, SeqCst);
            self.comm.windows.remove_freed(self.comm.rank);
        }
    }
}

/// Copies memory that other threads and processes may write meanwhile, which leaves some bytes old and some new.
/// The compiler must not see the copy, or it would assume that there is no such race.
///
/// # Safety
/// Both ends have that many bytes. They may overlap.
unsafe fn copy_shared(source: *const u8, target: *mut u8, bytes: usize) {
    static MEMMOVE: unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void =
        libc::memmove;
    if bytes > 0 {
        // SAFETY: by the caller's promise.
        unsafe { ptr::read_volatile(&MEMMOVE)(target.cast(), source.cast(), bytes) };
    }
}
