//! What tells the two APIs apart in the code that they share.

use ccl::{DataType, Result};
use ccl_core::error;
use std::ffi::c_int;

#[derive(Clone, Copy)]
pub struct Face {
    /// What its names start with, for messages.
    pub prefix: &'static str,
    /// How many of the data types it has.
    pub types: usize,
}

impl Face {
    #[inline(always)]
    pub fn known_type(self, datatype: c_int) -> Option<DataType> {
        use DataType::*;
        [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2][..self.types]
            .get(datatype as usize)
            .copied()
    }

    pub fn data_type(self, datatype: c_int) -> Result<DataType> {
        self.known_type(datatype).ok_or_else(|| {
            error!(InvalidArgument, "datatype is {datatype}, which is no {}DataType_t", self.prefix)
        })
    }
}
