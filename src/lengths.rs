//! Gives a [`Call`] its buffers, checking their lengths. The typed calls and the Python package both use it.

use crate::plain_data::{PlainData, data_type};
use crate::raw::{Call, Collective, Collective::*};
use crate::{Element, Op, Result};
use ccl_core::comm::{Comm, extent};
use ccl_core::error;
use std::ptr;

/// Elements in a row. On a device, `start` may be only an offset.
#[derive(Clone, Copy)]
pub struct Span {
    /// The first element.
    pub start: *mut u8,
    /// In elements.
    pub len: usize,
    /// Whether it may be an output.
    pub is_writable: bool,
}

impl<T> From<&[T]> for Span {
    #[inline]
    fn from(slice: &[T]) -> Self {
        Self { start: slice.as_ptr().cast_mut().cast(), len: slice.len(), is_writable: false }
    }
}

impl<T> From<&mut [T]> for Span {
    #[inline]
    fn from(slice: &mut [T]) -> Self {
        Self { start: slice.as_mut_ptr().cast(), len: slice.len(), is_writable: true }
    }
}

impl Span {
    #[inline(always)]
    fn check(self, name: &str, call: &Call, bytes: usize, is_written: bool) -> Result<()> {
        if self.len.checked_mul(call.dtype.size()) != Some(bytes) {
            let needed = bytes / call.dtype.size();
            return Err(error!(InvalidArgument, "{name} has {} elements, but {needed} are needed", self.len));
        }
        if is_written && !self.is_writable {
            return Err(error!(InvalidArgument, "{name} is read-only"));
        }
        Ok(())
    }

    #[inline]
    fn part(self, name: &str, parts: usize) -> Result<usize> {
        let len = self.len;
        if !len.is_multiple_of(parts) {
            return Err(error!(
                InvalidArgument,
                "{name} has {len} elements, which {parts} ranks cannot share evenly"
            ));
        }
        Ok(len / parts)
    }
}

/// A call whose buffers are still to come.
#[inline]
pub fn bare<'a, T: PlainData>(collective: Collective) -> Call<'a> {
    Call::new(collective, ptr::null(), ptr::null_mut(), 0, data_type::<T>())
}

#[inline]
pub fn reduction<'a, T: Element>(collective: Collective, op: Op) -> Call<'a> {
    const { assert!(T::TYPE.size() == size_of::<T>(), "Element::TYPE has another size than the type") };
    Call::new(collective, ptr::null(), ptr::null_mut(), 0, T::TYPE).with_op(op)
}

#[inline]
pub fn transfer<'a, T: PlainData>(collective: Collective, peer: usize, tag: u64) -> Call<'a> {
    let mut call = bare::<T>(collective).with_root(peer);
    call.tag = tag;
    call
}

/// One buffer as both input and output.
#[inline(always)]
pub fn in_place(comm: &Comm, call: &mut Call, buffer: impl Into<Span>) -> Result<()> {
    let buffer = buffer.into();
    let has_parts = match call.collective {
        Gather | Scatter => comm.rank == call.root,
        other => matches!(other, Allgather | ReduceScatter | Alltoall),
    };
    call.count = if has_parts { buffer.part("buffer", comm.size())? } else { buffer.len };
    let mut offset = 0;
    if has_parts || !buffer.is_writable || matches!(call.collective, Allgatherv | Alltoallv) {
        let extent = extent(call, comm.rank, comm.size())?;
        let needs_output = || error!(InvalidArgument, "this collective needs an output of its own");
        let in_place = extent.in_place.ok_or_else(needs_output)?;
        buffer.check("buffer", call, extent.larger(), extent.output > 0)?;
        // Away from the root, the buffer of a gather is only this rank's part.
        offset = if extent.input.min(extent.output) == 0 { 0 } else { in_place };
    }
    call.input = buffer.start.wrapping_offset(-offset.min(0));
    call.output = buffer.start.wrapping_offset(offset.max(0));
    Ok(())
}

/// Whether this rank looks at the input, and at the output, of a call that is not in place.
#[inline(always)]
pub fn used_buffers(comm: &Comm, call: &Call) -> [bool; 2] {
    let is_root = comm.rank == call.root;
    [
        is_root || !matches!(call.collective, Broadcast | Scatter),
        is_root || !matches!(call.collective, Reduce | Gather),
    ]
}

/// An input and an output of their own.
#[inline(always)]
pub fn apart(comm: &Comm, call: &mut Call, input: impl Into<Span>, output: impl Into<Span>) -> Result<()> {
    let (input, output) = (input.into(), output.into());
    call.count = match call.collective {
        ReduceScatter | Scatter | Broadcast => output.len,
        Alltoall => input.part("input", comm.size())?,
        _ => input.len,
    };
    let extent = extent(call, comm.rank, comm.size())?;
    let [uses_input, uses_output] = used_buffers(comm, call);
    if uses_input {
        input.check("input", call, extent.input, false)?;
    }
    if uses_output {
        output.check("output", call, extent.output, true)?;
    }
    (call.input, call.output) = (input.start, output.start);
    Ok(())
}

#[inline(always)]
pub fn input_only(_: &Comm, call: &mut Call, input: impl Into<Span>) -> Result<()> {
    let input = input.into();
    (call.input, call.count) = (input.start, input.len);
    Ok(())
}
