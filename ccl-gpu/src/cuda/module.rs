//! The kernel, loaded from PTX for each format, and its launches.

use super::{Context, api::*};
use crate::kernel::Format;
use crate::program::{KERNEL_NAME, Launch, MAX_THREADS};
use ccl_core::{Result, error};
use std::{ffi::c_void, ptr, thread};

/// The registers that a block has, on every GPU that is supported.
const BLOCK_REGISTERS: usize = 64 << 10;

pub struct Kernel {
    context: Context,
    module: usize,
    function: usize,
}

/// Loads every format now, since loading one later would wait for our own kernels, which may wait for the caller.
/// The driver compiles them side by side, and keeps the results on disk.
pub(super) fn load_all(context: Context) -> Result<Vec<Kernel>> {
    thread::scope(|scope| {
        let start =
            |&format| thread::Builder::new().spawn_scoped(scope, move || Kernel::load(context, format));
        let loaders: Vec<_> = Format::ALL.iter().map(start).collect();
        let mut kernels = Vec::new();
        for (&format, loader) in Format::ALL.iter().zip(loaders) {
            let loaded = loader.ok().and_then(|loader| loader.join().ok());
            kernels.push(loaded.unwrap_or_else(|| Kernel::load(context, format))?);
        }
        Ok(kernels)
    })
}

impl Kernel {
    fn load(context: Context, format: Format) -> Result<Self> {
        let action = format!("load the {} kernel", format.name());
        let registers = BLOCK_REGISTERS / MAX_THREADS;
        // SAFETY: the PTX ends in a NUL, there is one option with its value, and the handles are the driver's.
        context.enter(|api| unsafe {
            let module: Id = api.get(&action, |module| {
                (api.cuModuleLoadDataEx)(module, format.ptx().as_ptr(), 1, &JIT_MAX_REGISTERS, &registers)
            })?;
            let mut kernel = Self { context, module: module as usize, function: 0 };
            let function: Id = api
                .get(&action, |function| (api.cuModuleGetFunction)(function, module, KERNEL_NAME.as_ptr()))?;
            kernel.function = function as usize;
            // Asking also ends a lazy load, which would otherwise happen in the first launch.
            let threads = api.get(&action, |most| {
                (api.cuFuncGetAttribute)(most, FUNCTION_MAX_THREADS_PER_BLOCK, function)
            })?;
            if (threads as usize) < MAX_THREADS {
                return Err(error!(Device, "cannot {action}: a block may have only {threads} threads"));
            }
            Ok(kernel)
        })
    }

    /// # Safety
    /// The stream is of the kernel's context, and the launch's memory is valid until it has run.
    pub unsafe fn launch(&self, stream: Id, launch: &Launch) -> Result<()> {
        let arguments: *const c_void = (&raw const launch.arguments).cast();
        let (function, blocks, threads) = (self.function as Id, launch.blocks as u32, launch.threads as u32);
        self.context.enter(|api| {
            // SAFETY: this is the kernel's one parameter, and the caller vouches for the rest.
            let status = unsafe {
                (api.cuLaunchKernel)(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    &arguments,
                    ptr::null(),
                )
            };
            api.check(status, "launch the kernel")
        })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: whoever launched from the module has let go of the device.
        let _ = self.context.enter(|api| Ok(unsafe { (api.cuModuleUnload)(self.module as Id) }));
    }
}
