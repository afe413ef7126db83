//! Modules and kernels: the program's SPIR-V, built and run by an OpenCL runtime on the CPU.

use crate::{
    Array, Out,
    abi::*,
    give, lock,
    memory::{Operand, Views},
    properties, residency,
    topology::{Context, Device, Place},
};
use libloading::Library;
use std::{
    ffi::{CStr, CString},
    ptr::from_ref,
    sync::{Arc, LazyLock, Mutex, atomic::AtomicBool, atomic::Ordering::SeqCst},
};

static OPENCL: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: the OpenCL loader does nothing when loaded.
    unsafe { Library::new("libOpenCL.so.1") }.unwrap_or_else(|cause| misuse!("kernels need OpenCL: {cause}"))
});

/// Calls an OpenCL function. Each of its parameters is an integer or a pointer, and so is its result.
macro_rules! cl {
    ($name:ident($($argument:expr),*) -> $result:ty) => {{
        // SAFETY: the uses below follow the signatures of OpenCL 3.0, in which no parameter is wider than a word.
        let function = unsafe {
            OPENCL.get::<extern "C" fn($(cl!(@word $argument)),*) -> $result>(stringify!($name).as_bytes())
        };
        function.unwrap()($($argument as usize),*)
    }};
    (@word $argument:expr) => { usize };
}

const INVALID_KERNEL_NAME: Status = 0x7800_0011;
const CL_DEVICE_TYPE_CPU: usize = 1 << 1;
const CL_DEVICE_IL_VERSION: usize = 0x105b;
const CL_KERNEL_NUM_ARGS: usize = 0x1191;
const CL_KERNEL_ARG_ADDRESS_QUALIFIER: usize = 0x1196;
const CL_KERNEL_ARG_ADDRESS_PRIVATE: u32 = 0x119e;

/// A context, and its device: the first CPU that takes SPIR-V.
static RUNTIME: LazyLock<(usize, usize)> = LazyLock::new(|| {
    let (mut platforms, mut count) = ([0usize; 8], 0u32);
    cl!(clGetPlatformIDs(platforms.len(), platforms.as_mut_ptr(), &raw mut count) -> i32);
    for &platform in platforms.iter().take(count as usize) {
        let (mut device, mut version_size) = (0usize, 0usize);
        if cl!(clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &raw mut device, 0) -> i32) == 0 {
            cl!(clGetDeviceInfo(device, CL_DEVICE_IL_VERSION, 0, 0, &raw mut version_size) -> i32);
        }
        if version_size > 1 {
            let context = cl!(clCreateContext(0, 1, &raw const device, 0, 0, 0) -> usize);
            return (context, device);
        }
    }
    misuse!("kernels need an OpenCL CPU device that takes SPIR-V, and there is none")
});

pub struct Module {
    context: Context,
    place: Place,
    program: usize,
}

impl Drop for Module {
    fn drop(&mut self) {
        cl!(clReleaseProgram(self.program) -> i32);
    }
}

/// The OpenCL kernel, which keeps its program, and its name.
struct Code(usize, CString);

impl Drop for Code {
    fn drop(&mut self) {
        cl!(clReleaseKernel(self.0) -> i32);
    }
}

pub struct Kernel {
    context: Context,
    place: Place,
    code: Arc<Code>,
    takes_pointer: Vec<bool>,
    arguments: Mutex<Vec<Option<Vec<u8>>>>,
    group_size: Mutex<Option<[u32; 3]>>,
    is_indirect: AtomicBool,
}

#[derive(Clone)]
enum Argument {
    Pointer(Operand),
    Value(Vec<u8>),
}

/// A kernel with the arguments that it had when it was appended.
#[derive(Clone)]
pub struct Launch {
    code: std::sync::Weak<Code>,
    arguments: Vec<Argument>,
    local: [usize; 3],
    global: [usize; 3],
    pub is_indirect: bool,
}

