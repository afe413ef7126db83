//! Loads and stores at any alignment, and scratch space.

use std::mem::MaybeUninit;

/// Unlike `read_unaligned`, going through this costs no call in a build with debug assertions.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// Reads the `T` that starts `offset` bytes after `base`, which must be valid.
#[inline(always)]
pub(super) unsafe fn load<T: Copy>(base: *const u8, offset: usize) -> T {
    // SAFETY: the caller vouches for the address.
    unsafe { (*base.wrapping_add(offset).cast::<Unaligned<T>>()).0 }
}

/// Writes the `T` that starts `offset` bytes after `base`, which must be valid.
#[inline(always)]
pub(super) unsafe fn store<T: Copy>(base: *mut u8, offset: usize, value: T) {
    // SAFETY: the caller vouches for the address.
    unsafe { (*base.wrapping_add(offset).cast::<Unaligned<T>>()).0 = value }
}

/// Uninitialised stack space that starts on a cache line.
#[repr(C, align(64))]
pub(super) struct Block(MaybeUninit<[u8; Block::BYTES]>);

impl Block {
    pub(super) const BYTES: usize = 4096;

    #[inline(always)]
    pub(super) fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline(always)]
    pub(super) fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}
