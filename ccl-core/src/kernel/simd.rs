//! What the fused kernels need of an instruction set.
//!
//! Every method is `unsafe` because the CPU must have the set; those that take an address need it valid.

#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
#[cfg(target_arch = "x86_64")]
pub(super) mod x86;

/// One vector register, whatever its lanes hold.
pub(super) trait Vector: Copy + Lanes<f32> + Lanes<f64> {
    /// Stores past the caches, at an address aligned to the vector's size.
    unsafe fn stream(self, to: *mut u8);
    /// The `f16` lanes as `f32`, in order.
    unsafe fn widen_f16(from: *const u8) -> [Self; 2];
    /// Rounds to nearest even.
    unsafe fn narrow_f16(wide: [Self; 2]) -> Self;
    /// The even and the odd `bf16` lanes as `f32`, which takes no shuffle.
    unsafe fn widen_bf16(self) -> [Self; 2];
    /// Rounds the even and the odd lanes to nearest even. The only NaN it takes is the fixed one.
    unsafe fn narrow_bf16(wide: [Self; 2]) -> Self;
    /// Parts 32-bit lanes into the even and the odd ones.
    unsafe fn unzip(ordered: [Self; 2]) -> [Self; 2];
    /// Undoes [`unzip`](Self::unzip).
    unsafe fn zip(parted: [Self; 2]) -> [Self; 2];
}

/// Arithmetic on lanes of `T`.
pub(super) trait Lanes<T>: Sized {
    unsafe fn splat(value: T) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn multiply(self, other: Self) -> Self;
    unsafe fn divide(self, other: Self) -> Self;
    /// Whether any lane of either is a NaN.
    unsafe fn has_nan(self, other: Self) -> bool;
    /// Takes the lanes of `nan` in place of our NaNs.
    unsafe fn replace_nan(self, nan: Self) -> Self;
}

/// Implements methods, each an inlined `unsafe` expression.
macro_rules! methods {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: the caller vouches for the instruction set, and for any address.
            unsafe { $body }
        }
    )*};
}

pub(super) use methods;
