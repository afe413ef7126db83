//! Memory of other processes.

use super::abi::{BIAS_UNCACHED, IpcHandle};
use super::{LevelZero, memory::Memory};
use crate::{Handle, Place};
use ccl_core::{Error, ErrorExt, Result, error};
use rustix::{
    fd::{AsRawFd, BorrowedFd},
    io::fcntl_dupfd_cloexec,
};

impl LevelZero {
    pub fn ipc_handle(&self, base: u64) -> Result<Handle> {
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: the driver checks the address.
        unsafe { call!(zeMemGetIpcHandle(self.0.raw, base, &mut handle)) }?;
        if handle.descriptor() < 0 {
            return Err(error!(Device, "Level Zero: an IPC handle does not begin with a file descriptor"));
        }
        // SAFETY: the driver keeps the descriptor open until the handle is put back.
        let descriptor = unsafe { BorrowedFd::borrow_raw(handle.descriptor()) }.try_clone_to_owned();
        // At once, since a free closes the descriptor, and its number may be another handle's by a later time.
        // SAFETY: the handle is put once. A driver before API 1.6 keeps it until the memory is freed.
        unsafe { status!(zeMemPutIpcHandle(self.0.raw, handle)) };
        let descriptor = descriptor.map_err(Error::system("export device memory"))?;
        Ok(Handle { bytes: handle.0, descriptor: Some(descriptor) })
    }

    pub fn open_ipc_handle(
        &self,
        Handle { bytes: handle, descriptor }: Handle,
        bytes: u64,
    ) -> Result<Box<dyn crate::Memory>> {
        let mut descriptor =
            descriptor.ok_or_else(|| error!(Device, "an IPC handle came without its descriptor"))?;
        let (mut handle, mut address) = (IpcHandle(handle), 0);
        // Given the exporter's own number, the driver would fetch that descriptor from the exporter itself.
        if descriptor.as_raw_fd() == handle.descriptor() {
            descriptor =
                fcntl_dupfd_cloexec(&descriptor, 0).map_err(Error::system("import device memory"))?;
        }
        handle.set_descriptor(descriptor.as_raw_fd());
        // SAFETY: the descriptor is open during the call, after which the driver neither uses nor closes it.
        unsafe {
            call!(zeMemOpenIpcHandle(self.0.raw, self.0.gpu.device, handle, BIAS_UNCACHED, &mut address))
        }?;
        let memory = Memory { context: self.0.clone(), place: Place::Pointer(address), imported: true };
        // The handle of memory that is spread over the tiles of a composite card covers the first tile's part.
        if self.0.find(address).is_none_or(|found| found.end() < address.saturating_add(bytes)) {
            return Err(error!(Device, "Level Zero: an IPC handle covers only a part of its {bytes} bytes"));
        }
        Ok(Box::new(memory))
    }
}
