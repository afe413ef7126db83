//! A client of PMIx, through the launcher's own `libpmix`, loaded at run time.
//!
//! The library counts its users, so the program's own Open MPI can start before or after a session.

use super::variables::Variables;
use crate::bootstrap::{connect::Waiter, kvs::Kvs};
use crate::process::ancestors;
use ccl_core::{Result, error};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

const SONAME: &str = "libpmix.so.2";
const PEER: &str = "the launcher through PMIx";

const SUCCESS: c_int = 0;
const NOT_FOUND: c_int = -46;
const DONE_AT_ONCE: c_int = -157;
const ALL_RANKS: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    string: *const c_char,
    whole: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// `pmix_pdata_t`
#[repr(C)]
struct Published {
    publisher: Proc,
    key: [u8; 512],
    value: Value,
}

type Finalize = unsafe extern "C" fn(*const Info, usize) -> c_int;
type Callback = extern "C" fn(c_int, *mut c_void);

pub struct Pmix {
    me: Proc,
    /// Open MPI publishes names at once. Slurm needs a fence, which hides who is late.
    publishes: bool,
    published: Option<CString>,
    /// Whether this has a `PMIx_Init` to balance.
    connected: bool,
    finalize: Finalize,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize, Callback, *mut c_void) -> c_int,
    get: unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    publish: unsafe extern "C" fn(*const Info, usize) -> c_int,
    unpublish: unsafe extern "C" fn(*const *const c_char, *const Info, usize) -> c_int,
    lookup: unsafe extern "C" fn(*mut Published, usize, *const Info, usize) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

static SESSIONS: AtomicU64 = AtomicU64::new(0);
/// The process that keeps a connection until it exits, and how it then ends it.
static KEPT: OnceLock<(u32, Finalize)> = OnceLock::new();

impl Kvs for Pmix {
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>> {
        let session = SESSIONS.fetch_add(1, Ordering::Relaxed);
        let job = CStr::from_bytes_until_nul(&self.me.namespace).unwrap_or_default().to_string_lossy();
        let key = CString::new(format!("ccl-rs.{session}.{job}")).unwrap_or_default();
        let root_id = root_id.and_then(|root_id| CString::new(root_id).ok());
        let value =
            root_id.as_ref().map(|root_id| Value { kind: STRING, data: Data { string: root_id.as_ptr() } });
        let posted = if self.publishes {
            if let Some(value) = value {
                // SAFETY: one valid entry, which the library copies.
                self.check("Publish", unsafe {
                    (self.publish)(&Info { key: padded(&key), flags: 0, value }, 1)
                })?;
                self.published = Some(key.clone());
            }
            waiter.poll(PEER, |_| self.lookup(&key))?
        } else {
            if let Some(value) = value {
                // SAFETY: a valid key and value, which the library copies.
                self.check("Put", unsafe { (self.put)(GLOBAL_SCOPE, key.as_ptr(), &value) })?;
            }
            // SAFETY: the client is connected.
            self.check("Commit", unsafe { (self.commit)() })?;
            waiter.missing.clear();
            self.fence(waiter)?;
            self.get(0, &key)?
        };
        if posted.kind != STRING {
            return Err(error!(Startup, "{PEER} does not hold what rank 0 wrote"));
        }
        // SAFETY: the kind says that this is a string, which the library allocated for us with `malloc`.
        unsafe {
            let text = CStr::from_ptr(posted.data.string).to_bytes().to_vec();
            libc::free(posted.data.string.cast_mut().cast());
            Ok(text)
        }
    }
}

impl Pmix {
    pub(super) fn connect(variables: Variables) -> Result<Self> {
        if KEPT.get().is_some_and(|(pid, _)| *pid != std::process::id()) {
            return Err(error!(InvalidUsage, "a forked child cannot use its parent's PMIx connection"));
        }
        // Before PMIx 5, a process that connects a second time loses the job's data. With PMIx 5, Open MPI cannot
        // start in a process that is connected.
        let major = variables
            .0
            .get("PMIX_VERSION")
            .and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        let keep = major.is_none_or(|major| major < 5);
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        let library = LIBRARY.get_or_init(load).as_ref().map_err(Clone::clone)?;
        // SAFETY: each field has the signature that pmix.h declares, and the library is never unloaded.
        unsafe {
            let init: unsafe extern "C" fn(*mut Proc, *const Info, usize) -> c_int =
                symbol(library, "PMIx_Init")?;
            let mut client = Self {
                me: Proc { namespace: [0; 256], rank: 0 },
                publishes: variables.has("OMPI_COMM_WORLD_SIZE"),
                published: None,
                connected: false,
                finalize: symbol(library, "PMIx_Finalize")?,
                put: symbol(library, "PMIx_Put")?,
                commit: symbol(library, "PMIx_Commit")?,
                fence: symbol(library, "PMIx_Fence_nb")?,
                get: symbol(library, "PMIx_Get")?,
                publish: symbol(library, "PMIx_Publish")?,
                unpublish: symbol(library, "PMIx_Unpublish")?,
                lookup: symbol(library, "PMIx_Lookup")?,
                describe: symbol(library, "PMIx_Error_string")?,
            };
            let status = init(&mut client.me, ptr::null(), 0);
            client.check("Init", status)?;
            client.connected = !(keep && KEPT.set((std::process::id(), client.finalize)).is_ok());
            if !client.connected {
                libc::atexit(finalize);
            }
            Ok(client)
        }
    }

