//! SYCL queues and devices, through a plug-in for the runtime that the program has loaded.

mod plugin;
mod queue;

pub use queue::{is_recording, on_queue, queue_for_memory};

use ccl_core::sync::Mutex;
use ccl_core::{Result, error};
use plugin::{Object, Plugin, plugin};
use std::{collections::BTreeMap, ptr};

/// The plug-in and the site of each allocation.
static ALLOCATIONS: Mutex<BTreeMap<usize, (&Plugin, Object)>> = Mutex::new(BTreeMap::new());

/// `None` in a program without SYCL.
fn indexed(index: usize) -> Result<Option<(&'static Plugin, Object)>> {
    let Some(plugin) = plugin()? else { return Ok(None) };
    let mut site = 0;
    let found = (plugin.index_site)(index, &mut site).into_result();
    found.map_err(|cause| error!(InvalidArgument, "cannot use SYCL device {index}: {cause}"))?;
    Ok(Some((plugin, site)))
}

/// In a program without SYCL an index is only a label, and any will do.
pub fn check_device(index: usize) -> Result<()> {
    indexed(index).map(drop)
}

#[inline]
pub fn is_in_use() -> bool {
    plugin::loaded().is_some()
}

/// The host would fault on device memory, which programs ported from NCCL pass with a null stream.
pub fn check_on_host(buffers: [*const u8; 2]) -> Result<()> {
    let Some(plugin) = plugin::loaded() else { return Ok(()) };
    let is_device_memory = |address: &*const u8| {
        let mut found = false;
        (plugin.is_device_memory)(*address, &mut found).into_result().is_ok() && found
    };
    buffers.into_iter().find(is_device_memory).map_or(Ok(()), |address| {
        Err(error!(
            InvalidArgument,
            "stream: it is null, but {address:?} is device memory; pass its sycl::queue"
        ))
    })
}

/// Device memory in the platform's default context, or `None` in a program without SYCL.
pub fn allocate(index: usize, bytes: usize) -> Result<Option<*mut u8>> {
    let Some((plugin, site)) = indexed(index)? else { return Ok(None) };
    let mut address = ptr::null_mut();
    // SAFETY: the site is the plug-in's.
    let allocated = unsafe { (plugin.allocate)(site, bytes.max(1), false, &mut address) }.into_result();
    allocated
        .map_err(|cause| error!(Device, "cannot allocate {bytes} bytes on SYCL device {index}: {cause}"))?;
    ALLOCATIONS.lock().insert(address.addr(), (plugin, site));
    Ok(Some(address))
}

/// Frees memory from [`allocate`], and says whether it was from there.
///
/// # Safety
/// Nothing uses the memory any more.
pub unsafe fn free(address: *mut u8) -> Result<bool> {
    let Some((plugin, site)) = ALLOCATIONS.lock().remove(&address.addr()) else { return Ok(false) };
    // SAFETY: the memory is of that site, and was not freed before.
    let freed = unsafe { (plugin.free)(site, address) }.into_result();
    freed.map(|()| true).map_err(|cause| error!(Device, "cannot free SYCL memory: {cause}"))
}
