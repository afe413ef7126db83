//! The kernel, built from SPIR-V for one format.

use super::{
    Context,
    abi::*,
    api::{Owned, Raw, api},
};
use crate::driver::text;
use crate::kernel::Format;
use crate::program::{GROUP_SIZE, KERNEL_NAME, Launch};
use ccl_core::sync::Mutex;
use ccl_core::{Result, error};
use std::{ffi::CStr, ptr};

/// Division as on the host, 64-bit offsets, and enough registers that none spills.
pub const BUILD_FLAGS: &CStr =
    c"-ze-fp32-correctly-rounded-divide-sqrt -ze-opt-greater-than-4GB-buffer-required -ze-opt-large-register-file";

pub struct Kernel {
    /// The arguments are part of the kernel, so one thread at a time launches it. It goes before its module.
    kernel: Mutex<Owned>,
    /// For SYCL, which sets arguments under a lock of its own.
    pub lent: Owned,
    pub module: Owned,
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
        let mut log = Raw::NULL;
        // SAFETY: the context and device are alive, and the descriptors outlive the calls.
        unsafe {
            let module = Owned::new(api()?.zeModuleDestroy, |out| {
                call!(zeModuleCreate(context.raw, context.gpu.device, &desc, out, &mut log))
            });
            let log = consume(log);
            let module = module.map_err(|failure| error!(Device, "{failure}: {} {}", format.name(), log))?;
            let desc = KernelDesc { name: KERNEL_NAME.as_ptr(), ..Default::default() };
            let create = || -> Result<Owned> {
                let kernel =
                    Owned::new(api()?.zeKernelDestroy, |out| call!(zeKernelCreate(module.raw, &desc, out)))?;
                call!(zeKernelSetGroupSize(kernel.raw, GROUP_SIZE as u32, 1, 1))?;
                // Its addresses are in its program, and only direct arguments would be made resident.
                call!(zeKernelSetIndirectAccess(kernel.raw, INDIRECT_ACCESS_ALL))?;
                Ok(kernel)
            };
            Ok(Self { kernel: Mutex::new(create()?), lent: create()?, module })
        }
    }

    /// # Safety
    /// The list is one of a compute engine of this context, no other thread is using it, and the launch's memory
    /// is valid until it has run.
    pub unsafe fn append(&self, list: Raw, launch: &Launch) -> Result<()> {
        let arguments = bytemuck::bytes_of(&launch.arguments);
        let groups = [launch.blocks as u32, 1, 1];
        let kernel = self.kernel.lock();
        // SAFETY: this is the kernel's one parameter, and appending takes a copy of it.
        unsafe {
            call!(zeKernelSetArgumentValue(kernel.raw, 0, arguments.len(), arguments.as_ptr()))?;
            call!(zeCommandListAppendLaunchKernel(list, kernel.raw, &groups, Raw::NULL, 0, ptr::null()))
        }
    }
}
