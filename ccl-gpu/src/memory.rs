//! Memory that a device reaches, and places in it.

use std::{ffi::c_void, os::fd::OwnedFd};

/// The first byte of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// Device memory that has an address.
    Pointer(u64),
    /// A `cl_mem` and an offset in bytes.
    Object(*mut c_void, usize),
    /// Host memory. In a call it is always [`MemoryKind::Pinned`], and only ever one end of a copy.
    Host(*mut u8),
}

// SAFETY: a place is a name for memory; whoever submits it vouches for the access.
unsafe impl Send for Place {}
// SAFETY: as above.
unsafe impl Sync for Place {}

impl Place {
    /// The place that is `bytes` further on.
    pub fn at(self, bytes: usize) -> Self {
        match self {
            Self::Pointer(address) => Self::Pointer(address + bytes as u64),
            Self::Object(memory, offset) => Self::Object(memory, offset + bytes),
            Self::Host(address) => Self::Host(address.wrapping_add(bytes)),
        }
    }

    /// The address, or the offset in an object.
    pub fn address(self) -> u64 {
        match self {
            Self::Pointer(address) => address,
            Self::Object(_, offset) => offset as u64,
            Self::Host(address) => address as u64,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// On the device, and aligned to 64 bytes.
    Device,
    /// The same, for other devices to write while a kernel here reads it. It can be exported.
    PeerWritable,
    /// On the host, where the device reaches it at the same address. Its place is a [`Place::Host`].
    Pinned,
}

/// An allocation or an imported mapping, given back on drop. That may wait for all work of the device.
///
/// # Safety
/// The place is valid for the size that was asked for, until the drop.
pub unsafe trait Memory: Send + Sync {
    fn place(&self) -> Place;
}

/// A whole allocation. Two that are equal are the same memory, even after a free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub base: u64,
    pub bytes: u64,
    pub id: u64,
}

/// What lets another process map an allocation.
#[derive(Debug)]
pub struct Handle {
    pub bytes: [u8; 64],
    /// It travels over a Unix socket, so the importer gets one with another number.
    pub descriptor: Option<OwnedFd>,
}
