//! Turns buffers into a [`Call`], checking their lengths.

use crate::raw::{Call, Collective, Collective::*};
use crate::{Communicator, Element, Op, Result};
use ccl_core::{comm::extent, error};
use std::ptr;

/// Elements in a row, on the host or on a device.
pub trait Run<T> {
    fn length(&self) -> usize;
    fn first(&self) -> *const u8;
}

pub trait Writable<T>: Run<T> {
    fn first_mut(&mut self) -> *mut u8;
}

impl<T> Run<T> for [T] {
    fn length(&self) -> usize {
        self.len()
    }

    fn first(&self) -> *const u8 {
        self.as_ptr().cast()
    }
}

impl<T> Writable<T> for [T] {
    fn first_mut(&mut self) -> *mut u8 {
        self.as_mut_ptr().cast()
    }
}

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
pub fn transfer<'a, T: Element>(collective: Collective, peer: usize, tag: u64) -> Call<'a> {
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
fn check_len<T>(name: &str, buffer: &(impl Run<T> + ?Sized), bytes: usize) -> Result<()> {
    if buffer.length() * size_of::<T>() != bytes {
        let (len, needed) = (buffer.length(), bytes / size_of::<T>());
        return Err(error!(InvalidArgument, "{name} has {len} elements, but {needed} are needed"));
    }
    Ok(())
}

/// One buffer as both input and output.
#[inline(always)]
pub fn in_place<T: Element>(
    comm: &Communicator,
    call: &mut Call,
    buffer: &mut (impl Writable<T> + ?Sized),
) -> Result<()> {
    let has_parts = match call.collective {
        Gather | Scatter => comm.rank() == call.root,
        other => matches!(other, Allgather | ReduceScatter | Alltoall),
    };
    call.count = if has_parts { part_of("buffer", buffer.length(), comm.size())? } else { buffer.length() };
    let mut offset = 0;
    if has_parts || call.collective == Allgatherv {
        let extent = extent(call, comm.rank(), comm.size())?;
        check_len("buffer", buffer, extent.larger())?;
        offset = extent.in_place.unwrap_or(0);
    }
    let start = buffer.first_mut();
    (call.input, call.output) = (start.wrapping_offset(-offset.min(0)), start.wrapping_offset(offset.max(0)));
    Ok(())
}

#[inline(always)]
pub fn apart<T: Element>(
    comm: &Communicator,
    call: &mut Call,
    input: &(impl Run<T> + ?Sized),
    output: &mut (impl Writable<T> + ?Sized),
) -> Result<()> {
    call.count = match call.collective {
        ReduceScatter | Scatter | Broadcast => output.length(),
        Alltoall => part_of("input", input.length(), comm.size())?,
        _ => input.length(),
    };
    let (extent, at_root) = (extent(call, comm.rank(), comm.size())?, comm.rank() == call.root);
    if at_root || !matches!(call.collective, Broadcast | Scatter) {
        check_len("input", input, extent.input)?;
    }
    if at_root || !matches!(call.collective, Reduce | Gather) {
        check_len("output", output, extent.output)?;
    }
    (call.input, call.output) = (input.first(), output.first_mut());
    Ok(())
}

#[inline(always)]
pub fn input_only<T: Element>(
    _: &Communicator,
    call: &mut Call,
    input: &(impl Run<T> + ?Sized),
) -> Result<()> {
    (call.input, call.count) = (input.first(), input.length());
    Ok(())
}
