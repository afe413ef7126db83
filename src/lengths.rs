//! Turns slices into a [`Call`], checking their lengths.

use crate::raw::{Call, Collective, Collective::*};
use crate::{Communicator, Element, Op, Result};
use ccl_core::{comm::extent, error};
use std::ptr;

/// A call whose buffers are still to come.
#[inline]
pub fn bare<'a, T: Element>(collective: Collective) -> Call<'a> {
    const { assert!(T::TYPE.size() == size_of::<T>(), "Element::TYPE has another size than the type") };
    Call::new(collective, ptr::null(), ptr::null_mut(), 0, T::TYPE)
}

#[inline]
pub fn reduction<'a, T: Element>(collective: Collective, op: Op) -> Call<'a> {
    bare::<T>(collective).with_op(op)
}

#[inline]
pub fn exchange<'a, T: Element>(collective: Collective, peer: usize, tag: u64) -> Call<'a> {
    let mut call = bare::<T>(collective).with_root(peer);
    call.tag = tag;
    call
}

#[inline]
fn part_of(name: &str, len: usize, parts: usize) -> Result<usize> {
    if !len.is_multiple_of(parts) {
        return Err(error!(
            InvalidArgument,
            "{name} has {len} elements, which {parts} ranks cannot share evenly"
        ));
    }
    Ok(len / parts)
}

#[inline]
fn check_len<T>(name: &str, buffer: &[T], bytes: usize) -> Result<()> {
    if size_of_val(buffer) != bytes {
        let (len, needed) = (buffer.len(), bytes / size_of::<T>());
        return Err(error!(InvalidArgument, "{name} has {len} elements, but {needed} are needed"));
    }
    Ok(())
}

/// One buffer as both input and output.
#[inline(always)]
pub fn in_place<T: Element>(comm: &Communicator, call: &mut Call, buffer: &mut [T]) -> Result<()> {
    let has_parts = match call.collective {
        Gather | Scatter => comm.rank() == call.root,
        other => matches!(other, Allgather | ReduceScatter | Alltoall),
    };
    call.count = if has_parts { part_of("buffer", buffer.len(), comm.size())? } else { buffer.len() };
    let mut offset = 0;
    if has_parts || call.collective == Allgatherv {
        let extent = extent(call, comm.rank(), comm.size())?;
        check_len("buffer", buffer, extent.larger())?;
        offset = extent.in_place.unwrap_or(0);
    }
    let start = buffer.as_mut_ptr().cast::<u8>();
    (call.input, call.output) = (start.wrapping_offset(-offset.min(0)), start.wrapping_offset(offset.max(0)));
    Ok(())
}

#[inline(always)]
pub fn apart<T: Element>(comm: &Communicator, call: &mut Call, input: &[T], output: &mut [T]) -> Result<()> {
    call.count = match call.collective {
        ReduceScatter | Scatter | Broadcast => output.len(),
        Alltoall => part_of("input", input.len(), comm.size())?,
        _ => input.len(),
    };
    let (extent, at_root) = (extent(call, comm.rank(), comm.size())?, comm.rank() == call.root);
    if at_root || !matches!(call.collective, Broadcast | Scatter) {
        check_len("input", input, extent.input)?;
    }
    if at_root || !matches!(call.collective, Reduce | Gather) {
        check_len("output", output, extent.output)?;
    }
    (call.input, call.output) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
    Ok(())
}

#[inline(always)]
pub fn input_only<T: Element>(_: &Communicator, call: &mut Call, input: &[T]) -> Result<()> {
    (call.input, call.count) = (input.as_ptr().cast(), input.len());
    Ok(())
}
