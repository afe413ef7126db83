//! Shields the kernels from the caller's flush-to-zero, rounding and trap settings.

use std::marker::PhantomData;

/// While this lives, the thread computes as IEEE 754 does by default.
pub struct StandardFloatMode {
    callers: register::Word,
    this_thread: PhantomData<*const ()>,
}

impl StandardFloatMode {
    /// Only reads the register if the mode is right already, as writing it stalls the pipeline.
    #[inline(always)]
    pub fn enter() -> Self {
        let callers = register::read();
        if !register::is_standard(callers) {
            register::write(register::STANDARD);
        }
        Self { callers, this_thread: PhantomData }
    }
}

impl Drop for StandardFloatMode {
    #[inline(always)]
    fn drop(&mut self) {
        if !register::is_standard(self.callers) {
            register::write(self.callers);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
pub(super) mod register {
    use std::{arch::asm, mem::MaybeUninit};

    pub type Word = u32;
    pub const STANDARD: Word = 0x1f80;
    const STICKY_FLAGS: Word = 0x3f;

    #[inline(always)]
    pub fn is_standard(word: Word) -> bool {
        word & !STICKY_FLAGS == STANDARD
    }

    #[inline(always)]
    pub fn read() -> Word {
        let mut word = MaybeUninit::uninit();
        // SAFETY: the instruction fills the word, and does nothing else.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) word.as_mut_ptr(), options(nostack, preserves_flags));
            word.assume_init()
        }
    }

    #[cold]
    pub fn write(word: Word) {
        // SAFETY: this is the mode that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &word, options(nostack)) }
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
pub(super) mod register {
    use std::arch::asm;

    pub type Word = u64;
    pub const STANDARD: Word = 0;

    #[inline(always)]
    pub fn is_standard(word: Word) -> bool {
        word == STANDARD
    }

    #[inline(always)]
    pub fn read() -> Word {
        let word;
        // SAFETY: reading this register has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) word, options(nostack, preserves_flags)) };
        word
    }

    #[cold]
    pub fn write(word: Word) {
        // SAFETY: this is the mode that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) word, options(nostack)) }
    }
}
