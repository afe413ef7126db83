//! Moves bytes unchanged.

use super::{
    group::{Output, Twice},
    isa::Isa,
    memory::{CACHE_LINE, PREFETCH_BYTES, finish_streaming, load, prefetch, store},
    simd::{self, Vector},
};

/// Up to here a copy is a few moves at the place of the call.
const SHORT: usize = 2 * CACHE_LINE;

/// Copies `bytes` bytes to each destination that is not `source` itself.
///
/// `stream_first` writes the first destination past the caches.
///
/// # Safety
/// Every pointer is valid for `bytes` bytes, and a destination overlaps nothing unless it is `source`.
#[inline]
pub unsafe fn copy(source: *const u8, destinations: &[*mut u8], bytes: usize, stream_first: bool) {
    let mut stream = stream_first;
    for &destination in destinations {
        if destination.cast_const() != source {
            // SAFETY: the caller vouches for both.
            unsafe { copy_one(source, destination, bytes, stream) }
        }
        stream = false;
    }
    if stream_first {
        finish_streaming();
    }
}

/// Copies between valid buffers that do not overlap. A stream needs [`finish_streaming`] afterwards.
#[inline(always)]
pub(super) unsafe fn copy_one(from: *const u8, to: *mut u8, bytes: usize, stream: bool) {
    // SAFETY: the caller vouches for the buffers.
    unsafe { if bytes <= SHORT { short(from, to, bytes) } else { long(from, to, bytes, stream) } }
}

#[inline(always)]
unsafe fn short(from: *const u8, to: *mut u8, bytes: usize) {
    /// Covers one to two times the size of `T`.
    #[inline(always)]
    unsafe fn both_ends<T: Copy>(from: *const u8, to: *mut u8, bytes: usize) {
        let last = bytes.wrapping_sub(size_of::<T>());
        // SAFETY: both lie within `bytes`.
        unsafe {
            store::<T>(to, 0, load(from, 0));
            store::<T>(to, last, load(from, last));
        }
    }
    // SAFETY: the caller vouches for the buffers.
    unsafe {
        match bytes {
            8..=16 => both_ends::<u64>(from, to, bytes),
            0 => {}
            1 => both_ends::<u8>(from, to, bytes),
            2..=3 => both_ends::<u16>(from, to, bytes),
            4..=7 => both_ends::<u32>(from, to, bytes),
            17..=32 => both_ends::<[u8; 16]>(from, to, bytes),
            33..=64 => both_ends::<[u8; 32]>(from, to, bytes),
            _ => both_ends::<[u8; 64]>(from, to, bytes),
        }
    }
}

#[cfg(target_arch = "x86_64")]
unsafe fn long(from: *const u8, to: *mut u8, bytes: usize, stream: bool) {
    /// Below this, starting the microcode costs more than it gains.
    const STRING_MOVE_BYTES: usize = 4096;

    #[target_feature(enable = "avx2")]
    unsafe fn avx2(from: *const u8, to: *mut u8, bytes: usize, stream: bool) {
        // SAFETY: the caller vouches for the CPU and the buffers.
        unsafe { by_vectors::<simd::x86::Avx2>(from, to, bytes, stream) }
    }

    // On Zen 3, `rep movsb` (and so glibc's memcpy) is 16 times slower if the destination is 1 to 31
    // bytes further into its page than the source: just where malloc puts a large buffer.
    let is_just_ahead = (1..CACHE_LINE).contains(&(to.addr().wrapping_sub(from.addr()) % 4096));
    let suits_string_move = bytes >= STRING_MOVE_BYTES && !stream && !is_just_ahead;
    // SAFETY: the caller vouches for the buffers, and every x86 set of kernels includes AVX2.
    unsafe {
        if suits_string_move {
            std::arch::asm!(
                "rep movsb",
                inout("rsi") from => _, inout("rdi") to => _, inout("rcx") bytes => _,
                options(nostack, preserves_flags),
            );
        } else if Isa::best() == Isa::Portable {
            to.copy_from_nonoverlapping(from, bytes);
        } else {
            avx2(from, to, bytes, stream);
        }
    }
}

#[cfg(target_arch = "aarch64")]
unsafe fn long(from: *const u8, to: *mut u8, bytes: usize, stream: bool) {
    // SAFETY: the caller vouches for the buffers, and the CPU is asked.
    unsafe {
        if stream && Isa::best() == Isa::Neon {
            by_vectors::<simd::neon::Neon>(from, to, bytes, true);
        } else {
            to.copy_from_nonoverlapping(from, bytes);
        }
    }
}

/// Copies more than [`SHORT`] bytes, writing whole cache lines in the middle.
#[inline(always)]
unsafe fn by_vectors<V: Vector>(from: *const u8, to: *mut u8, bytes: usize, stream: bool) {
    let width = size_of::<V>();
    let mut done = to.addr().wrapping_neg() % CACHE_LINE;
    // SAFETY: every piece lies within `bytes`, and `to + done` starts a cache line.
    unsafe {
        short(from, to, done);
        while bytes.wrapping_sub(done) >= 4 * width {
            let (from, to) = (from.wrapping_add(done), to.wrapping_add(done));
            if bytes.wrapping_sub(done) > PREFETCH_BYTES {
                prefetch(from.wrapping_add(PREFETCH_BYTES));
                prefetch(from.wrapping_add(PREFETCH_BYTES + CACHE_LINE));
            }
            let vector = |place| load::<V>(from, place * width);
            let vectors = Twice(Twice(vector(0), vector(1)), Twice(vector(2), vector(3)));
            if stream {
                vectors.stream(to)
            } else {
                vectors.store(to)
            }
            done = done.wrapping_add(4 * width);
        }
        short(from.wrapping_add(done), to.wrapping_add(done), bytes - done);
    }
}
