//! Reads a DLPack capsule. It is kept and not consumed, so its own destructor gives the tensor back.

use crate::errors::{exception, invalid};
use crate::{element::Element, span::Span};
use pyo3::{prelude::*, types::PyCapsule};
use std::{ffi::c_void, slice};

const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// `DLTensor`, with which `DLManagedTensor` begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// The caller has to keep the capsule.
pub fn span(capsule: &Bound<PyCapsule>) -> PyResult<Span> {
    let (tensor, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
        Ok(pointer) => {
            // SAFETY: every version begins with its major number.
            let major = unsafe { pointer.cast::<u32>().read() };
            if major != 1 {
                return Err(exception(invalid(format_args!(
                    "DLPack {major} is not supported, only 0 and 1"
                ))));
            }
            // SAFETY: the name and the version tell the layout, and the capsule keeps it alive.
            let versioned = unsafe { pointer.cast::<Versioned>().as_ref() };
            (&versioned.tensor, versioned.flags)
        }
        // SAFETY: the name tells the layout, and the capsule keeps it alive.
        Err(_) => (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }, 0),
    };
    let count =
        tensor.contiguous_count().ok_or_else(|| exception(invalid("the array is not C-contiguous")))?;
    let address = tensor.data as usize + tensor.byte_offset as usize;
    let writable = flags & (READ_ONLY | IS_COPY) == 0;
    Ok(Span::new(address, count, Element::new(&tensor.type_name())?, None, writable))
}

impl Tensor {
    fn contiguous_count(&self) -> Option<usize> {
        let read = |list: *const i64| match (list.is_null(), self.dimensions) {
            (true, _) | (_, ..=0) => &[],
            // SAFETY: a list that is there has an entry for each dimension.
            (_, dimensions) => unsafe { slice::from_raw_parts(list, dimensions as usize) },
        };
        let (shape, strides) = (read(self.shape), read(self.strides));
        let count = shape.iter().product::<i64>();
        let packed = shape.iter().zip(strides).rev().try_fold(1, |expected, (&length, &stride)| {
            (length == 1 || stride == expected).then_some(expected * length)
        });
        (count == 0 || packed.is_some()).then_some(count as usize)
    }

    fn type_name(&self) -> String {
        let Self { code, bits, lanes, .. } = *self;
        match (code, bits, lanes) {
            (0..=2, _, 1) => format!("{}{bits}", ["int", "uint", "float"][usize::from(code)]),
            (4, _, 1) => format!("bfloat{bits}"),
            (5, _, 1) => format!("complex{bits}"),
            (6, 8, 1) => "bool".to_owned(),
            (10, 8, 1) => "float8_e4m3fn".to_owned(),
            (12, 8, 1) => "float8_e5m2".to_owned(),
            _ => format!("with DLPack code {code}, {bits} bits and {lanes} lanes"),
        }
    }
}
