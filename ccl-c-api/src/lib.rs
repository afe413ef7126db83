//! The C faces of the library. They translate and keep no logic of their own.
//!
//! `native` is `ccl_rs.h`, `oneccl` is `oneapi/ccl.h` and `nccl` is NCCL's `nccl.h`. `oneapi/ccl.hpp` is headers alone.
//! Every exported function takes pointers that are null or valid as its header describes, and any handle.
#![allow(non_camel_case_types, non_snake_case)]

mod arguments;
mod boundary;
mod comm_state;
mod dispatch;
mod handles;
mod native;
#[cfg(feature = "nccl")]
mod nccl;
mod oneccl;
mod status;
mod sycl;
mod threads;
mod translation;
