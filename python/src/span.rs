//! An array's memory, held for as long as a call needs it.

use crate::{dlpack, element::Element};
use ccl::raw::RawQueue;
use pyo3::{buffer::PyUntypedBuffer, prelude::*, types::PyCapsule};
use std::ptr::with_exposed_provenance_mut as handle;

/// Contiguous elements on the host or on a device.
#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Span {
    pub address: usize,
    pub count: usize,
    #[pyo3(get)]
    pub element: Element,
    pub writable: bool,
    /// Where a device's span is used.
    pub queue: Option<RawQueue>,
    /// On OpenCL, the `cl_mem` into which `address` is the offset.
    pub object: usize,
    _owner: Option<Py<PyAny>>,
    /// An exported buffer also keeps its array from being resized.
    _export: Option<PyUntypedBuffer>,
}

#[pymethods]
impl Span {
    /// The caller vouches that the memory is there while `owner` lives.
    #[new]
    #[pyo3(signature = (address, count, element, owner, writable = true))]
    pub fn new(
        address: usize,
        count: usize,
        element: Element,
        owner: Option<Py<PyAny>>,
        writable: bool,
    ) -> Self {
        Self { address, count, element, writable, queue: None, object: 0, _owner: owner, _export: None }
    }

    /// `None` unless `array` exports a contiguous buffer of a known type.
    #[staticmethod]
    pub fn of_buffer(array: &Bound<PyAny>) -> Option<Self> {
        let export = PyUntypedBuffer::get(array).ok().filter(PyUntypedBuffer::is_c_contiguous)?;
        let element = Element::from_format(export.format().to_bytes(), export.item_size())?;
        let span =
            Self::new(export.buf_ptr() as usize, export.item_count(), element, None, !export.readonly());
        Some(Self { _export: Some(export), ..span })
    }

    /// From what `__dlpack__` gave, and whatever else holds the memory.
    #[staticmethod]
    fn of_dlpack(capsule: &Bound<PyCapsule>, storage: Py<PyAny>) -> PyResult<Self> {
        let owner = (capsule, storage).into_pyobject(capsule.py())?.into_any().unbind();
        Ok(Self { _owner: Some(owner), ..dlpack::span(capsule)? })
    }

    /// The same addresses as CUDA memory.
    fn on_stream(this: Bound<Self>, stream: usize) -> Self {
        Self::on(this, RawQueue::Cuda(handle(stream)), 0)
    }

    fn on_opencl(this: Bound<Self>, queue: usize, memory: usize) -> Self {
        Self::on(this, RawQueue::OpenCl(handle(queue)), memory)
    }
}

impl Span {
    fn on(host: Bound<Self>, queue: RawQueue, object: usize) -> Self {
        let Self { address, count, element, writable, .. } = *host.get();
        let span = Self::new(address, count, element, Some(host.into_any().unbind()), writable);
        Self { queue: Some(queue), object, ..span }
    }
}