impl Kernel {
    pub fn launch(&self, context: Context, place: Place, groups: [u32; 3]) -> Launch {
        context.require(self.context, "a kernel");
        let group_size =
            lock(&self.group_size).filter(|_| self.place.contains(place) && !groups.contains(&0));
        let Some(local) = group_size.map(|size| size.map(|size| size as usize)) else {
            misuse!("a kernel has no group size or no groups, or was built for another device")
        };
        let argument = |(bytes, &is_pointer): (&Option<Vec<u8>>, &bool)| {
            let Some(bytes) = bytes else { misuse!("a kernel's argument was not set") };
            if !is_pointer {
                return Argument::Value(bytes.clone());
            }
            let address = bytes[..].try_into().map_or(0, usize::from_ne_bytes);
            let operand = Operand::new(address, 0, context, place);
            if address != 0 && !operand.is_allocated() {
                misuse!("a kernel was given {address:#x}, which the driver did not allocate");
            }
            Argument::Pointer(operand)
        };
        let arguments = lock(&self.arguments).iter().zip(&self.takes_pointer).map(argument).collect();
        let global = std::array::from_fn(|axis| local[axis] * groups[axis] as usize);
        Launch {
            code: Arc::downgrade(&self.code),
            arguments,
            local,
            global,
            is_indirect: self.is_indirect.load(SeqCst),
        }
    }
}

impl Launch {
    pub fn run(&self, held: &mut Vec<Arc<Views>>) {
        let Some(code) = self.code.upgrade() else { misuse!("a kernel was destroyed before it ran") };
        // Launches run side by side, so each has its own arguments and its own queue.
        let code = Code(cl!(clCloneKernel(code.0, 0) -> usize), CString::default());
        for (index, argument) in self.arguments.iter().enumerate() {
            let status = match argument {
                Argument::Pointer(operand) => {
                    cl!(clSetKernelArgSVMPointer(code.0, index, operand.resolve(held)) -> i32)
                }
                Argument::Value(bytes) => {
                    cl!(clSetKernelArg(code.0, index, bytes.len(), bytes.as_ptr()) -> i32)
                }
            };
            if status != 0 {
                misuse!("argument {index} does not fit its kernel (OpenCL error {status})");
            }
        }
        let queue = cl!(clCreateCommandQueueWithProperties(RUNTIME.0, RUNTIME.1, 0, 0) -> usize);
        let (global, local) = (from_ref(&self.global), from_ref(&self.local));
        residency::run_kernel(self.is_indirect, || {
            let status = cl!(clEnqueueNDRangeKernel(queue, code.0, 3, 0, global, local, 0, 0, 0) -> i32);
            if status != 0 || cl!(clFinish(queue) -> i32) != 0 {
                misuse!("a kernel failed (OpenCL error {status})");
            }
        });
        cl!(clReleaseCommandQueue(queue) -> i32);
    }
}

/// Whether a module declares the capability `Float64`.
fn needs_f64(spirv: &[u8]) -> bool {
    const OP_CAPABILITY: [u8; 4] = [17, 0, 2, 0];
    spirv[20..]
        .chunks(8)
        .take_while(|words| words.starts_with(&OP_CAPABILITY))
        .any(|words| words[4..] == [10, 0, 0, 0])
}

pub extern "C" fn create_module(
    context: &Context,
    device: &Device,
    desc: &ModuleDesc,
    out: Out<Box<Module>>,
    log: Option<Out<Box<CString>>>,
) -> Status {
    let mut status = 0i32;
    let program = cl!(clCreateProgramWithIL(RUNTIME.0, desc.input, desc.size, &raw mut status) -> usize);
    if status == 0 {
        status = cl!(clBuildProgram(program, 0, 0, c"-cl-kernel-arg-info".as_ptr(), 0, 0) -> i32);
    }
    let failure = if status != 0 {
        format!("OpenCL error {status}")
    } else if !properties::has_f64() && needs_f64(Array(desc.input.cast_mut()).items(desc.size)) {
        "double type is not supported on this platform".to_owned()
    } else {
        out.write(Box::new(Module { context: *context, place: device.place, program }));
        String::new()
    };
    let status = if failure.is_empty() { SUCCESS } else { MODULE_BUILD_FAILURE };
    log.map(|log| log.write(Box::new(CString::new(failure).unwrap())));
    status
}

