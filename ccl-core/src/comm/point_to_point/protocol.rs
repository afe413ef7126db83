//! The messages of a send. A small one is eager: it goes at once, with its data. A large one sends a request to send
//! (RTS), and its data follows the receiver's clear to send (CTS), so until then it costs the receiver little.

use crate::{DataType, Error, ErrorExt, error, transport::Message};
use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A header and all the data.
    Eager,
    /// A header.
    Rts,
    /// Empty: the receiver is ready for the RTS of this number.
    Cts,
    /// Data for the oldest cleared RTS that is not complete.
    Data,
}

impl Kind {
    /// `number` tells a rank's RTS messages apart.
    pub fn stamp(self, number: u64) -> u64 {
        number << 2 | self as u64
    }

    pub fn of(stamp: u64) -> (Self, u64) {
        ([Self::Eager, Self::Rts, Self::Cts, Self::Data][stamp as usize & 3], stamp >> 2)
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub tag: u64,
    pub count: u64,
    pub dtype: u64,
}

pub const HEADER_BYTES: usize = size_of::<Header>();

impl Header {
    /// The first argument that differs, by name, with its value here and in `other`.
    #[inline]
    pub fn difference(self, other: Self) -> Option<(&'static str, [String; 2])> {
        if self.dtype != other.dtype {
            return Some(("type", [self, other].map(|it| DataType::from_code(it.dtype as u32).to_string())));
        }
        (self.count != other.count).then(|| ("count", [self, other].map(|it| it.count.to_string())))
    }
}

/// What comes with a header.
pub enum Body<Data> {
    Eager(Data),
    /// The number by which to clear it.
    Rts(u64),
}

pub fn protocol_error(peer: usize) -> Error {
    error!(Mismatch, "rank {peer} sent a message that fits no send or receive").blaming(peer)
}

/// The header that a message starts with, and the rest.
///
/// # Safety
/// The message is not released while the bytes are in use.
pub unsafe fn open<'a>(message: Message) -> Option<(Header, &'a [u8])> {
    // SAFETY: by the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(message.data.as_ptr(), message.len) };
    let (header, data) = bytes.split_at_checked(HEADER_BYTES)?;
    Some((bytemuck::pod_read_unaligned(header), data))
}
