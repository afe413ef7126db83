//! `ccl_rs._native`: the crate `ccl` for the Python package, which adds the names and types that users see.

mod call;
mod communicator;
mod dlpack;
mod element;
mod errors;
mod joining;
mod logging;
mod operator;
mod range;
mod request;
mod span;
mod waiting;
mod window;

// The module exports the C API, on which the PyTorch backend is built.
use ccl_c_api as _;
use pyo3::prelude::*;
use std::ffi::OsString;

/// Runs the `ccl` command. `program` is how to start it again.
#[pyfunction]
fn command(py: Python, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| ccl::internal::command(&program, arguments))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    ccl_core::comm::set_interrupt_check(waiting::is_interrupted);
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<call::Call>()?;
    module.add_class::<call::Collective>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<element::Element>()?;
    module.add_class::<joining::Options>()?;
    module.add_class::<operator::Operator>()?;
    module.add_class::<range::Range>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<span::Span>()?;
    module.add_class::<window::Part>()?;
    module.add_class::<window::Window>()?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(logging::log_to_socket, module)?)?;
    module.add_function(wrap_pyfunction!(joining::unique_id, module)?)
}
