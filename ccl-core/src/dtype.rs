//! Element types.

use crate::{Error, error};
use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use std::{fmt, str::FromStr};

/// The type of a buffer's elements. Each is named after its [`Element`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its Rust type")]
#[repr(u16)]
pub enum DataType {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    BF16,
    F32,
    F64,
    F8E4M3,
    F8E5M2,
    /// Elements of this many bytes, which only [`Op::Custom`](crate::Op::Custom) can reduce.
    Opaque(u16),
}

/// Each built-in type with its size and names; the first name is the one we print.
const BUILT_IN: [(DataType, usize, &[&str]); 14] = [
    (DataType::I8, 1, &["i8", "int8", "char"]),
    (DataType::U8, 1, &["u8", "uint8"]),
    (DataType::I16, 2, &["i16", "int16"]),
    (DataType::U16, 2, &["u16", "uint16"]),
    (DataType::I32, 4, &["i32", "int32", "int"]),
    (DataType::U32, 4, &["u32", "uint32"]),
    (DataType::I64, 8, &["i64", "int64"]),
    (DataType::U64, 8, &["u64", "uint64"]),
    (DataType::F16, 2, &["f16", "float16", "half"]),
    (DataType::BF16, 2, &["bf16", "bfloat16"]),
    (DataType::F32, 4, &["f32", "float32", "float"]),
    (DataType::F64, 8, &["f64", "float64", "double"]),
    (DataType::F8E4M3, 1, &["f8e4m3", "e4m3", "fp8_e4m3", "fp8e4m3"]),
    (DataType::F8E5M2, 1, &["f8e5m2", "e5m2", "fp8_e5m2", "fp8e5m2"]),
];

impl DataType {
    /// Bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Opaque(size) => size as usize,
            _ => BUILT_IN[self.code() as usize].1,
        }
    }

    /// Every type but [`Opaque`](Self::Opaque).
    pub fn built_in() -> impl Iterator<Item = Self> {
        BUILT_IN.iter().map(|row| row.0)
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// The number that stands for this type in digests and records, so new types go just before `Opaque`.
    #[inline]
    pub(crate) const fn code(self) -> u32 {
        match self {
            Self::Opaque(size) => 1 << 16 | size as u32,
            // SAFETY: a `repr(u16)` enum starts with its discriminant.
            _ => unsafe { *(&raw const self).cast::<u16>() as u32 },
        }
    }

    pub(crate) fn from_code(code: u32) -> Self {
        BUILT_IN.get(code as usize).map_or(Self::Opaque(code as u16), |row| row.0)
    }
}

/// The number of `dtype` in digests and records. As a method, users would see it.
#[inline]
pub fn dtype_code(dtype: DataType) -> u32 {
    dtype.code()
}

/// The inverse of [`dtype_code`].
pub fn dtype_from_code(code: u32) -> DataType {
    DataType::from_code(code)
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Opaque(size) => write!(f, "opaque({size})"),
            _ => f.pad(BUILT_IN[self.code() as usize].2[0]),
        }
    }
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_lowercase();
        let row = BUILT_IN.iter().find(|row| row.2.contains(&name.as_str()));
        row.map(|row| row.0).ok_or_else(|| {
            let known = BUILT_IN.map(|row| row.2[0]).join(", ");
            error!(InvalidArgument, "unknown data type {text:?}; known are {known}")
        })
    }
}

/// The bits of an 8-bit float with 4 exponent bits, no infinity and a largest value of 448.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// The bits of an 8-bit float with 5 exponent bits and a largest finite value of 57,344.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

/// A Rust type that can be reduced. Your own plain types can be one, as [`DataType::Opaque`].
pub trait Element: Pod + Send + Sync {
    /// Its size must be that of `Self`, or calls do not compile.
    const TYPE: DataType;
}

macro_rules! elements {
    ($($rust:ty => $name:ident),*) => {
        $(impl Element for $rust { const TYPE: DataType = DataType::$name; })*
    };
}

elements!(i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2);
#[cfg(target_pointer_width = "64")]
elements!(isize => I64, usize => U64);
#[cfg(target_pointer_width = "32")]
elements!(isize => I32, usize => U32);
