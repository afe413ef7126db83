//! The kernel, loaded from PTX for each format, and its launches.

use super::{CudaDevice, api::*};
use crate::kernel::{self, Format, ITEM};
use crate::streams::Lists;
use ccl_core::Result;
use std::{ffi::c_void, ptr, sync::OnceLock};

/// Threads in a block, where a whole grid runs one list.
const BLOCK: u32 = 256;

/// Each block reads the list, which takes half a microsecond from host memory, one block after the other.
/// Beyond so many, it pays to have an earlier launch copy the list to the device.
const MAX_BLOCKS_ON_HOST_LIST: usize = 8;

#[derive(Clone, Copy)]
pub struct Kernel {
    module: usize,
    function: usize,
    most_threads: u32,
    /// As many as the device runs at once.
    most_blocks: usize,
}

impl CudaDevice {
    pub fn kernel(&self, format: Format) -> Result<Kernel> {
        let action = format_args!("load the {} kernel", format.name());
        // SAFETY: the PTX ends in a NUL, and the other handles come from the calls before.
        let load = |api: &Api| unsafe {
            let module: Id =
                api.get(action, |module| (api.cuModuleLoadData)(module, format.ptx().as_ptr()))?;
            let function: Id =
                api.get(action, |found| (api.cuModuleGetFunction)(found, module, kernel::NAME.as_ptr()))?;
            let number =
                |call: &dyn Fn(*mut i32) -> i32| api.get(action, call).map(|number| number.max(1) as usize);
            let most_threads =
                number(&|most| (api.cuFuncGetAttribute)(most, FUNCTION_MAX_THREADS_PER_BLOCK, function))?
                    as u32;
            let units = number(&|units| {
                (api.cuDeviceGetAttribute)(units, DEVICE_MULTIPROCESSOR_COUNT, self.ordinal)
            })?;
            let each = number(&|each| {
                (api.cuOccupancyMaxActiveBlocksPerMultiprocessor)(each, function, BLOCK as i32, 0)
            })?;
            Ok(Kernel {
                module: module as usize,
                function: function as usize,
                most_threads,
                most_blocks: units * each,
            })
        };
        self.kernels[format as usize].get_or_init(|| self.context.enter(load)).clone()
    }

    /// Gives the driver's status.
    ///
    /// # Safety
    /// The thread is in our context, the stream is of it, and the lists' memory is valid until they have run.
    pub unsafe fn launch(&self, stream: Id, lists: &Lists) -> Result<i32> {
        let kernel = self.kernel(lists.format)?;
        let launch = |lists: &Lists, mirror: u64, blocks: usize, threads: u32| {
            let arguments: [*const c_void; 6] = [
                (&raw const lists.first).cast(),
                (&raw const lists.words).cast(),
                (&raw const lists.slots).cast(),
                (&raw const lists.progress).cast(),
                (&raw const lists.cancelled).cast(),
                (&raw const mirror).cast(),
            ];
            let (launch, function, blocks) =
                (self.context.api.cuLaunchKernel, kernel.function as Id, blocks as u32);
            // SAFETY: the arguments are the kernel's, and the caller vouches for their memory.
            unsafe {
                launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments.as_ptr(), ptr::null())
            }
        };
        if lists.progress != 0 {
            return Ok(launch(lists, 0, 1, kernel.most_threads));
        }
        let blocks = lists.bytes.div_ceil(ITEM * BLOCK as usize).max(1);
        if blocks <= MAX_BLOCKS_ON_HOST_LIST {
            return Ok(launch(lists, 0, blocks, BLOCK));
        }
        let mirrored = Lists { first: lists.mirror, cancelled: lists.mirror, ..*lists };
        Ok(match launch(lists, lists.mirror, 1, BLOCK) {
            0 => launch(&mirrored, 0, blocks.min(kernel.most_blocks), BLOCK),
            failure => failure,
        })
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        for kernel in self.kernels.iter().filter_map(OnceLock::get).flatten() {
            // SAFETY: whoever launched from the module has let go of the device.
            let _ = self.context.enter(|api| Ok(unsafe { (api.cuModuleUnload)(kernel.module as Id) }));
        }
    }
}
