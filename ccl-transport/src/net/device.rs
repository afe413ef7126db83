//! Device memory, which all of a process's communicators can lend to the network once one has registered it.

use super::{Endpoint, Span, header::HEADER};
use ccl_core::Result;
use ccl_core::transport::{DeviceInterface, DeviceMemory, DeviceNetwork};
use std::ptr::NonNull;

impl Endpoint {
    pub(super) fn takes_any_device_memory(&self) -> bool {
        self.takes(DeviceInterface::Cuda) || self.takes(DeviceInterface::LevelZero)
    }
}

impl DeviceNetwork for Endpoint {
    fn takes(&self, interface: DeviceInterface) -> bool {
        self.lock().transfers.network.takes_device_memory(interface)
    }

    fn register(&self, memory: DeviceMemory) -> Result<()> {
        self.lock().transfers.network.register_device_memory(memory)
    }

    fn deregister(&self, address: u64) {
        if !self.made_in.is_inherited() {
            self.lock().transfers.network.deregister_device_memory(address);
        }
    }

    fn is_registered(&self, data: *const u8) -> bool {
        self.lock().transfers.network.is_device_memory(data)
    }

    unsafe fn copy_to_device(&self, from: &[u8], to: NonNull<u8>) -> Result<()> {
        let (len, transfers) = (from.len(), &mut self.lock().transfers);
        let buffer = transfers.take_buffer(len)?;
        // SAFETY: the buffer has that much room, and the caller vouches for `to`.
        let copied = unsafe {
            buffer.payload().as_ptr().copy_from_nonoverlapping(from.as_ptr(), len);
            transfers.copy(buffer.span(HEADER, len), Span { data: to, len, region: None })
        };
        transfers.recycle([buffer]);
        copied
    }
}
