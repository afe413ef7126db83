//! The names of the back ends, and the kind of queue that each takes.

use ccl_core::{Error, Result, error};
use std::{ffi::c_void, fmt, str::FromStr};

/// A family of drivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// Intel's GPUs.
    LevelZero,
    /// NVIDIA's GPUs.
    Cuda,
    /// Any OpenCL device.
    OpenCl,
}

/// The caller's own queue, on which a call is ordered. It stays the caller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RawQueue {
    /// An immediate command list.
    LevelZero {
        /// The `ze_context_handle_t` that the list was made in.
        context: *mut c_void,
        /// The `ze_device_handle_t` that it was made for.
        device: *mut c_void,
        /// The `ze_command_list_handle_t`.
        list: *mut c_void,
    },
    /// A `CUstream` or `cudaStream_t`. Null is the default stream of the thread's current context.
    Cuda(*mut c_void),
    /// A `cl_command_queue`.
    OpenCl(*mut c_void),
}

// SAFETY: these are handles, which only a driver looks into.
unsafe impl Send for RawQueue {}
// SAFETY: as above.
unsafe impl Sync for RawQueue {}

impl RawQueue {
    /// The back end that this queue belongs to.
    pub fn backend(self) -> Backend {
        match self {
            Self::LevelZero { .. } => Backend::LevelZero,
            Self::Cuda(_) => Backend::Cuda,
            Self::OpenCl(_) => Backend::OpenCl,
        }
    }
}

impl Backend {
    /// Every back end.
    pub const ALL: &[Self] = &[Self::LevelZero, Self::Cuda, Self::OpenCl];

    /// As on the command line: `level-zero`, `cuda` or `opencl`.
    pub fn name(self) -> &'static str {
        ["level-zero", "cuda", "opencl"][self as usize]
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let letters = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
        let found = Self::ALL.iter().find(|backend| letters(backend.name()) == letters(text));
        found.copied().ok_or_else(|| {
            error!(InvalidArgument, "unknown back end {text:?}; known are level-zero, cuda, opencl")
        })
    }
}
