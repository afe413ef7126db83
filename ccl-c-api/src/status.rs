//! The status codes of `ccl_rs.h`, which is generated from this file too. oneCCL's codes are derived from them.

/// What a function returns. Later versions may add values.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub enum ccl_rs_status {
    CCL_RS_OK = 0,
    /// An argument was refused before anything was written. The communicator still works.
    CCL_RS_INVALID_ARGUMENT = 1,
    /// The call is not allowed here, as the end of a group that was never started.
    CCL_RS_INVALID_USAGE = 2,
    /// A CCL_* variable has a value that is not allowed.
    CCL_RS_BAD_SETTING = 3,
    /// The ranks could not find each other.
    CCL_RS_STARTUP_FAILED = 4,
    /// Ranks disagree on a call or a setting.
    CCL_RS_MISMATCH = 5,
    /// A rank that is needed died, left or cannot be reached.
    CCL_RS_RANK_LOST = 6,
    /// A live rank did not arrive in time.
    CCL_RS_TIMEOUT = 7,
    /// A rank aborted the communicator.
    CCL_RS_ABORTED = 8,
    /// The operating system or a network library refused something.
    CCL_RS_SYSTEM_ERROR = 9,
    /// A device or its driver failed, or is missing.
    CCL_RS_DEVICE_ERROR = 10,
    /// The library cannot do this.
    CCL_RS_UNSUPPORTED = 11,
    /// A bug in the library.
    CCL_RS_INTERNAL_ERROR = 12,
}
