//! Turns the library's errors into the exceptions of `ccl_rs._errors`.

use ccl::{Error, ErrorKind};
use pyo3::prelude::*;
use std::fmt::Display;

/// What `explain(kind, message, rank)` makes of `error`.
pub fn explained(explain: &Bound<PyAny>, error: &Error) -> PyErr {
    let exception = explain.call1((format!("{:?}", error.kind()), error.to_string(), error.rank()));
    exception.map_or_else(|failure| failure, PyErr::from_value)
}

pub fn default_explain(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import("ccl_rs._errors")?.getattr("explain")
}

pub fn exception(error: Error) -> PyErr {
    Python::attach(|py| default_explain(py).map_or_else(|failure| failure, |it| explained(&it, &error)))
}

pub fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
