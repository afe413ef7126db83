//! Device memory that a NIC reads and writes itself.

use crate::Result;
use std::{os::fd::OwnedFd, ptr::NonNull, sync::Arc};

/// The driver that device memory belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceInterface {
    Cuda,
    LevelZero,
}

/// One allocation on a device.
#[derive(Debug)]
pub struct DeviceMemory {
    pub interface: DeviceInterface,
    /// The `CUdevice`, or for Level Zero `driver << 16 | device`, both counted in the order of their listing.
    pub ordinal: u32,
    pub address: u64,
    pub bytes: usize,
    /// A dma-buf whose first byte is at `address`. Without one, the NIC needs a peer memory module in the kernel.
    pub dmabuf: Option<OwnedFd>,
}

/// A network whose direct sends and receives also take registered device memory, at any length.
pub trait DeviceNetwork: Send + Sync {
    fn takes(&self, interface: DeviceInterface) -> bool;

    /// This may call the device's driver, and so may `deregister`.
    fn register(&self, memory: DeviceMemory) -> Result<()>;

    /// Ends the registration that begins at `address`.
    fn deregister(&self, address: u64);

    fn is_registered(&self, data: *const u8) -> bool;

    /// Has the NIC copy bytes that have already arrived to the device, and waits for that.
    ///
    /// # Safety
    /// `to` is registered, and has room for the bytes.
    unsafe fn copy_to_device(&self, from: &[u8], to: NonNull<u8>) -> Result<()>;
}

/// Keeps device memory registered. It is dropped after the last transfer has ended, and before the memory is freed.
pub struct DeviceRegistration {
    pub(crate) network: Arc<dyn DeviceNetwork>,
    pub(crate) address: u64,
}

impl Drop for DeviceRegistration {
    fn drop(&mut self) {
        self.network.deregister(self.address);
    }
}
