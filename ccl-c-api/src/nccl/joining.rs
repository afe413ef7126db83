//! The calls that make communicators.

use super::{
    boundary::{FACE, Progress, attempt, attempt_async, ncclResult_t},
    comm::{Gpu, NcclComm, ncclComm_t},
    ending, environment, task,
};
use crate::{
    arguments::{array, natural, non_null, required},
    translation::communicator::{devices, options, split_arguments},
};
use ccl::{Communicator, Result, UniqueId, device::Backend, internal};
use ccl_core::error;
use std::{ffi::c_int, ptr, sync::Arc};

const MAGIC: u32 = 0xcafe_beef;
const UNDEFINED: c_int = c_int::MIN;
const SHRINK_ABORT: c_int = 1;

#[repr(C)]
struct ncclUniqueId([u8; UniqueId::BYTES]);

/// How every version of it starts. The further fields tune NCCL's own kernels and networks.
#[repr(C)]
struct ncclConfig_t {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

/// `inherited` holds without a config.
fn is_blocking(config: Option<&ncclConfig_t>, inherited: bool) -> Result<bool> {
    let configured = match config {
        None => inherited,
        Some(ncclConfig_t { magic: MAGIC, blocking: 0, .. }) => false,
        Some(ncclConfig_t { magic: MAGIC, blocking: 1 | UNDEFINED, .. }) => true,
        Some(ncclConfig_t { magic: MAGIC, blocking, .. }) => {
            return Err(error!(InvalidArgument, "config->blocking is {blocking}, but must be 0 or 1"));
        }
        Some(_) => return Err(error!(InvalidArgument, "config does not start from NCCL_CONFIG_INITIALIZER")),
    };
    Ok(environment::read()?.is_blocking.unwrap_or(configured))
}

/// Writes a new handle to `place`, and starts the task that has `meet` make its communicator.
fn make(
    function: &'static str,
    parent: Option<&Arc<NcclComm>>,
    place: &mut ncclComm_t,
    config: Option<&ncclConfig_t>,
    meet: impl FnOnce() -> Result<Communicator> + Send + 'static,
) -> Result<Progress> {
    *place = ptr::null_mut();
    let is_blocking = is_blocking(config, parent.is_none_or(|parent| parent.is_blocking))?;
    let gpu = parent.map_or_else(Gpu::current, |parent| Ok(parent.gpu.clone()))?;
    let (comm, handle) = NcclComm::new(gpu, is_blocking)?;
    *place = handle;
    let comms = parent.into_iter().chain([&comm]).cloned().collect();
    let started = task::start(function, comms, move || comm.attach(meet().map_err(environment::explain)?));
    if started.is_err() && is_blocking {
        *place = ptr::null_mut();
        let _ = NcclComm::remove(handle);
    }
    started
}

fn join(
    function: &'static str,
    place: Option<&mut ncclComm_t>,
    (rank, size): (c_int, c_int),
    id: Option<&ncclUniqueId>,
    config: Option<&ncclConfig_t>,
) -> ncclResult_t {
    attempt_async(function, || {
        let (place, id) =
            (required(place, "comm")?, UniqueId::from_bytes(&required(id, "the unique id")?.0)?);
        let (rank, size) = (natural(rank, "rank")?, natural(size, "nranks")?);
        if rank >= size {
            return Err(error!(InvalidArgument, "rank is {rank}, but nranks is {size}"));
        }
        make(function, None, place, config, move || options().join_unique_id(&id, rank, size))
    })
}

fn new_id(id: Option<&mut ncclUniqueId>) -> Result<()> {
    environment::read()?;
    required(id, "uniqueId")?.0 = UniqueId::new().map_err(environment::explain)?.to_bytes();
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Option<&mut ncclUniqueId>) -> ncclResult_t {
    attempt("ncclGetUniqueId", || new_id(id))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetUniqueId(comm: ncclComm_t, id: Option<&mut ncclUniqueId>) -> ncclResult_t {
    attempt("ncclCommGetUniqueId", || NcclComm::get(comm).and_then(|_| new_id(id)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(
    comm: Option<&mut ncclComm_t>,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
) -> ncclResult_t {
    join("ncclCommInitRank", comm, (rank, size), Some(&id), None)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    comm: Option<&mut ncclComm_t>,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
    config: Option<&ncclConfig_t>,
) -> ncclResult_t {
    join("ncclCommInitRankConfig", comm, (rank, size), Some(&id), config)
}

/// All ranks meet at the first id. Only one rank of each host connects there, so that scales as it is.
#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankScalable(
    comm: Option<&mut ncclComm_t>,
    size: c_int,
    rank: c_int,
    id_count: c_int,
    first_id: Option<&ncclUniqueId>,
    config: Option<&ncclConfig_t>,
) -> ncclResult_t {
    join("ncclCommInitRankScalable", comm, (rank, size), first_id.filter(|_| id_count > 0), config)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(
    places: *mut ncclComm_t,
    size: c_int,
    list: *const c_int,
) -> ncclResult_t {
    attempt("ncclCommInitAll", || {
        let (places, size) = (non_null(places, "comm")?, natural(size, "ndev")?);
        // SAFETY: a list has an entry for each rank.
        let device_of = unsafe { devices(list, size) }?;
        let (is_blocking, count) = (is_blocking(None, true)?, Backend::Cuda.devices()?.len());
        let open = |ordinal| match ordinal < count {
            true => Ok(Gpu { ordinal, device: ccl_gpu::open(Backend::Cuda, ordinal)? }),
            false => {
                Err(error!(InvalidArgument, "there is no CUDA device {ordinal}: the process sees {count}"))
            }
        };
        let gpus: Vec<_> = (0..size).map(|rank| open(device_of(rank))).collect::<Result<_>>()?;
        let made = gpus.into_iter().map(|gpu| NcclComm::new(gpu, is_blocking));
        let (comms, handles): (Vec<_>, Vec<_>) = made.collect::<Result<_>>()?;
        if let Err(error) =
            options().local(size, |communicator| comms[communicator.rank()].attach(communicator))
        {
            handles.into_iter().flat_map(NcclComm::remove).for_each(|comm| comm.detach());
            return Err(error);
        }
        // SAFETY: there is a place for each rank.
        unsafe { places.copy_from(handles.as_ptr(), size) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    comm: ncclComm_t,
    color: c_int,
    key: c_int,
    place: Option<&mut ncclComm_t>,
    config: Option<&ncclConfig_t>,
) -> ncclResult_t {
    const FUNCTION: &str = "ncclCommSplit";
    attempt_async(FUNCTION, || {
        let parent = NcclComm::get(comm)?;
        let comm = parent.joined()?;
        let (place, color) = split_arguments(FACE, &comm, place, color)?;
        let split = move || comm.communicator.split(color, key.into());
        if color.is_none() {
            *place = ptr::null_mut();
            return task::start(FUNCTION, vec![Arc::clone(&parent)], move || split().map(drop));
        }
        make(FUNCTION, Some(&parent), place, config, move || required(split()?, "the new communicator"))
    })
}

/// The excluded ranks do not call this, and may be dead, stuck or well.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    comm: ncclComm_t,
    excluded: *const c_int,
    excluded_count: c_int,
    place: Option<&mut ncclComm_t>,
    config: Option<&ncclConfig_t>,
    flags: c_int,
) -> ncclResult_t {
    const FUNCTION: &str = "ncclCommShrink";
    attempt_async(FUNCTION, || {
        let (parent, place) = (NcclComm::get(comm)?, required(place, "newcomm")?);
        let comm = parent.joined()?;
        // SAFETY: the list has that many entries.
        let excluded =
            unsafe { array(excluded, natural(excluded_count, "excludeRanksCount")?, "excludeRanksList") }?;
        let members = remaining(&comm.communicator, excluded)?;
        if flags & SHRINK_ABORT != 0 || internal::core(&comm.communicator).check().is_err() {
            ending::revoke(&parent);
        }
        let repetition =
            *parent.shrinks.lock().entry(members.clone()).and_modify(|count| *count += 1).or_default();
        make(FUNCTION, Some(&parent), place, config, move || {
            internal::subset(&comm.communicator, &members, repetition)
        })
    })
}

fn remaining(comm: &Communicator, excluded: &[c_int]) -> Result<Vec<usize>> {
    let mut stays = vec![true; comm.size()];
    for &rank in excluded {
        let place = stays.get_mut(rank as usize).filter(|_| rank as usize != comm.rank());
        *place.ok_or_else(|| {
            error!(
                InvalidArgument,
                "excludeRanksList has {rank}, but takes only other ranks below {}",
                comm.size()
            )
        })? = false;
    }
    Ok((0..comm.size()).filter(|&rank| stays[rank]).collect())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGrow(
    comm: ncclComm_t,
    size: c_int,
    id: Option<&ncclUniqueId>,
    rank: c_int,
    place: Option<&mut ncclComm_t>,
    config: Option<&ncclConfig_t>,
) -> ncclResult_t {
    const FUNCTION: &str = "ncclCommGrow";
    if comm.is_null() {
        return join(FUNCTION, place, (rank, size), id, config);
    }
    attempt_async(FUNCTION, || {
        let (parent, place, size) =
            (NcclComm::get(comm)?, required(place, "newcomm")?, natural(size, "nRanks")?);
        if rank != -1 {
            return Err(error!(InvalidArgument, "rank is {rank}, but a member keeps its own, and passes -1"));
        }
        let (comm, id) = (parent.joined()?, id.map(|id| UniqueId::from_bytes(&id.0)).transpose()?);
        make(FUNCTION, Some(&parent), place, config, move || comm.communicator.grow(id.as_ref(), size))
    })
}
