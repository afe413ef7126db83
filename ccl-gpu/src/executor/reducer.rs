//! Single steps on a device, apart from any communicator: for tests of the kernels' arithmetic.

use super::direct::runtime::Runtime;
use crate::kernel::Combine;
use crate::{Command, Device, Execution, SideQueue};
use ccl_core::Result;
use std::sync::Arc;

enum Runner {
    Kernels(Runtime),
    Staged(Box<dyn SideQueue>),
}

pub struct Reducer(Runner);

impl Reducer {
    pub fn new(device: Arc<dyn Device>) -> Result<Self> {
        Ok(Self(match device.execution() {
            Execution::Kernels(device) => Runner::Kernels(Runtime::new(device)?),
            Execution::Staged(device) => Runner::Staged(device.side_queue(false)?),
        }))
    }

    /// Runs the step, and waits for it.
    ///
    /// # Safety
    /// Its operands are valid device memory.
    pub unsafe fn run(&mut self, combine: &Combine) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe {
            match &mut self.0 {
                Runner::Kernels(runtime) => runtime.combine(combine),
                Runner::Staged(queue) => {
                    let submitted = queue.submit(&[Command::Combine(combine.clone())]);
                    queue.finish().and(submitted)
                }
            }
        }
    }
}
