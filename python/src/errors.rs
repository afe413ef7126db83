//! Turns the library's errors into the exceptions of `ccl_rs._errors`.

use ccl::{Error, ErrorKind};
use pyo3::prelude::*;
use std::fmt::Display;

pub fn exception(error: Error) -> PyErr {
    let arguments = (format!("{:?}", error.kind()), error.to_string(), error.rank());
    Python::attach(|py| {
        let made = py.import("ccl_rs._errors").and_then(|errors| errors.call_method1("explain", arguments));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
