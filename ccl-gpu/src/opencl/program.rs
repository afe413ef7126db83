//! kernels/combine.cl, built from its source for each format, and its arguments.

use super::{ClDevice, api::*, is_cpu};
use crate::kernel::{Combine, Format, ITEM};
use crate::{Place, driver::text};
use bytemuck::{Pod, Zeroable};
use ccl_core::{Result, error, kernel::Form};
use std::{collections::hash_map::Entry, ffi::CString, ptr::null, ptr::null_mut};

/// The most sources, and the most targets, of one launch.
pub const OPERANDS: usize = 16;

fn source() -> String {
    let kernel = include_str!("../../kernels/combine.cl")
        .replace("#include \"reduce.cl\"", include_str!("../../kernels/reduce.cl"));
    [include_str!("../../kernels/formats.cl"), &kernel].concat()
}

/// The kernel's last argument, by value. The 32 before it are [`Launch::memory`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    arithmetic: u64,
    factor: u64,
    bytes: u64,
    source_count: u64,
    target_count: u64,
    is_final: u64,
    share: u64,
    offsets: [u64; 2 * OPERANDS],
    partials: [u64; OPERANDS],
}

pub struct Launch {
    /// Pointers or objects. Those that the kernel does not use repeat one that it does, so none is null.
    pub memory: [Place; 2 * OPERANDS],
    pub arguments: Arguments,
    pub work_items: usize,
}

pub struct Kernel {
    pub object: Owned,
    pub group_size: usize,
    max_groups: usize,
    /// A CPU runs work items one after the other, so each takes a stretch of its own.
    is_cpu: bool,
}

impl Kernel {
    pub fn launch(&self, combine: &Combine) -> Launch {
        let items = combine.bytes().div_ceil(ITEM);
        let work_items = items.div_ceil(self.group_size).clamp(1, self.max_groups) * self.group_size;
        let mut arguments = Arguments {
            arithmetic: combine.arithmetic.word(),
            factor: combine.factor,
            bytes: combine.bytes() as u64,
            source_count: combine.sources.len() as u64,
            target_count: combine.targets.len() as u64,
            is_final: (combine.result != Form::Partial).into(),
            share: if self.is_cpu { items.div_ceil(work_items) as u64 } else { 0 },
            ..Arguments::zeroed()
        };
        let mut memory = [combine.targets[0]; 2 * OPERANDS];
        for (index, source) in combine.sources.iter().enumerate() {
            memory[index] = source.place;
            arguments.partials[index] = (source.form == Form::Partial).into();
        }
        memory[OPERANDS..][..combine.targets.len()].copy_from_slice(&combine.targets);
        for (place, offset) in memory.iter().zip(&mut arguments.offsets) {
            if let Place::Object(_, bytes) = place {
                *offset = *bytes as u64;
            }
        }
        Launch { memory, arguments, work_items }
    }
}

impl ClDevice {
    fn property<T: bytemuck::Pod>(&self, name: u32) -> Result<T> {
        // SAFETY: the context keeps its device alive.
        unsafe { info(self.api.clGetDeviceInfo, self.id as Id, name) }
    }

    /// Refuses a device whose arithmetic would not give the host's bits.
    fn build_options(&self, format: Format) -> Result<CString> {
        let (needed, property, what) = match format {
            Format::Bytes | Format::Int8 | Format::Int16 | Format::Int32 | Format::Int64 => {
                (0, DEVICE_TYPE, "")
            }
            Format::F64 => (FP_DENORM, DEVICE_DOUBLE_FP_CONFIG, "f64"),
            // Intel's CPU runtime divides with the processor's exact instruction, but does not say so.
            _ if is_cpu(self.api, self.id as Id) => (FP_DENORM, DEVICE_SINGLE_FP_CONFIG, "subnormals"),
            _ => (
                FP_DENORM | FP_CORRECTLY_ROUNDED_DIVIDE_SQRT,
                DEVICE_SINGLE_FP_CONFIG,
                "subnormals or exact division",
            ),
        };
        if self.property::<u64>(property)? & needed != needed {
            return Err(error!(
                Unsupported,
                "{} cannot reduce {}: it has no {what}",
                self.info.name,
                format.name()
            ));
        }
        let exact = if needed > FP_DENORM { "-cl-fp32-correctly-rounded-divide-sqrt" } else { "" };
        Ok(CString::new(format!("-w -DFORMAT_{} {exact}", format.name().to_uppercase())).unwrap_or_default())
    }

    fn build(&self, format: Format) -> Result<Kernel> {
        let (api, id, options) = (self.api, self.id as Id, self.build_options(format)?);
        let code = source();
        let (source, length) = (code.as_ptr(), code.len());
        // SAFETY: the handles are ours, and each array is passed with its length.
        unsafe {
            let create = |status: &mut _| {
                (api.clCreateProgramWithSource)(self.context.id, 1, &source, &length, status)
            };
            let program = Owned::new(api.clReleaseProgram, "load the kernel's source", create)?;
            let status = (api.clBuildProgram)(program.id, 1, &id, options.as_ptr(), null(), null_mut());
            if status != 0 {
                let mut log = vec![0u8; 1 << 16];
                let place = log.as_mut_ptr().cast();
                (api.clGetProgramBuildInfo)(program.id, id, PROGRAM_BUILD_LOG, log.len(), place, null_mut());
                check(status, format_args!("build the {} kernel ({})", format.name(), text(&log)))?;
            }
            let create = |status: &mut _| (api.clCreateKernel)(program.id, c"combine".as_ptr(), status);
            let object = Owned::new(api.clReleaseKernel, "create the kernel", create)?;
            let largest: usize = answer(|size, place| {
                (api.clGetKernelWorkGroupInfo)(object.id, id, KERNEL_WORK_GROUP_SIZE, size, place, null_mut())
            })?;
            let (units, is_cpu) = (self.property::<u32>(DEVICE_MAX_COMPUTE_UNITS)? as usize, is_cpu(api, id));
            let (group_size, max_groups) = if is_cpu { (1, units) } else { (largest.min(256), 8 * units) };
            Ok(Kernel { object, group_size, max_groups, is_cpu })
        }
    }

    /// The kernel is locked meanwhile, as its arguments are a part of it.
    pub fn with_kernel<T>(&self, format: Format, action: impl FnOnce(&Kernel) -> Result<T>) -> Result<T> {
        match self.kernels.lock().entry(format) {
            Entry::Occupied(entry) => action(entry.get()),
            Entry::Vacant(entry) => action(entry.insert(self.build(format)?)),
        }
    }
}
