//! Calls on device memory, with real processes, on the back end that `TEST_DEVICE` names.

#[cfg(feature = "command")]
mod command;
mod cuda;
mod failures;
#[cfg(feature = "command")]
mod level_zero;
mod ordering;
mod rig;
mod shapes;
mod trace;
mod windows;
