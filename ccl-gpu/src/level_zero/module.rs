//! The kernel, built from SPIR-V for one format.

use super::{
    Context,
    abi::*,
    api::{Owned, Raw, api},
};
use crate::driver::text;
use crate::kernel::{self, Combine, Format, Grid};
use ccl_core::{Result, error};
use parking_lot::Mutex;
use std::{ffi::CStr, ptr};

/// Division as on the host, and 64-bit offsets.
pub const BUILD_FLAGS: &CStr =
    c"-ze-fp32-correctly-rounded-divide-sqrt -ze-opt-greater-than-4GB-buffer-required";

pub struct Kernel {
    /// The arguments are part of the kernel, so one thread at a time launches it. It goes before its module.
    kernel: Mutex<Owned>,
    _module: Owned,
    grid: Grid,
}

/// # Safety
/// `log` is null, or a build log that nothing else uses.
unsafe fn consume(log: Raw) -> String {
    let (mut size, mut bytes) = (0, Vec::new());
    if log != Raw::NULL {
        // SAFETY: the buffer has the size that the driver asked for.
        unsafe {
            status!(zeModuleBuildLogGetString(log, &mut size, ptr::null_mut()));
            bytes.resize(size, 0);
            status!(zeModuleBuildLogGetString(log, &mut size, bytes.as_mut_ptr()));
            status!(zeModuleBuildLogDestroy(log));
        }
    }
    text(&bytes)
}

impl Kernel {
    pub fn build(context: &Context, format: Format) -> Result<Self> {
        if format == Format::F64 && !context.gpu.has_f64 {
            return Err(error!(Unsupported, "dtype: {} has no f64 arithmetic", context.gpu.info.name));
        }
        let words: Vec<u32> = format.spirv().chunks_exact(4).map(bytemuck::pod_read_unaligned).collect();
        let desc = ModuleDesc {
            format: FORMAT_SPIRV,
            size: size_of_val(&*words),
            input: words.as_ptr().cast(),
            build_flags: BUILD_FLAGS.as_ptr(),
            ..Default::default()
        };
        let (mut log, grid) = (Raw::NULL, context.gpu.grid);
        // SAFETY: the context and device are alive, and the descriptors outlive the calls.
        unsafe {
            let module = Owned::new(api()?.zeModuleDestroy, |out| {
                call!(zeModuleCreate(context.raw, context.gpu.device, &desc, out, &mut log))
            });
            let log = consume(log);
            let module = module.map_err(|failure| error!(Device, "{failure}: {} {}", format.name(), log))?;
            let desc = KernelDesc { name: kernel::NAME.as_ptr(), ..Default::default() };
            let kernel =
                Owned::new(api()?.zeKernelDestroy, |out| call!(zeKernelCreate(module.raw, &desc, out)))?;
            call!(zeKernelSetGroupSize(kernel.raw, grid.group_size as u32, 1, 1))?;
            Ok(Self { kernel: Mutex::new(kernel), _module: module, grid })
        }
    }

    /// # Safety
    /// As for [`append`](super::list::append), and the list is one of a compute engine.
    pub unsafe fn append(&self, list: Raw, combine: &Combine) -> Result<()> {
        let launch = combine.launch(self.grid);
        let addresses = launch.memory.map(|place| place.address().to_ne_bytes());
        let arguments =
            addresses.iter().map(|bytes| &bytes[..]).chain([bytemuck::bytes_of(&launch.arguments)]);
        let (kernel, groups) = (self.kernel.lock(), [launch.groups as u32, 1, 1]);
        // SAFETY: these are the kernel's parameters, in order, and appending takes a copy of them.
        unsafe {
            for (index, bytes) in (0..).zip(arguments) {
                call!(zeKernelSetArgumentValue(kernel.raw, index, bytes.len(), bytes.as_ptr()))?;
            }
            call!(zeCommandListAppendLaunchKernel(list, kernel.raw, &groups, Raw::NULL, 0, ptr::null()))
        }
    }
}