#[allow(clippy::ptr_arg)]
pub extern "C" fn log_text(log: &CString, size: &mut usize, out: Array<u8>) -> Status {
    let text = log.as_bytes_with_nul();
    out.items(*size).iter_mut().zip(text).for_each(|(slot, byte)| *slot = *byte);
    *size = text.len();
    SUCCESS
}

pub extern "C" fn create(module: &Module, desc: &KernelDesc, out: Out<Box<Kernel>>) -> Status {
    let (code, mut count) = (cl!(clCreateKernel(module.program, desc.name, 0) -> usize), 0u32);
    if code == 0 {
        return INVALID_KERNEL_NAME;
    }
    cl!(clGetKernelInfo(code, CL_KERNEL_NUM_ARGS, 4, &raw mut count, 0) -> i32);
    let takes_pointer = |index: u32| {
        let mut space = 0u32;
        let status = cl!(clGetKernelArgInfo(code, index, CL_KERNEL_ARG_ADDRESS_QUALIFIER, 4, &raw mut space, 0) -> i32);
        assert_eq!(status, 0, "the OpenCL runtime does not describe kernels' arguments");
        space != CL_KERNEL_ARG_ADDRESS_PRIVATE
    };
    let kernel = Kernel {
        context: module.context,
        place: module.place,
        // SAFETY: the API passes a C string.
        code: Arc::new(Code(code, unsafe { CStr::from_ptr(desc.name) }.into())),
        is_indirect: AtomicBool::new(false),
        takes_pointer: (0..count).map(takes_pointer).collect(),
        arguments: Mutex::new(vec![None; count as usize]),
        group_size: Mutex::default(),
    };
    give(out, Box::new(kernel))
}

pub extern "C" fn set_group_size(kernel: &Kernel, x: u32, y: u32, z: u32) -> Status {
    *lock(&kernel.group_size) = Some([x, y, z]);
    SUCCESS
}

pub extern "C" fn suggest_group_size(
    _: &Kernel,
    global: u32,
    _y: u32,
    _z: u32,
    x: Out<u32>,
    y: Out<u32>,
    z: Out<u32>,
) -> Status {
    x.write(1 << global.trailing_zeros().min(8));
    y.write(1);
    give(z, 1)
}

pub extern "C" fn set_global_offset(_: &Kernel, x: u32, y: u32, z: u32) -> Status {
    if [x, y, z] != [0; 3] {
        misuse!("kernels with a global offset are not implemented");
    }
    SUCCESS
}

pub extern "C" fn set_argument(kernel: &Kernel, index: u32, size: usize, value: Array<u8>) -> Status {
    lock(&kernel.arguments).get_mut(index as usize).map_or(INVALID_ARGUMENT, |argument| {
        // A null value stands for zeros, and SYCL passes any word of zeros that way.
        *argument = Some(if value.0.is_null() { vec![0; size] } else { value.items(size).to_vec() });
        SUCCESS
    })
}

pub extern "C" fn set_indirect_access(kernel: &Kernel, flags: u32) -> Status {
    kernel.is_indirect.store(flags == INDIRECT_ACCESS_ALL, SeqCst);
    SUCCESS
}

structures! {
    KernelProperties = 0x1e {
        arguments: u32, required_group_size: [u32; 3], required_subgroups: u32, required_subgroup_size: u32,
        max_subgroup_size: u32, max_subgroups: u32, memory_sizes: [u32; 3], uuid: [u8; 32]
    }
}

pub extern "C" fn describe(kernel: &Kernel, out: &mut KernelProperties) -> Status {
    let arguments = kernel.takes_pointer.len() as u32;
    *out = KernelProperties {
        header: out.header,
        arguments,
        max_subgroup_size: 16,
        max_subgroups: 64,
        ..Default::default()
    };
    SUCCESS
}

pub extern "C" fn name(kernel: &Kernel, size: &mut usize, out: Array<u8>) -> Status {
    log_text(&kernel.code.1, size, out)
}
