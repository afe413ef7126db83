//! Finds the plug-in for the SYCL runtime in this process. sycl/plugin.cpp says what its functions do.

use ccl_core::{Result, error};
use ccl_gpu::program::Arguments;
use libloading::os::unix::Library;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::{ops::RangeInclusive, os::unix::ffi::OsStrExt, path::Path, path::PathBuf, sync::OnceLock};

/// `ccl_sycl_interface` in the plug-in.
const INTERFACE: c_int = 3;

const _: () = assert!(size_of::<Arguments>() == 24 * 8, "the plug-in has this size too");

/// The major versions of libsycl that are looked for.
const VERSIONS: RangeInclusive<u32> = 6..=12;

/// A pointer to one of the plug-in's objects.
pub type Object = usize;

/// Null, or the text of an exception.
#[repr(transparent)]
#[must_use]
pub struct Failure(*const c_char);

impl Failure {
    /// To be asked at once, as the thread's next failure overwrites the text.
    pub fn into_result(self) -> Result<(), String> {
        // SAFETY: the plug-in gave this thread a C string.
        let text = || unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned();
        if self.0.is_null() { Ok(()) } else { Err(text()) }
    }
}

#[repr(C)]
#[derive(Default)]
pub struct Native {
    pub context: usize,
    pub device: usize,
    pub opencl_queue: usize,
}

pub struct Plugin {
    pub describe_queue:
        unsafe extern "C" fn(Object, &mut Object, &mut Native, &mut usize, &mut bool) -> Failure,
    pub copy_queue: unsafe extern "C" fn(Object, &mut Object) -> Failure,
    pub delete_queue: unsafe extern "C" fn(Object),
    pub index_site: extern "C" fn(usize, &mut Object) -> Failure,
    pub allocate: unsafe extern "C" fn(Object, usize, bool, &mut *mut u8) -> Failure,
    pub free: unsafe extern "C" fn(Object, *mut u8) -> Failure,
    pub is_device_memory: extern "C" fn(*const u8, &mut bool) -> Failure,
    pub queue_for_memory: extern "C" fn(usize, usize, &mut Object) -> Failure,
    pub launch: unsafe extern "C" fn(Object, Object, &[*mut c_void; 2], usize, usize, &Arguments) -> Failure,
    pub block: unsafe extern "C" fn(Object, *mut u8, *mut c_void, &mut Object) -> Failure,
    pub retire: unsafe extern "C" fn(Object, &mut bool) -> Failure,
    _library: Library,
}

/// The versions of libsycl that the program has loaded.
fn runtimes() -> Vec<u32> {
    let is_loaded = |version: &u32| {
        // SAFETY: this only finds a library that is loaded already.
        unsafe { Library::open(Some(format!("libsycl.so.{version}")), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
            .is_ok()
    };
    VERSIONS.filter(is_loaded).collect()
}

/// Where this library was loaded from.
fn own_folder() -> PathBuf {
    // SAFETY: zeros are a `Dl_info`, and its file name is null or a C string of the dynamic loader's.
    let file = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(own_folder as *const c_void, &mut info);
        if info.dli_fname.is_null() { c"" } else { CStr::from_ptr(info.dli_fname) }
    };
    let file = Path::new(OsStr::from_bytes(file.to_bytes()));
    file.canonicalize().as_deref().unwrap_or(file).with_file_name("")
}

fn open(path: &Path) -> Result<Plugin, Box<dyn std::error::Error>> {
    // SAFETY: the plug-in is ours, and with this interface number it has these signatures.
    unsafe {
        let library = Library::new(path)?;
        if **library.get::<*const c_int>(b"ccl_sycl_interface")? != INTERFACE {
            return Err(format!("{} is of another release", path.display()).into());
        }
        Ok(Plugin {
            describe_queue: *library.get(b"ccl_sycl_describe_queue")?,
            copy_queue: *library.get(b"ccl_sycl_copy_queue")?,
            delete_queue: *library.get(b"ccl_sycl_delete_queue")?,
            index_site: *library.get(b"ccl_sycl_index_site")?,
            allocate: *library.get(b"ccl_sycl_allocate")?,
            free: *library.get(b"ccl_sycl_free")?,
            is_device_memory: *library.get(b"ccl_sycl_is_device_memory")?,
            queue_for_memory: *library.get(b"ccl_sycl_queue_for_memory")?,
            launch: *library.get(b"ccl_sycl_launch")?,
            block: *library.get(b"ccl_sycl_block")?,
            retire: *library.get(b"ccl_sycl_retire")?,
            _library: library,
        })
    }
}

static PLUGIN: OnceLock<Plugin> = OnceLock::new();

/// The plug-in, if something has needed it.
#[inline]
pub fn loaded() -> Option<&'static Plugin> {
    PLUGIN.get()
}

/// `None` while the program has no SYCL runtime.
pub fn plugin() -> Result<Option<&'static Plugin>> {
    if let Some(plugin) = loaded() {
        return Ok(Some(plugin));
    }
    let version = match runtimes()[..] {
        [] => return Ok(None),
        [version] => version,
        [first, second, ..] => {
            return Err(error!(
                InvalidUsage,
                "the program has loaded both libsycl.so.{first} and libsycl.so.{second}"
            ));
        }
    };
    let folder = own_folder();
    let plugin = open(&folder.join(format!("libccl_sycl{version}.so"))).map_err(|cause| {
        let prefix = folder.parent().unwrap_or(&folder).display();
        error!(
            Unsupported,
            "there is no plug-in for libsycl.so.{version} ({cause}). To build it, set CMPLR_ROOT to the folder that \
             has that runtime's include/ and lib/, and run `cargo xtask install --prefix {prefix}`"
        )
    })?;
    Ok(Some(PLUGIN.get_or_init(|| plugin)))
}
