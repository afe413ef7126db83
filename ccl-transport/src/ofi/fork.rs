//! Whether a `fork` can spoil memory that a NIC uses.
//!
//! Before Linux 5.12 a fork made pinned pages copy-on-write, after which the NIC could go on using the child's copy.
//! The cure is to keep such pages from the child, which is harmless only for pages that hold nothing else.

use super::rdma_devices;
use libloading::os::unix::Library;
use std::ffi::c_int;

/// `IBV_FORK_UNNEEDED`
const UNNEEDED: c_int = 2;

/// Asks libibverbs for fork support if it needs that, without which EFA aborts in `fork`. It must come before
/// libfabric lists its providers. Gives whether the caller's own memory is safe to register.
pub fn prepare(libfabric: &Library) -> bool {
    // A handle also finds the symbols of the libraries that it depends on.
    // SAFETY: libibverbs runs no harmful initialiser, and is never unloaded.
    let load =
        || unsafe { Library::open(Some("libibverbs.so.1"), libc::RTLD_LAZY | libc::RTLD_NODELETE) }.ok();
    let verbs = (!rdma_devices().is_empty()).then(load).flatten();
    let call = |name: &[u8]| {
        // SAFETY: both functions take nothing and give an int, in infiniband/verbs.h.
        let function = [libfabric]
            .into_iter()
            .chain(&verbs)
            .find_map(|it| unsafe { it.get::<extern "C" fn() -> c_int>(name) }.ok());
        function.map(|function| function())
    };
    if call(b"ibv_is_fork_initialized\0") == Some(UNNEEDED) {
        return true;
    }
    let uses_verbs = !rdma_devices().is_empty() && call(b"ibv_fork_init\0").is_some();
    !uses_verbs && kernel_version() >= [5, 12]
}

fn kernel_version() -> [u32; 2] {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers =
        release.split(|it: char| !it.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    [(); 2].map(|()| numbers.next().unwrap_or(0))
}
