//! The way of a call from any C face: run at once, started, or kept for the end of the thread's group.

use crate::{
    comm_state::State,
    handles::{OwnerRef, Ref, Table},
};
use ccl::{
    Communicator, Error, Result,
    raw::{self, Call, Collective, On},
};
use ccl_core::error;
use std::{
    any::Any,
    cell::RefCell,
    collections::{BTreeMap, btree_map::Entry},
    ptr,
    rc::Rc,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// What a communicator's handle stands for.
pub struct Comm {
    pub communicator: Communicator,
    pub state: State,
}

/// What a request's handle stands for. It is empty until the group that holds its call has ended.
pub type Started = OnceLock<Result<raw::Request>>;

pub static COMMS: Table<Comm> = Table::new("communicator", 0xCC);
pub static REQUESTS: Table<Started> = Table::new("request", 0xCD);

/// A handle, as the pointer to an incomplete type that C sees.
pub fn pointer<T>(handle: u64) -> *mut T {
    ptr::without_provenance_mut(handle as usize)
}

#[inline]
pub fn handle<T>(pointer: *const T) -> u64 {
    pointer.addr() as u64
}

pub fn adopt<T>(communicator: Communicator, state: State) -> Result<*mut T> {
    COMMS.insert(Comm { communicator, state }).map(pointer)
}

/// Who sees a grouped call end.
enum Ending {
    GroupEnd,
    Request(Ref<Started>),
    Queue,
}

#[derive(Default)]
struct OpenGroup {
    depth: usize,
    calls: raw::Group,
    /// One for each accepted call.
    endings: Vec<Ending>,
    /// By handle. They may be destroyed before the group ends.
    comms: BTreeMap<u64, Ref<Comm>>,
    /// Our copies of its calls' queues, whose originals may be destroyed too.
    queues: Vec<Box<dyn Any>>,
}

/// Reports a thread that ends inside a group.
#[derive(Default)]
struct ThreadGroup(RefCell<OpenGroup>);

impl Drop for ThreadGroup {
    fn drop(&mut self) {
        let group = self.0.get_mut();
        if group.depth > 0 {
            THREAD_STATES.fetch_sub(1, Relaxed);
            ccl_core::log!(
                Error,
                "a thread ended inside a group, whose {} calls never ran",
                group.endings.len()
            );
        }
    }
}

thread_local!(static GROUP: ThreadGroup = ThreadGroup::default());

thread_local!(static MATCH_ID: MatchId = MatchId::default());

#[derive(Default)]
struct MatchId(RefCell<Option<Rc<str>>>);

impl MatchId {
    fn set(&self, id: Option<Rc<str>>) {
        THREAD_STATES.fetch_add(id.is_some().into(), Relaxed);
        THREAD_STATES.fetch_sub(self.0.replace(id).is_some().into(), Relaxed);
    }
}

impl Drop for MatchId {
    fn drop(&mut self) {
        self.set(None);
    }
}

/// Has this thread's collectives carry `id`, from now on.
pub fn set_match_id(id: Option<&str>) -> Result<()> {
    let set = MATCH_ID.try_with(|current| current.set(id.map(Rc::from)));
    set.or_else(|_| {
        id.map_or(Ok(()), |_| Err(error!(InvalidUsage, "a thread that is ending cannot set a match id")))
    })
}

pub fn match_id() -> Option<Rc<str>> {
    if THREAD_STATES.load(Relaxed) == 0 {
        return None;
    }
    MATCH_ID.try_with(|current| current.0.borrow().clone()).ok()?
}

/// Open groups and match ids, of all threads.
/// While there are none, calls skip the look at a thread-local variable, which is a function call in a shared library.
static THREAD_STATES: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub fn in_group() -> bool {
    THREAD_STATES.load(Relaxed) > 0 && with_group(|group| Ok(group.depth > 0)).unwrap_or(false)
}

pub fn group_depth() -> usize {
    with_group(|group| Ok(group.depth)).unwrap_or(0)
}

fn with_group<T>(action: impl FnOnce(&mut OpenGroup) -> Result<T>) -> Result<T> {
    GROUP
        .try_with(|group| action(&mut group.0.borrow_mut()))
        .unwrap_or_else(|_| Err(error!(InvalidUsage, "a thread that is ending cannot use groups")))
}

/// The communicator, for the short way: a blocking call that needs no lock, thread-local variable or count.
/// Whatever that way declines, a bad argument too, starts again the general way.
#[inline(always)]
pub fn borrow(handle: u64) -> Option<OwnerRef<Comm>> {
    if THREAD_STATES.load(Relaxed) > 0 { None } else { COMMS.borrow(handle) }
}

/// Runs `call` to its end, or keeps it if a group is open.
///
/// # Safety
/// The call's buffers are valid until it has ended.
pub unsafe fn run(comm: &Ref<Comm>, call: &Call) -> Result<()> {
    if in_group() {
        // SAFETY: by the caller's promise.
        return unsafe { keep(comm, call, None, Ending::GroupEnd) };
    }
    // SAFETY: by the caller's promise.
    unsafe { comm.communicator.run(call) }.map(drop)
}

/// Puts `call` on a device's queue, or keeps it if a group is open. Nothing waits for it.
///
/// # Safety
/// As for [`Communicator::start_on`].
pub unsafe fn enqueue(comm: &Ref<Comm>, call: &Call, on: &On) -> Result<()> {
    // SAFETY: by the caller's promise.
    unsafe {
        if in_group() {
            keep(comm, call, Some(on), Ending::Queue)
        } else {
            comm.communicator.start_on(call, on).map(drop)
        }
    }
}

/// Keeps the queue of a call that waits for the end of its group.
pub fn keep_queue(queue: impl Any) -> Result<()> {
    // Outside a group the thread's variables may be gone, as in the destructor of a C++ static.
    if !in_group() {
        return Ok(());
    }
    with_group(|group| {
        group.queues.push(Box::new(queue));
        Ok(())
    })
}

/// Starts `call`, or keeps it if a group is open, and gives its request's handle.
///
/// # Safety
/// As for [`run`], or with `on` as for [`enqueue`].
pub unsafe fn start(comm: &Ref<Comm>, call: &Call, on: Option<&On>) -> Result<u64> {
    let handle = REQUESTS.insert(OnceLock::new()).map_err(|error| refuse(comm, call.collective, error))?;
    let request = REQUESTS.get(handle)?;
    let bind = |started| drop(request.set(Ok(started)));
    // SAFETY: by the caller's promise.
    let started = unsafe {
        match on {
            _ if in_group() => keep(comm, call, on, Ending::Request(REQUESTS.get(handle)?)),
            Some(on) => comm.communicator.start_on(call, on).map(bind),
            None => comm.communicator.start(call).map(bind),
        }
    };
    started.map(|()| handle).inspect_err(|_| drop(REQUESTS.remove(handle)))
}

#[inline(never)]
unsafe fn keep(comm: &Ref<Comm>, call: &Call, on: Option<&On>, ending: Ending) -> Result<()> {
    with_group(|group| {
        group.hold(comm)?;
        let added = match on {
            // SAFETY: promised to the caller.
            Some(on) => unsafe { group.calls.add_on(&comm.communicator, call, on) },
            None => group.calls.add(&comm.communicator, call),
        };
        added.map(|()| group.endings.push(ending))
    })
}

/// Counts a call that could not be translated, so that the ranks stay in step.
#[cold]
pub fn refuse(comm: &Ref<Comm>, collective: Collective, error: Error) -> Error {
    if !in_group() {
        return comm.communicator.refuse(collective, error);
    }
    let refused = with_group(|group| {
        group.hold(comm)?;
        Ok(group.calls.refuse(&comm.communicator, collective, error))
    });
    refused.unwrap_or_else(|error| error)
}

/// Keeps the calls of this thread's open group from starting, if it has one.
#[cfg(feature = "nccl")]
pub fn fail_group(error: &Error) {
    if in_group() {
        let _ = with_group(|group| {
            group.calls.fail(error.clone());
            Ok(())
        });
    }
}

impl OpenGroup {
    fn hold(&mut self, comm: &Ref<Comm>) -> Result<()> {
        if let Entry::Vacant(place) = self.comms.entry(comm.handle()) {
            place.insert(COMMS.get(comm.handle()).inspect_err(|error| self.calls.fail(error.clone()))?);
        }
        Ok(())
    }
}

pub fn start_group() -> Result<()> {
    with_group(|group| {
        THREAD_STATES.fetch_add(usize::from(group.depth == 0), Relaxed);
        group.depth += 1;
        Ok(())
    })
}

/// The outermost end starts the calls, and waits for host calls without a request. It gives the first error.
/// If `is_synchronous`, it waits for the device calls too.
pub fn end_group(is_synchronous: bool) -> Result<()> {
    let ended = with_group(|group| {
        let unbalanced = || error!(InvalidUsage, "unbalanced group: this thread has none open");
        group.depth = group.depth.checked_sub(1).ok_or_else(unbalanced)?;
        Ok((group.depth == 0).then(|| std::mem::take(group)))
    })?;
    let Some(group) = ended else { return Ok(()) };
    THREAD_STATES.fetch_sub(1, Relaxed);
    if group.endings.iter().all(|ending| matches!(ending, Ending::GroupEnd)) && !is_synchronous {
        // SAFETY: promised to `run`.
        return unsafe { group.calls.run() };
    }
    let mut outcome = group.calls.check();
    // SAFETY: promised to `run` and `start`.
    let started = unsafe { group.calls.start() };

    for (started, ending) in started.into_iter().zip(group.endings) {
        match ending {
            Ending::GroupEnd => outcome = outcome.and(started.and_then(|request| request.wait()).map(drop)),
            Ending::Request(request) => drop(request.set(started)),
            Ending::Queue => outcome = outcome.and(started.map(drop)),
        }
    }
    for comm in group.comms.values().filter(|_| is_synchronous) {
        outcome = outcome.and(ccl::internal::finish_queued(&comm.communicator));
    }
    outcome
}
