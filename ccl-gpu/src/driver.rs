//! What the back ends share. Drivers are loaded at run time, so that nothing links to them.

use crate::{Backend, Device};
use ccl_core::sync::Mutex;
use ccl_core::{Error, Result, error};
use std::sync::{Arc, Weak};

pub fn load_driver(backend: Backend, file: &str) -> Result<libloading::Library> {
    // SAFETY: the initialisers of a vendor's driver are made to run in any process.
    unsafe { libloading::Library::new(file) }
        .map_err(|cause| error!(Device, "the {backend} driver is not installed: {cause}"))
}

/// Declares `Api`, a driver's functions under their own names, and `api()`, which loads them once.
macro_rules! driver_api {
    ($backend:expr, $file:literal; $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)*) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: libloading::Library,
        }

        pub fn api() -> ccl_core::Result<&'static Api> {
            static API: std::sync::OnceLock<ccl_core::Result<Api>> = std::sync::OnceLock::new();
            let load = || {
                let library = $crate::driver::load_driver($backend, $file)?;
                let too_old = |cause| ccl_core::error!(Device, "the {} driver is too old: {cause}", $backend);
                Ok(Api {
                    // SAFETY: each signature is that of the driver's header, and the library stays loaded.
                    $($name: *unsafe { library.get(concat!(stringify!($name), "\0").as_bytes()) }.map_err(too_old)?,)*
                    _library: library,
                })
            };
            API.get_or_init(load).as_ref().map_err(Clone::clone)
        }
    };
}

pub(crate) use driver_api;

/// The text that a driver wrote into a buffer of zeros.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).trim().to_owned()
}

pub fn unknown_pointer(address: u64, driver: &str) -> Error {
    error!(
        InvalidArgument,
        "{address:#x} is not device, shared or pinned host memory of this {driver} context"
    )
}

/// For a buffer at `address`, in memory that ends at `end`.
pub fn past_allocation(address: u64, bytes: usize, end: u64) -> Error {
    let left = end.saturating_sub(address);
    error!(InvalidArgument, "{bytes} bytes at {address:#x} reach past its allocation, which has {left} left")
}

/// Now, in nanoseconds of `CLOCK_MONOTONIC`.
pub fn monotonic() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The devices of one back end that are in use.
pub type Live<T> = Mutex<Vec<Weak<T>>>;

/// One object for each device and context, so that its kernels are built once for all communicators.
pub fn find_or_make<T: Device + 'static>(
    live: &Live<T>,
    wanted: impl Fn(&T) -> bool,
    make: impl FnOnce() -> Result<Arc<T>>,
) -> Result<Arc<dyn Device>> {
    let mut live = live.lock();
    live.retain(|device| device.strong_count() > 0);
    if let Some(device) = live.iter().filter_map(Weak::upgrade).find(|device| wanted(device)) {
        return Ok(device);
    }
    let device = make()?;
    live.push(Arc::downgrade(&device));
    Ok(device)
}
