//! The start of every eager message.

use super::{EAGER_TAG, Limits, MAX_STRIPES, NodeId, with_port};
use bytemuck::{Pod, Zeroable};

/// A whole cache line, so that a payload behind it is aligned for any type.
pub const HEADER: usize = size_of::<Header>();
const _: () = assert!(HEADER == 64 && cfg!(target_endian = "little"));

/// A sender may cut a body into so many pieces, whatever the receiver would do.
const MAX_PIECES: u32 = 2 * MAX_STRIPES;

pub const MESSAGE: u8 = 1;
/// An eager message that only returns credit.
pub const CREDIT: u8 = 2;
/// An eager message from one network to another, which is for no transport.
pub const OFFER: u8 = 3;

/// One rank's end of one transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct TransportId {
    pub communicator: [u64; 2],
    pub lane: u32,
    pub rank: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub sender: NodeId,
    pub to: TransportId,
    pub stamp: u64,
    pub from: u32,
    pub kind: u8,
    /// Where the pieces went.
    pub port: u8,
    /// Into how many pieces of equal length the body is cut.
    pub pieces: u16,
    pub sequence: u32,
    pub len: u32,
    /// The tag of the body's first piece, or `EAGER_TAG` if the payload is right here.
    pub tag: u32,
    /// All the credit that the sender has ever returned on this queue, so a late header does no harm.
    pub credit: u32,
}

impl Header {
    /// The header of a well-formed eager message.
    pub fn parse(eager: &[u8], limits: &Limits) -> Option<Self> {
        let (header, payload) = eager.split_at_checked(HEADER)?;
        let header: Self = bytemuck::pod_read_unaligned(header);
        let len = header.len as usize;
        let sound = match (header.kind, header.tag) {
            (CREDIT, _) => payload.is_empty(),
            (OFFER, _) => true,
            (MESSAGE, EAGER_TAG) => payload.len() == len,
            (MESSAGE, tag) => {
                let pieces = u32::from(header.pieces);
                payload.is_empty()
                    && (1..=limits.message_bytes).contains(&len)
                    && (1..=limits.pieces(len).max(MAX_PIECES).min(header.len)).contains(&pieces)
                    && tag.checked_add(pieces - 1).is_some_and(|last| last <= limits.max_tag)
            }
            _ => false,
        };
        (sound && usize::from(header.port) < limits.ports).then_some(header)
    }

    /// The tag of the body's first piece, as the network takes it.
    pub fn first_tag(&self) -> u32 {
        with_port(self.port.into(), self.tag)
    }
}

impl Limits {
    pub(super) fn pieces(&self, len: usize) -> u32 {
        len.div_ceil(self.piece_bytes) as u32
    }

    pub(super) fn is_eager(&self, len: usize) -> bool {
        HEADER + len <= self.eager_bytes
    }
}
