//! What oneCCL's face keeps beside a communicator, whichever face made it.

use ccl::DataType;
use ccl_core::sync::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::c_int,
};

#[derive(Default)]
pub struct State {
    pub device: c_int,
    /// From `onecclCommInitAll`: one thread may drive all ranks, one after another.
    pub single_process: bool,
    pub operators: Mutex<BTreeMap<c_int, PreMulSum>>,
    pub registrations: Mutex<BTreeSet<usize>>,
}

#[derive(Clone, Copy)]
pub struct PreMulSum {
    pub dtype: DataType,
    pub factor: f64,
    /// The address of a factor in device memory, which is read when the queue comes to a call.
    pub factor_at: Option<usize>,
}
