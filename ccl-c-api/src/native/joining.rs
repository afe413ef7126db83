//! The ways in which ranks first come together.

use super::{attempt, ccl_rs_comm, ccl_rs_status};
use crate::{
    arguments::{array, natural, non_null, required, sized, text},
    dispatch::adopt,
};
use ccl::{Communicator, Options, Result, Store, UniqueId, internal};
use ccl_core::{Settings, error, settings::parse};
use std::{
    ffi::{CString, c_char, c_int, c_void},
    ptr,
    sync::Arc,
};

/// Settings for one communicator and those made from it. Start from CCL_RS_OPTIONS_INIT.
#[repr(C)]
pub struct ccl_rs_options {
    /// sizeof(ccl_rs_options), by which later versions can add fields.
    pub size: usize,
    /// NULL, or "CCL_NAME=value" strings and then NULL. They override the environment.
    pub settings: *const *const c_char,
    /// The same, but these yield to the environment.
    pub defaults: *const *const c_char,
}

/// A key-value store that all ranks reach. Give each communicator a store, or a key prefix, of its own.
/// The functions return 0, or else fail the start-up. They are called only during ccl_rs_init_with_store.
#[repr(C)]
pub struct ccl_rs_store {
    /// sizeof(ccl_rs_store).
    pub size: usize,
    /// Passed to the functions.
    pub context: *mut c_void,
    /// Makes the value visible to all ranks.
    pub set: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            key: *const c_char,
            value: *const c_void,
            length: usize,
        ) -> c_int,
    >,
    /// Copies the value, of at most capacity bytes, and sets *length. If there is none yet it waits, or leaves
    /// *length at 0.
    pub get: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            key: *const c_char,
            value: *mut c_void,
            capacity: usize,
            length: *mut usize,
        ) -> c_int,
    >,
}

/// Names a meeting place. Send its bytes to the ranks by any means. It holds the job's key: keep it out of logs.
#[repr(C)]
pub struct ccl_rs_unique_id {
    pub bytes: [u8; 128],
}

/// More than any value that start-up sets.
const STORE_VALUE_BYTES: usize = 4096;

/// # Safety
/// `given` is null or as its type describes.
unsafe fn read_options(given: *const ccl_rs_options) -> Result<Options> {
    let mut options = Options::new();
    if given.is_null() {
        return Ok(options);
    }
    // SAFETY: by the caller's promise.
    let given = unsafe { sized(given, "options") }?;
    for (list, yields) in [(given.settings, false), (given.defaults, true)] {
        // SAFETY: a list goes on until its NULL.
        let entries = (0..).map_while(|at| (!list.is_null()).then(|| unsafe { *list.add(at) }));
        for entry in entries.take_while(|entry| !entry.is_null()) {
            // SAFETY: an entry is a C string.
            let entry = unsafe { text(entry, "a setting") }?;
            let (name, value) =
                entry.split_once('=').ok_or_else(|| error!(Setting, "{entry:?} is not NAME=value"))?;
            options = if yields {
                internal::set_default(options, name.trim(), value)
            } else {
                options.set(name.trim(), value)
            };
        }
    }
    Ok(options)
}

/// `options` is valid, by the C caller's promise.
fn join(
    function: &str,
    options: *const ccl_rs_options,
    comm: Option<&mut *mut ccl_rs_comm>,
    meet: impl FnOnce(Options) -> Result<Communicator>,
) -> ccl_rs_status {
    attempt(function, || {
        let comm = required(comm, "comm")?;
        *comm = ptr::null_mut();
        // SAFETY: by the C caller's promise.
        *comm = adopt(meet(unsafe { read_options(options) }?)?, Default::default())?;
        Ok(())
    })
}

struct CallersStore(&'static ccl_rs_store);

// SAFETY: the store is called only by the thread that joins.
unsafe impl Send for CallersStore {}
// SAFETY: as above.
unsafe impl Sync for CallersStore {}

impl CallersStore {
    fn call(function: &str, key: &str, call: impl FnOnce(*const c_char) -> c_int) -> Result<()> {
        match call(CString::new(key).unwrap_or_default().as_ptr()) {
            0 => Ok(()),
            code => Err(error!(Startup, "the store's {function} returned {code} for the key {key}")),
        }
    }
}

impl Store for CallersStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let set = required(self.0.set, "store->set")?;
        // SAFETY: the function takes these arguments, by the C caller's promise.
        Self::call("set", key, |key| unsafe { set(self.0.context, key, value.as_ptr().cast(), value.len()) })
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let (get, mut room, mut length) = (required(self.0.get, "store->get")?, [0u8; STORE_VALUE_BYTES], 0);
        // SAFETY: as in `set`.
        Self::call("get", key, |key| unsafe {
            get(self.0.context, key, room.as_mut_ptr().cast(), room.len(), &mut length)
        })?;
        let value = room.get(..length).ok_or_else(|| {
            error!(Startup, "the store gave {length} bytes for the key {key}, more than were set")
        })?;
        Ok((length > 0).then(|| value.to_vec()))
    }
}

/// Joins the job of whatever launched this process. Without a launcher, that is a job of one rank.
/// Here and below, options may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_init(
    options: *const ccl_rs_options,
    comm: Option<&mut *mut ccl_rs_comm>,
) -> ccl_rs_status {
    join("ccl_rs_init", options, comm, |options| options.init())
}

