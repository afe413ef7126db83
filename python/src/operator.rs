//! Operators, and what they mean for bool and complex elements.

use crate::element::{Element, Kind};
use crate::errors::{exception, invalid};
use bytemuck::Pod;
use ccl::{DataType, Op};
use pyo3::{prelude::*, types::PyBytes};
use std::ops::{Add, Mul, Sub};

#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Operator(pub Op);

#[pymethods]
impl Operator {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        name.parse().map(Self).map_err(exception)
    }

    #[staticmethod]
    fn premultiplied_sum(factor: f64) -> Self {
        Self(Op::PreMulSum(factor))
    }

    /// From `combine(total: bytes, next: bytes) -> bytes`. It gets copies, since it could keep a view.
    #[staticmethod]
    fn custom(combine: Py<PyAny>) -> Self {
        Self(Op::custom_bytes(move |total, next| {
            let mut reduce = |py: Python| -> PyResult<()> {
                let result = combine.bind(py).call1((PyBytes::new(py, total), PyBytes::new(py, next)))?;
                total.copy_from_slice(result.cast::<PyBytes>()?.as_bytes());
                Ok(())
            };
            let outcome = Python::try_attach(|py| reduce(py).map_err(|raised| raised.to_string()));
            if let Err(message) = outcome.unwrap_or_else(|| Err("Python is exiting".to_owned())) {
                // The way for an operator to fail its call. Unlike `panic!` it prints nothing.
                std::panic::resume_unwind(Box::new(message));
            }
        }))
    }
}

/// The library's type and operator for `op` on `element`, which is a whole number of that type.
pub fn lower(element: Element, op: &Op) -> ccl::Result<(DataType, Op)> {
    let whole = DataType::Opaque(element.size() as u16);
    Ok(match (element.0, op) {
        (Kind::Plain(dtype), _) => (dtype, op.clone()),
        (Kind::Bool, Op::Sum) => (DataType::U8, Op::Max),
        (Kind::Bool, Op::Prod) => (DataType::U8, Op::Min),
        (Kind::Bool, Op::Min | Op::Max | Op::BitAnd | Op::BitOr | Op::BitXor | Op::Custom(_)) => {
            (DataType::U8, op.clone())
        }
        (Kind::Complex(part), Op::Sum | Op::Avg | Op::PreMulSum(_)) => (part, op.clone()),
        (Kind::Complex(DataType::F32), Op::Prod) => (whole, Op::custom_bytes(multiply::<f32>)),
        (Kind::Complex(DataType::F64), Op::Prod) => (whole, Op::custom_bytes(multiply::<f64>)),
        (Kind::Complex(_), Op::Custom(_)) => (whole, op.clone()),
        _ => return Err(invalid(format_args!("the operator {op} is not defined for {element}"))),
    })
}

fn multiply<T: Pod + Add<Output = T> + Sub<Output = T> + Mul<Output = T>>(total: &mut [u8], next: &[u8]) {
    let totals: &mut [[T; 2]] = bytemuck::cast_slice_mut(total);
    for (total, &[c, d]) in totals.iter_mut().zip(bytemuck::cast_slice::<_, [T; 2]>(next)) {
        let [a, b] = *total;
        *total = [a * c - b * d, a * d + b * c];
    }
}
