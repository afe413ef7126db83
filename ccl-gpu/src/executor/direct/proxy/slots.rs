//! The memory of the slots between a kernel and the proxy.

use crate::{KernelDevice, Memory, MemoryKind, Place};
use ccl_core::transport::DeviceRegistration;
use ccl_core::{Result, comm::Comm, log};

/// Drivers export whole pages of this size, and carve smaller allocations out of a pool.
const DEVICE_PAGE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotMemory {
    Pinned,
    /// On the device, where the NIC reads and writes it.
    Registered,
}

impl SlotMemory {
    /// The two ends of a message need not choose alike.
    pub fn for_peer(comm: &Comm, device: &dyn KernelDevice, peer: usize) -> Self {
        if comm.takes_device_memory(peer, device.interface()) { Self::Registered } else { Self::Pinned }
    }

    /// Memory that the network refuses is replaced by pinned memory.
    pub fn allocate(self, comm: &Comm, device: &dyn KernelDevice, bytes: usize) -> Result<Box<dyn Memory>> {
        if self == Self::Registered {
            match RegisteredMemory::new(comm, device, bytes.next_multiple_of(DEVICE_PAGE_BYTES)) {
                Ok(memory) => return Ok(Box::new(memory)),
                Err(error) => {
                    log!(Info, "rank {}: device data passes through host memory: {error}", comm.rank)
                }
            }
        }
        device.allocate(MemoryKind::Pinned, bytes)
    }
}

struct RegisteredMemory {
    /// Dropped first.
    _registration: DeviceRegistration,
    memory: Box<dyn Memory>,
}

impl RegisteredMemory {
    fn new(comm: &Comm, device: &dyn KernelDevice, bytes: usize) -> Result<Self> {
        let memory = device.allocate(MemoryKind::PeerWritable, bytes)?;
        let described = device.describe_for_network(memory.place().address(), bytes);
        Ok(Self { _registration: comm.register_device_memory(described)?, memory })
    }
}

// SAFETY: it keeps the allocation.
unsafe impl Memory for RegisteredMemory {
    fn place(&self) -> Place {
        self.memory.place()
    }
}
