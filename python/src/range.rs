//! Ranges in the trace.

use pyo3::{prelude::*, types::PyString};

#[pyclass(module = "ccl_rs._native")]
pub struct Range(Option<ccl::Range>);

#[pymethods]
impl Range {
    #[new]
    fn new(name: &Bound<PyString>) -> Self {
        Self(Some(ccl::range(&name.to_string_lossy())))
    }

    fn end(&mut self) {
        self.0 = None;
    }
}
