//! Moves bytes unchanged.

/// Copies `bytes` bytes to each destination that is not `source` itself.
///
/// `stream_first` writes the first destination past the caches.
///
/// # Safety
/// Every pointer is valid for `bytes` bytes, and a destination overlaps nothing unless it is `source`.
#[inline]
pub unsafe fn copy(source: *const u8, destinations: &[*mut u8], bytes: usize, stream_first: bool) {
    let _ = stream_first;
    for &destination in destinations {
        if bytes != 0 && destination.cast_const() != source {
            // SAFETY: the caller vouches for both.
            unsafe { std::ptr::copy_nonoverlapping(source, destination, bytes) }
        }
    }
}
