//! Command lists of our own. They are not in-order, which older drivers lack: barriers give the order.

use super::{
    Context,
    abi::*,
    api::{Owned, Raw, api},
    engines::Engine,
    event::Event,
};
use crate::Command;
use ccl_core::Result;
use std::ptr;

/// Stops later commands until `after` is signalled, or without one until all earlier commands have finished.
///
/// # Safety
/// No other thread is using the list, and the events are of its context and outlive the barrier.
pub unsafe fn barrier(list: Raw, signal: Option<&Event>, after: Option<&Event>) -> Result<()> {
    let signal = signal.map_or(Raw::NULL, |event| event.raw);
    let (count, waits) = after.map_or((0, ptr::null()), |event| (1, &raw const event.raw));
    // SAFETY: by this function's contract.
    unsafe { call!(zeCommandListAppendBarrier(list, signal, count, waits)) }
}

/// Appends the commands, each to start when the one before has finished.
///
/// # Safety
/// The list is of this context, no other thread is using it, and the operands are valid whenever it runs.
pub unsafe fn append(context: &Context, list: Raw, commands: &[Command]) -> Result<()> {
    for (index, command) in commands.iter().enumerate() {
        // SAFETY: by this function's contract.
        unsafe {
            if index > 0 {
                barrier(list, None, None)?;
            }
            match command {
                Command::Copy { from, to, bytes } => {
                    let (from, to) = (from.address(), to.address());
                    call!(zeCommandListAppendMemoryCopy(list, to, from, *bytes, Raw::NULL, 0, ptr::null()))?
                }
                Command::Combine(combine) => context.kernel(combine.format())?.append(list, combine)?,
            }
        }
    }
    Ok(())
}

impl Context {
    pub fn immediate_list(&self, Engine { device, ordinal, index, priority }: Engine) -> Result<Owned> {
        let desc = QueueDesc { ordinal, index, priority, mode: MODE_ASYNCHRONOUS, ..Default::default() };
        // SAFETY: the context and device are alive, and the list is new.
        unsafe {
            let list = Owned::new(api()?.zeCommandListDestroy, |out| {
                call!(zeCommandListCreateImmediate(self.raw, device, &desc, out))
            })?;
            // The validation layer takes a new immediate list for closed until it has been reset.
            call!(zeCommandListReset(list.raw))?;
            Ok(list)
        }
    }

    /// A closed list of the commands, for a compute engine.
    ///
    /// # Safety
    /// The operands are valid now, and whenever the list runs.
    pub unsafe fn recorded_list(&self, engine: Engine, commands: &[Command]) -> Result<Owned> {
        let desc = ListDesc { ordinal: engine.ordinal, ..Default::default() };
        // SAFETY: the context and device are alive, and the list is new.
        unsafe {
            let list = Owned::new(api()?.zeCommandListDestroy, |out| {
                call!(zeCommandListCreate(self.raw, engine.device, &desc, out))
            })?;
            append(self, list.raw, commands)?;
            call!(zeCommandListClose(list.raw))?;
            Ok(list)
        }
    }
}