    /// This process's rank, and the world size.
    pub fn rank_and_size(&self) -> Result<(usize, usize)> {
        match self.get(ALL_RANKS, c"pmix.job.size")? {
            // SAFETY: the kind tells which field is set.
            Value { kind: UINT32, data } => Ok((self.me.rank as usize, unsafe { data.number } as usize)),
            _ => Err(error!(Startup, "{PEER} gave no job size")),
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let cause = unsafe { CStr::from_ptr((self.describe)(status)) };
        Err(error!(Startup, "PMIx_{call} failed: {}", cause.to_string_lossy()))
    }

    fn get(&self, rank: u32, key: &CStr) -> Result<Value> {
        let mut found = ptr::null_mut();
        // SAFETY: the arguments are valid, and on success `found` is a value from `malloc` that is ours.
        unsafe {
            self.check(
                "Get",
                (self.get)(&Proc { rank, ..self.me }, key.as_ptr(), ptr::null(), 0, &mut found),
            )?;
            let value = found.read();
            libc::free(found.cast());
            Ok(value)
        }
    }

    fn lookup(&self, key: &CStr) -> Result<Option<Value>> {
        let value = Value { kind: 0, data: Data { whole: [0; 3] } };
        let mut entry = Published { publisher: self.me, key: padded(key), value };
        // SAFETY: one valid entry, which the library fills.
        match unsafe { (self.lookup)(&mut entry, 1, ptr::null(), 0) } {
            NOT_FOUND => Ok(None),
            status => {
                self.check("Lookup", status).map(|()| Some(entry.value).filter(|value| value.kind != 0))
            }
        }
    }

    fn fence(&self, waiter: &mut Waiter) -> Result<()> {
        /// All that the library may touch until it calls back, which can be after the wait was given up.
        struct Fence(Info, OnceLock<c_int>);
        extern "C" fn done(status: c_int, fence: *mut c_void) {
            // SAFETY: this is the reference that was given away below, and it comes back once.
            let _ = unsafe { Arc::from_raw(fence.cast::<Fence>()) }.1.set(status);
        }
        // SAFETY: the value in it is a flag, which nobody writes.
        unsafe impl Send for Fence {}
        // SAFETY: as above.
        unsafe impl Sync for Fence {}
        let collect = Info {
            key: padded(c"pmix.collect"),
            flags: 0,
            value: Value { kind: BOOL, data: Data { flag: true } },
        };
        let fence = Arc::new(Fence(collect, OnceLock::new()));
        let lent = Arc::into_raw(fence.clone()).cast_mut().cast();
        // SAFETY: no list of processes means the whole job, and `lent` keeps the directive alive.
        match unsafe { (self.fence)(ptr::null(), 0, &fence.0, 1, done, lent) } {
            SUCCESS => {}
            DONE_AT_ONCE => done(SUCCESS, lent),
            refused => done(refused, lent),
        }
        self.check("Fence", waiter.poll(PEER, |_| Ok(fence.1.get().copied()))?)
    }
}

impl Drop for Pmix {
    fn drop(&mut self) {
        if let Some(key) = &self.published {
            // SAFETY: a list of keys that ends in null. The rank's next program may use the same key.
            unsafe { (self.unpublish)([key.as_ptr(), ptr::null()].as_ptr(), ptr::null(), 0) };
        }
        if self.connected {
            // SAFETY: it balances the one `PMIx_Init`.
            unsafe { (self.finalize)(ptr::null(), 0) };
        }
    }
}

/// `mpirun` fails the job when a rank that is connected exits without this.
extern "C" fn finalize() {
    if let Some((_, finalize)) = KEPT.get().filter(|(pid, _)| *pid == std::process::id()) {
        // SAFETY: it balances the first `PMIx_Init`.
        unsafe { finalize(ptr::null(), 0) };
    }
}

fn padded(key: &CStr) -> [u8; 512] {
    // A key has a namespace of at most 255 bytes and a short prefix, so a zero always ends it.
    std::array::from_fn(|at| key.to_bytes().get(at).copied().unwrap_or(0))
}

/// The copy that the program has loaded, else the one that the launcher runs on, else the system's.
fn load() -> Result<Library> {
    // SAFETY: libpmix does nothing when it is loaded but set itself up.
    let open = |name: &str, flags| unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL | flags) };
    let library =
        open(SONAME, libc::RTLD_NOLOAD).or_else(|_| open(launchers_copy().as_deref().unwrap_or(SONAME), 0));
    library.map_err(|cause| {
        error!(Startup, "cannot load {SONAME}: {cause}; install PMIx, or add its folder to LD_LIBRARY_PATH")
    })
}

/// Open MPI usually brings its own, off the library path. Scripts may stand between it and this process.
fn launchers_copy() -> Option<String> {
    ancestors().find_map(|pid| {
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        paths
            .find(|path| path.contains("/libpmix.so.") && std::path::Path::new(path).exists())
            .map(str::to_owned)
    })
}

/// # Safety
/// `T` is the type of the function `name`.
unsafe fn symbol<T: Copy>(library: &Library, name: &str) -> Result<T> {
    // SAFETY: the caller's promise.
    let symbol = unsafe { library.get::<T>(name.as_bytes()) };
    symbol.map(|symbol| *symbol).map_err(|cause| error!(Startup, "{SONAME} has no {name}: {cause}"))
}
