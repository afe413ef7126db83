//! The types of calls that only move data.

use crate::{DataType, Element, F8E4M3, F8E5M2, bf16, f16};
use bytemuck::{CheckedBitPattern, NoUninit};
use std::any::TypeId;

/// A type that can be sent as its bytes. Calls that only move data take these, and reductions an [`Element`].
///
/// Numbers, `bool`, `char` and arrays of numbers are plain data. So is a struct of yours that derives
/// [`bytemuck::Pod`], and a struct or enum that derives [`NoUninit`] and [`CheckedBitPattern`]. The size must be
/// from 1 to 65,535 bytes, or the call does not compile.
///
/// Ranks compare the types of numbers, where `bool` counts as `u8`, and only the size of any other type. If bytes
/// arrive that are no value of the type, such as a `bool` of 2, the communicator fails.
///
/// ```
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Sample {
///     id: u32,
///     loss: f32,
/// }
///
/// ccl::local(2, |comm| {
///     let mut samples = [Sample { id: comm.rank() as u32, loss: 0.5 }; 2];
///     comm.allgather(&mut samples)?;
///     let mut stop = [comm.rank() == 0];
///     comm.broadcast(&mut stop, 0)?;
///     assert!(samples[1].id == 1 && stop[0]);
///     Ok(())
/// })?;
/// # Ok::<(), ccl::Error>(())
/// ```
pub trait PlainData: NoUninit + CheckedBitPattern + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Send + Sync> PlainData for T {}

#[inline(always)]
fn is_same<T: 'static, U: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<U>()
}

/// What the other ranks, in whichever language, have to pass too. It is a constant in optimised code.
#[inline(always)]
pub(crate) fn data_type<T: PlainData>() -> DataType {
    const { assert!(size_of::<T>() > 0 && size_of::<T>() <= 65_535, "an element has 1 to 65,535 bytes") };
    macro_rules! numbers {
        ($($number:ty),*) => {
            $(if is_same::<T, $number>() {
                return <$number as Element>::TYPE;
            })*
        };
    }
    numbers!(i8, u8, i16, u16, i32, u32, i64, u64, isize, usize, f16, bf16, f32, f64, F8E4M3, F8E5M2);
    if is_same::<T, bool>() { DataType::U8 } else { DataType::Opaque(size_of::<T>() as u16) }
}
