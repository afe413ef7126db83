//! What oneCCL's C API and NCCL's have in common. The first follows the second in its numbers for types and operators,
//! in its arguments, and in a communicator's life. They differ in their queues, their result codes and their start-up.

pub mod calls;
pub mod communicator;
mod face;
pub mod operators;

pub use face::Face;
