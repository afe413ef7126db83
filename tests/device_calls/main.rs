//! Calls on device memory, with real processes, on the back end that `TEST_DEVICE` names.

#[cfg(feature = "command")]
mod command;
mod cuda;
mod failures;
mod ordering;
mod rig;
mod shapes;
