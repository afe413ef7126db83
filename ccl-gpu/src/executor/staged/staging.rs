//! The memory that staged collectives pass through: a pinned ring, and on the device a step's messages, a running
//! total and the plan's scratch, in that order.

use crate::executor::slabs::allocation_for;
use crate::{Device, Memory, MemoryKind, Place, opencl::OPERANDS};
use ccl_core::{Result, executor::Schedule};

/// How many of its largest steps a call can have under way.
const LARGE_STEPS_IN_FLIGHT: usize = 6;

/// Each message starts on such a boundary.
pub fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(256)
}

/// The bytes that a schedule needs. They depend on its chunk, and not on the call's size.
#[derive(Clone, Copy)]
pub struct Needs {
    /// All messages of one step.
    messages: usize,
    /// The running total of a step that has more sources than the kernel takes.
    carry: usize,
    /// One copy of the scratch, which chunks take in turn.
    scratch: usize,
    scratch_copies: usize,
}

impl Needs {
    pub fn of(schedule: &Schedule) -> Self {
        let block = schedule.chunking.block * schedule.chunking.partial_width;
        let (scratch, scratch_copies) = (schedule.scratch_bytes().iter().sum(), schedule.scratch_copies);
        let mut needs = Self { messages: 0, carry: 0, scratch, scratch_copies };
        for step in &schedule.plan.steps {
            let (message, sends) = (aligned(step.blocks.count() * block), step.receivers().next().is_some());
            needs.messages = needs.messages.max((step.senders().count() + usize::from(sends)) * message);
            needs.carry = needs.carry.max(if step.sources.len() > OPERANDS { message } else { 0 });
        }
        needs
    }

    pub fn carry_offset(self) -> usize {
        self.messages
    }

    pub fn scratch_offset(self, chunk: usize) -> usize {
        self.messages + self.carry + chunk % self.scratch_copies * self.scratch
    }

    fn ring_bytes(self) -> usize {
        LARGE_STEPS_IN_FLIGHT * self.messages
    }

    fn device_bytes(self) -> usize {
        self.messages + self.carry + self.scratch_copies * self.scratch
    }
}

/// A communicator's staging memory, which its collectives use one after the other.
pub struct Staging {
    ring: Box<dyn Memory>,
    pub ring_bytes: usize,
    on_device: Box<dyn Memory>,
    device_bytes: usize,
}

impl Staging {
    /// At least as large as `old`.
    pub fn new(device: &dyn Device, needs: Needs, old: Option<&Self>) -> Result<Self> {
        let ring_bytes = allocation_for(needs.ring_bytes()).max(old.map_or(0, |old| old.ring_bytes));
        let device_bytes = allocation_for(needs.device_bytes()).max(old.map_or(0, |old| old.device_bytes));
        let ring = device.allocate(MemoryKind::Pinned, ring_bytes)?;
        let on_device = device.allocate(MemoryKind::Device, device_bytes)?;
        Ok(Self { ring, ring_bytes, on_device, device_bytes })
    }

    pub fn holds(&self, needs: Needs) -> bool {
        needs.ring_bytes() <= self.ring_bytes && needs.device_bytes() <= self.device_bytes
    }

    pub fn ring(&self) -> Place {
        self.ring.place()
    }

    pub fn on_device(&self) -> Place {
        self.on_device.place()
    }
}
