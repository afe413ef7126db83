//! Loads and stores at any alignment, and scratch space.

use std::mem::MaybeUninit;

pub(super) const CACHE_LINE: usize = 64;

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

/// Orders streaming stores before whatever tells another thread that they are done.
#[inline(always)]
pub(super) fn finish_streaming() {
    // SAFETY: every x86-64 has SSE. On ARM a release store orders them as it does any other.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence()
    }
}

/// How far ahead of their work the loops ask for data. The hardware alone is too slow to start on lines that
/// another core holds.
pub const PREFETCH_BYTES: usize = 4096;

macro_rules! prefetches {
    ($($(#[$doc:meta])* $name:ident: $x86:literal, $arm:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(address: *const u8) {
            // SAFETY: a prefetch never faults, and changes nothing that a program can see.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!($x86, in(reg) address, options(nostack, preserves_flags, readonly));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!($arm, in(reg) address, options(nostack, preserves_flags, readonly));
            }
        }
    )*};
}

prefetches! {
    /// Asks for a line that is needed at once. Like the other hints, it takes any address.
    prefetch: "prefetcht0 [{}]", "prfm pldl1keep, [{}]";
    /// Asks for one of many lines. The second-level cache can wait for more at a time than the first.
    prefetch_bulk: "prefetcht1 [{}]", "prfm pldl2keep, [{}]";
    /// Takes a line from whichever core has it.
    prefetch_for_writing: "prefetchw [{}]", "prfm pstl1keep, [{}]";
}
