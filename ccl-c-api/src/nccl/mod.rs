//! NCCL's ABI, as its `nccl.h` of version 2.32 declares it. `cargo xtask install` links this into libnccl.so.2.

mod boundary;
mod calls;
mod comm;
mod ending;
mod environment;
mod group;
mod joining;
mod memory;
mod queries;
mod task;
mod unsupported;
