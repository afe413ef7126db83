//! The element types of Python's arrays, which are more than the library's.

use crate::errors::{exception, invalid};
use ccl::DataType::{self, *};
use pyo3::prelude::*;
use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain(DataType),
    Bool,
    /// Two of this type.
    Complex(DataType),
}

#[pyclass(frozen, from_py_object, module = "ccl_rs._native")]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Element(pub Kind);

#[pymethods]
impl Element {
    /// By the name that NumPy, ml_dtypes and PyTorch give it.
    #[new]
    pub fn new(name: &str) -> PyResult<Self> {
        Ok(Self(match name {
            "bool" => Kind::Bool,
            "complex32" => Kind::Complex(F16),
            "complex64" => Kind::Complex(F32),
            "complex128" => Kind::Complex(F64),
            "float8_e4m3fn" => Kind::Plain(F8E4M3),
            "float8_e5m2" => Kind::Plain(F8E5M2),
            _ => Kind::Plain(name.parse().map_err(|_| {
                exception(invalid(format_args!(
                    "the type {name} is not supported; supported are bool, integers of 8 to 64 bits, float16, \
                     bfloat16, float32, float64, float8_e4m3fn, float8_e5m2, complex64 and complex128"
                )))
            })?),
        }))
    }

    #[getter]
    fn name(&self) -> String {
        self.to_string()
    }
}

impl Element {
    pub fn size(self) -> usize {
        match self.0 {
            Kind::Plain(dtype) => dtype.size(),
            Kind::Bool => 1,
            Kind::Complex(part) => 2 * part.size(),
        }
    }

    /// From a format of the `struct` module. Neither a foreign byte order nor a record has one.
    pub fn from_format(format: &[u8], bytes: usize) -> Option<Self> {
        let by_size = |types: [DataType; 4]| types.into_iter().find(|dtype| dtype.size() == bytes);
        let code = format.strip_prefix(b"@").or(format.strip_prefix(b"=")).or(format.strip_prefix(b"<"));
        Some(Self(match code.unwrap_or(format) {
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => Kind::Plain(by_size([I8, I16, I32, I64])?),
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" | b"c" => Kind::Plain(by_size([U8, U16, U32, U64])?),
            b"e" => Kind::Plain(F16),
            b"f" => Kind::Plain(F32),
            b"d" => Kind::Plain(F64),
            b"?" => Kind::Bool,
            b"Zf" | b"F" => Kind::Complex(F32),
            b"Zd" | b"D" => Kind::Complex(F64),
            _ => return None,
        }))
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bits = 8 * self.size();
        match self.0 {
            Kind::Bool => write!(f, "bool"),
            Kind::Complex(_) => write!(f, "complex{bits}"),
            Kind::Plain(I8 | I16 | I32 | I64) => write!(f, "int{bits}"),
            Kind::Plain(U8 | U16 | U32 | U64) => write!(f, "uint{bits}"),
            Kind::Plain(F16 | F32 | F64) => write!(f, "float{bits}"),
            Kind::Plain(BF16) => write!(f, "bfloat16"),
            Kind::Plain(F8E4M3) => write!(f, "float8_e4m3fn"),
            Kind::Plain(F8E5M2) => write!(f, "float8_e5m2"),
            Kind::Plain(other) => write!(f, "{other}"),
        }
    }
}
