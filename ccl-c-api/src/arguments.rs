//! Checks of the arguments that both C faces take.

use ccl::Result;
use ccl_core::error;
use std::ffi::{CStr, c_char, c_int};

/// A larger `size` is taken for one that was never set.
const MAX_STRUCT: usize = 4096;

#[inline]
pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| error!(InvalidArgument, "{name} is null"))
}

#[inline]
pub fn non_null<T>(pointer: *const T, name: &str) -> Result<*mut T> {
    required((!pointer.is_null()).then_some(pointer.cast_mut()), name)
}

/// A rank or a count of them.
#[inline]
pub fn natural(number: c_int, name: &str) -> Result<usize> {
    usize::try_from(number).map_err(|_| error!(InvalidArgument, "{name} is {number}, but cannot be negative"))
}

/// # Safety
/// `first` is null or has `length` entries, which stay as they are for `'a`.
pub unsafe fn array<'a, T>(first: *const T, length: usize, name: &str) -> Result<&'a [T]> {
    if length == 0 {
        return Ok(&[]);
    }
    let first = non_null(first, name)?;
    // SAFETY: by the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(first, length) })
}

/// # Safety
/// `start` is null or a C string.
pub unsafe fn text(start: *const c_char, name: &str) -> Result<String> {
    let start = non_null(start, name)?;
    // SAFETY: by the caller's promise.
    let text = unsafe { CStr::from_ptr(start) };
    text.to_str().map(str::to_owned).map_err(|_| error!(InvalidArgument, "{name} is not UTF-8: {text:?}"))
}

/// Reads a struct that starts with its size, from a caller that may know more fields than this version does.
///
/// # Safety
/// `given` is as long as it says.
pub unsafe fn sized<'a, T>(given: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: by the caller's promise.
    let size = unsafe { array(given.cast::<usize>(), 1, name) }?[0];
    if !(size_of::<T>()..=MAX_STRUCT).contains(&size) {
        return Err(error!(
            InvalidArgument,
            "{name}->size is {size}; set it to the struct's sizeof, {}",
            size_of::<T>()
        ));
    }
    // SAFETY: by the caller's promise.
    let bytes = unsafe { array(given.cast::<u8>(), size, name) }?;
    if bytes[size_of::<T>()..].iter().any(|&byte| byte != 0) {
        return Err(error!(Unsupported, "{name} sets a field that needs a newer version of ccl-rs"));
    }
    // SAFETY: it is long enough.
    Ok(unsafe { &*given })
}
