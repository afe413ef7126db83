//! Loads libfabric, once, and keeps it from disturbing the process.

use super::{abi, fork};
use ccl_core::sync::{Mutex, MutexGuard};
use ccl_core::{Error, Result, Settings, error, fork::Generation};
use std::{
    ffi::{CStr, c_char, c_int, c_void},
    fmt::Display,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

/// The versions of the interface that this code can ask for, as `major << 16 | minor`.
const OLDEST: u32 = 1 << 16 | 9;
const NEWEST: u32 = DMABUF_VERSION;
/// The first in which memory can be registered as a dma-buf.
pub const DMABUF_VERSION: u32 = 1 << 16 | 20;

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const abi::Info,
    *mut *mut abi::Info,
) -> c_int;

pub struct Library {
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const abi::Info) -> *mut abi::Info,
    pub freeinfo: unsafe extern "C" fn(*mut abi::Info),
    pub fabric: unsafe extern "C" fn(*mut abi::FabricAttr, *mut *mut abi::Fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    /// Whether a fork leaves the caller's memory alone while it is registered.
    pub is_fork_safe: bool,
    version: u32,
    process: Generation,
}

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
static IN_USE: Mutex<()> = Mutex::new(());
/// The endpoints that have to be closed for their last messages to leave.
static CLOSED_AT_EXIT: Mutex<Vec<usize>> = Mutex::new(Vec::new());
static EXITING: AtomicBool = AtomicBool::new(false);

impl Library {
    pub fn get(settings: &Settings) -> Result<&'static Self> {
        let path = settings.ofi_library.as_deref().unwrap_or("libfabric.so.1");
        let library = LIBRARY.get_or_init(|| keeping_signal_handlers(|| Self::load(path)));
        match library {
            Ok(library) if library.process.is_inherited() => Err(error!(
                InvalidUsage,
                "libfabric cannot be used in the child of a fork once its parent has used it"
            )),
            _ => library.as_ref().map_err(Clone::clone),
        }
    }

    fn load(path: &str) -> Result<Self> {
        let missing = |cause| {
            error!(
                Unsupported,
                "cannot load libfabric ({cause}): install it (Debian: libfabric1; conda-forge: libfabric), \
                 and put its folder in LD_LIBRARY_PATH or its path in CCL_OFI_LIBRARY_PATH"
            )
        };
        // SAFETY: the types are those of rdma/fabric.h, and the library is never unloaded.
        let library = unsafe {
            let flags = libc::RTLD_LAZY | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
            let file = libloading::os::unix::Library::open(Some(path), flags).map_err(missing)?;
            Self {
                version: file.get::<unsafe extern "C" fn() -> u32>(b"fi_version\0").map_err(missing)?(),
                getinfo: *file.get(b"fi_getinfo\0").map_err(missing)?,
                dupinfo: *file.get(b"fi_dupinfo\0").map_err(missing)?,
                freeinfo: *file.get(b"fi_freeinfo\0").map_err(missing)?,
                fabric: *file.get(b"fi_fabric\0").map_err(missing)?,
                strerror: *file.get(b"fi_strerror\0").map_err(missing)?,
                is_fork_safe: fork::prepare(&file),
                process: Generation::current(),
            }
        };
        if library.version < OLDEST {
            return Err(error!(Unsupported, "{library} is too old: install 1.9 or later"));
        }
        // SAFETY: the handler is an ordinary function of this library.
        unsafe { libc::atexit(stop_calling) };
        Ok(library)
    }

    /// The version of the interface to ask for.
    pub fn interface(&self) -> u32 {
        self.version.min(NEWEST)
    }

    pub fn describe(&self, code: isize) -> String {
        // SAFETY: it takes any number, and gives a static string.
        unsafe { text((self.strerror)(code.unsigned_abs() as c_int)) }
    }

    pub fn failure(&self, code: isize, action: impl Display) -> Error {
        error!(System, "libfabric cannot {action}: {}", self.describe(code))
    }

    pub fn check(&self, code: c_int, action: impl Display) -> Result<()> {
        if code < 0 { Err(self.failure(code as isize, action)) } else { Ok(()) }
    }
}

impl Display for Library {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "libfabric {}.{}", self.version >> 16, self.version & 0xffff)
    }
}

/// The right to call libfabric, which ends when the process exits: its destructor unloads the providers.
pub fn enter() -> Result<MutexGuard<'static, ()>> {
    let guard = IN_USE.lock();
    if EXITING.load(Ordering::Relaxed) {
        return Err(error!(InvalidUsage, "libfabric cannot be used while the process exits"));
    }
    Ok(guard)
}

extern "C" fn stop_calling() {
    EXITING.store(true, Ordering::Relaxed);
    if !matches!(LIBRARY.get(), Some(Ok(library)) if !library.process.is_inherited()) {
        return;
    }
    // The holder may be this very thread, exiting from a signal handler.
    let deadline = Instant::now() + Duration::from_secs(1);
    while Instant::now() < deadline {
        if let Some(_inside) = IN_USE.try_lock() {
            for fid in CLOSED_AT_EXIT.lock().drain(..).map(|address| address as *mut abi::Fid) {
                // SAFETY: it is open, or it would have left the list, and nothing calls libfabric from now on.
                unsafe { ((*(*fid).ops).close)(fid) };
            }
            return;
        }
        std::thread::yield_now();
    }
}

/// Says whether an endpoint is to be closed when the process exits. It must be taken back before it is closed.
pub fn set_closed_at_exit(endpoint: *mut abi::Ep, is_closed: bool) {
    let mut endpoints = CLOSED_AT_EXIT.lock();
    endpoints.retain(|&other| other != endpoint as usize);
    endpoints.extend(is_closed.then_some(endpoint as usize));
}

/// Keeps the shared library that holds `code` loaded. At exit libfabric unloads its providers, though a thread of
/// theirs may still be running.
pub fn keep_loaded(code: *const c_void) {
    // SAFETY: all zeros is a valid `Dl_info`, whose name is then that of a library which is loaded already.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(code, &mut found) != 0 {
            libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}

/// PSM's libraries and Intel's providers take over these signals merely by being loaded.
pub fn keeping_signal_handlers<T>(action: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGSEGV, SIGTERM, sigaction};
    let handler = |signal| {
        // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
        unsafe {
            let mut current: sigaction = std::mem::zeroed();
            sigaction(signal, std::ptr::null(), &mut current);
            current
        }
    };
    let before = [SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGSEGV, SIGTERM]
        .map(|signal| (signal, handler(signal)));
    let result = action();
    for (signal, old) in
        before.iter().filter(|(signal, old)| handler(*signal).sa_sigaction != old.sa_sigaction)
    {
        // SAFETY: this is the action that the process had a moment ago.
        unsafe { sigaction(*signal, old, std::ptr::null_mut()) };
    }
    result
}

/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: by the caller.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}