/// Makes all size ranks of a communicator in this process, into comms[0] to comms[size - 1].
/// Give each to a thread, or drive them from one thread with requests or groups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_init_local(
    size: c_int,
    options: *const ccl_rs_options,
    comms: *mut *mut ccl_rs_comm,
) -> ccl_rs_status {
    attempt("ccl_rs_init_local", || {
        let comms = non_null(comms, "comms")?;
        // SAFETY: by the C caller's promise.
        let ranks = unsafe { read_options(options) }?.local(natural(size, "size")?, Ok)?;
        for (rank, communicator) in ranks.into_iter().enumerate() {
            // SAFETY: `comms` has room for each rank.
            unsafe { comms.add(rank).write(adopt(communicator, Default::default())?) };
        }
        Ok(())
    })
}

/// Makes an id. This process need not be a rank, but has to live until the ranks have met.
#[unsafe(no_mangle)]
pub extern "C" fn ccl_rs_unique_id_create(id: Option<&mut ccl_rs_unique_id>) -> ccl_rs_status {
    attempt("ccl_rs_unique_id_create", || {
        let id = required(id, "id")?;
        id.bytes = UniqueId::new()?.to_bytes();
        Ok(())
    })
}

fn read_id(id: Option<&ccl_rs_unique_id>) -> Result<UniqueId> {
    UniqueId::from_bytes(&required(id, "id")?.bytes)
}

/// Meets the other ranks at id, and returns once all have come. This is also how a newcomer joins
/// ccl_rs_comm_grow, or ccl_rs_comm_repair with an id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_init_with_id(
    id: Option<&ccl_rs_unique_id>,
    rank: c_int,
    size: c_int,
    options: *const ccl_rs_options,
    comm: Option<&mut *mut ccl_rs_comm>,
) -> ccl_rs_status {
    join("ccl_rs_init_with_id", options, comm, |options| {
        options.join_unique_id(&read_id(id)?, natural(rank, "rank")?, natural(size, "size")?)
    })
}

/// Meets the other ranks through the caller's store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_init_with_store(
    store: *const ccl_rs_store,
    rank: c_int,
    size: c_int,
    options: *const ccl_rs_options,
    comm: Option<&mut *mut ccl_rs_comm>,
) -> ccl_rs_status {
    join("ccl_rs_init_with_store", options, comm, |options| {
        // SAFETY: by the C caller's promise, and a store is not used once the ranks have met.
        let store = unsafe { sized(store, "store") }?;
        required(store.set, "store->set").and(required(store.get, "store->get"))?;
        options.join_store(Arc::new(CallersStore(store)), natural(rank, "rank")?, natural(size, "size")?)
    })
}

/// Meets the other ranks at address, "host:port", where rank 0 listens. CCL_JOB_KEY keeps strangers out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_init_with_address(
    address: *const c_char,
    rank: c_int,
    size: c_int,
    options: *const ccl_rs_options,
    comm: Option<&mut *mut ccl_rs_comm>,
) -> ccl_rs_status {
    join("ccl_rs_init_with_address", options, comm, |options| {
        // SAFETY: it is a C string.
        let address = unsafe { text(address, "address") }?;
        options.join_address(&address, natural(rank, "rank")?, natural(size, "size")?)
    })
}

/// Collective over an MPI communicator, given as MPI_Comm_c2f(mpi_comm): makes one with the same ranks.
/// The MPI communicator is not used afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_init_with_mpi(
    fortran_handle: i32,
    options: *const ccl_rs_options,
    comm: Option<&mut *mut ccl_rs_comm>,
) -> ccl_rs_status {
    // SAFETY: the C caller passes a communicator's handle.
    join("ccl_rs_init_with_mpi", options, comm, |options| unsafe { options.join_mpi(fortran_handle) })
}

/// Leaves a value, of at most 1 MiB with its key, for all who hold id. The process that made id keeps it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_unique_id_set(
    id: Option<&ccl_rs_unique_id>,
    key: *const c_char,
    value: *const c_void,
    length: usize,
) -> ccl_rs_status {
    attempt("ccl_rs_unique_id_set", || {
        // SAFETY: the key is a C string, and the value has that length.
        let (key, value) = unsafe { (text(key, "key")?, array(value.cast(), length, "value")?) };
        internal::note(&read_id(id)?, &key, Some(value)).map(drop)
    })
}

/// Copies at most capacity bytes of the value under key. *length is its whole length, or 0 if there is none yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_unique_id_get(
    id: Option<&ccl_rs_unique_id>,
    key: *const c_char,
    value: *mut c_void,
    capacity: usize,
    length: Option<&mut usize>,
) -> ccl_rs_status {
    attempt("ccl_rs_unique_id_get", || {
        let length = required(length, "length")?;
        // SAFETY: the key is a C string.
        let found = internal::note(&read_id(id)?, &unsafe { text(key, "key") }?, None)?;
        if capacity > 0 {
            let room = non_null(value, "value")?;
            // SAFETY: there is room for `capacity` bytes.
            unsafe { found.as_ptr().copy_to(room.cast(), found.len().min(capacity)) };
        }
        *length = found.len();
        Ok(())
    })
}

/// For a wrapper: sets *on to 1 or 0 by a variable such as "CCL_OP_SYNC", read as the library reads its switches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ccl_rs_read_switch(
    variable: *const c_char,
    on: Option<&mut c_int>,
) -> ccl_rs_status {
    attempt("ccl_rs_read_switch", || {
        // SAFETY: it is a C string.
        let variable = unsafe { text(variable, "variable") }?;
        *required(on, "on")? = Settings::global()?.environment.read(&variable, "0", parse::switch)?.into();
        Ok(())
    })
}
