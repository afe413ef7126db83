//! The arguments of the calls that make communicators.

use super::Face;
use crate::{
    arguments::{array, natural, required},
    dispatch::{Comm, refuse},
    handles::Ref,
};
use ccl::{Options, Result, internal, raw::Collective};
use ccl_core::error;
use std::ffi::c_int;

const SPLIT_NOCOLOR: c_int = -1;

/// Neither API has a time limit, and servers idle in a broadcast for hours.
pub fn options() -> Options {
    internal::set_default(Options::new(), "CCL_TIMEOUT", "0")
}

/// The device of each rank of a `CommInitAll`.
///
/// # Safety
/// `list` is null or has `size` entries.
pub unsafe fn devices(list: *const c_int, size: usize) -> Result<impl Fn(usize) -> usize> {
    // SAFETY: by the caller's promise.
    let list = unsafe { array(list, if list.is_null() { 0 } else { size }, "devlist") }?;
    let list =
        list.iter().map(|&device| natural(device, "an entry of devlist")).collect::<Result<Vec<_>>>()?;
    Ok(move |rank| list.get(rank).copied().unwrap_or(rank))
}

/// Checks the place for a split's result, and its color. A split that is refused counts as a call.
pub fn split_arguments<T>(
    face: Face,
    comm: &Ref<Comm>,
    part: Option<T>,
    color: c_int,
) -> Result<(T, Option<u64>)> {
    let arguments = required(part, "newcomm").and_then(|part| match color {
        SPLIT_NOCOLOR => Ok((part, None)),
        0.. => Ok((part, Some(color as u64))),
        _ => Err(error!(
            InvalidArgument,
            "color is {color}, but must be {}_SPLIT_NOCOLOR or not negative",
            face.prefix.to_uppercase()
        )),
    });
    arguments.inspect_err(|error| drop(refuse(comm, Collective::Allgather, error.clone())))
}
