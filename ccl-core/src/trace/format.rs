//! The trace file, as docs/trace-format.md describes it: a header, and then records in postcard's encoding.
//! The order of variants and fields is the format. Any change to it needs a new [`VERSION`].

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

pub const EXTENSION: &str = "ccltrace";
pub const MAGIC: [u8; 8] = *b"CCLTRACE";
pub const VERSION: u32 = 1;

/// How many shapes a file has defined at one time.
pub const SHAPES: usize = 128;

/// A longer text is cut, so that no record is longer than [`MAX_RECORD`].
pub const MAX_TEXT: usize = 2000;
pub const MAX_RECORD: usize = 8 << 10;

/// Little-endian.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub magic: [u8; 8],
    pub version: u32,
    /// The `errno` for which the writer gave up, or 0.
    pub gave_up: u32,
    /// The least length of a file that was not cut off.
    pub length: u64,
}

/// Each is followed by its time: the signed nanoseconds of `CLOCK_MONOTONIC` since the record before, or since 0.
/// `comm` is the number that [`Join`](Self::Join) gave, and ranks are that communicator's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record<'a> {
    /// The zeros after the last record.
    Padding,
    /// The first record. Files with the same `clock` have the same `CLOCK_MONOTONIC`.
    Process {
        pid: u32,
        host: &'a str,
        clock: &'a str,
        unix_time: u64,
    },
    Join {
        comm: u32,
        id: u64,
        rank: u32,
        size: u32,
    },
    Leave {
        comm: u32,
    },
    /// Defines a slot until it is defined again.
    Shape {
        slot: u8,
        shape: Shape<'a>,
    },
    /// A collective has its turn.
    Begin {
        slot: u8,
        number: u64,
    },
    /// The collective that began last on this communicator has ended.
    End {
        comm: u32,
        waited: u64,
        failed: bool,
    },
    /// A send or receive has started.
    Post {
        slot: u8,
        number: u64,
        tag: u64,
    },
    Done {
        comm: u32,
        number: u64,
        source: Option<u32>,
        failed: bool,
    },
    Failure {
        comm: u32,
        blamed: Option<u32>,
        message: &'a str,
    },
    /// More bytes have been sent to `peer`.
    Traffic {
        comm: u32,
        peer: u32,
        bytes: u64,
    },
    /// This rank has left a barrier that only serves to compare clocks.
    Meeting {
        comm: u32,
        round: u32,
        duration: u64,
    },
    /// At the record's time, a device's queue reached a call.
    Device(Device<'a>),
    Open {
        range: u64,
        thread: u32,
        name: &'a str,
    },
    Close {
        range: u64,
    },
}

/// What calls that are alike have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape<'a> {
    pub comm: u32,
    pub name: &'a str,
    pub dtype: &'a str,
    pub op: &'a str,
    /// The root, or the peer of a send or receive.
    pub peer: Option<u32>,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub algorithm: &'a str,
    pub transport: &'a str,
    /// No rank can leave the call before all have entered it.
    pub synchronises: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device<'a> {
    pub comm: u32,
    /// The collective's number; 0 for sends and receives.
    pub number: u64,
    pub name: &'a str,
    pub device: &'a str,
    pub algorithm: &'a str,
    pub bytes: u64,
    /// The start and the end of the device's work, in nanoseconds after the record's time, if it had any.
    pub work: Option<[i64; 2]>,
}

/// The start of `text` that a record can hold.
pub fn clipped(text: &str) -> &str {
    let end = (0..=MAX_TEXT.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or(0)]
}

/// The first record of `bytes`, the time since the one before, and the bytes that follow.
pub fn decode(bytes: &[u8]) -> Option<(Record<'_>, i64, &[u8])> {
    postcard::take_from_bytes(bytes).ok().map(|((record, step), rest)| (record, step, rest))
}

/// The tags of the records that every collective has, which [`put_number`] encodes in a third of postcard's time.
pub const BEGIN: u8 = 5;
pub const END: u8 = 6;
pub const MAX_NUMBER: usize = 10;

/// Encodes a field, and gives the place after it. A flag or a slot is the same as a number.
///
/// # Safety
/// There is room for [`MAX_NUMBER`] bytes.
#[inline(always)]
pub unsafe fn put_number(mut place: *mut u8, mut number: u64) -> *mut u8 {
    // SAFETY: by the caller's promise.
    unsafe {
        while number >= 0x80 {
            place.write(number as u8 | 0x80);
            (place, number) = (place.add(1), number >> 7);
        }
        place.write(number as u8);
        place.add(1)
    }
}

/// `None` if `room` is too short.
pub fn encode<'a>(record: &Record, step: i64, room: &'a mut [u8]) -> Option<&'a [u8]> {
    postcard::to_slice(&(record, step), room).ok().map(|bytes| &*bytes)
}
