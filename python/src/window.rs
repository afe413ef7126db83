//! Windows. A view of one keeps it mapped, so that closing it never leaves an array without its memory.

use crate::communicator::Communicator;
use crate::{errors, span::Span};
use ccl::{Error, ErrorKind, internal};
use ccl_core::sync::Mutex;
use pyo3::{ffi, prelude::*};
use std::sync::Arc;
use std::{ffi::c_int, ptr};

type Bytes = ccl::Window<u8>;

#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Window {
    inner: Mutex<Option<Arc<Bytes>>>,
    communicator: Py<Communicator>,
    #[pyo3(get)]
    len: usize,
    #[pyo3(get)]
    peers: Vec<usize>,
}

impl Window {
    pub fn new(inner: Bytes, communicator: Py<Communicator>) -> Self {
        let (len, peers) = (inner.len(), inner.peers().to_vec());
        Self { inner: Mutex::new(Some(Arc::new(inner))), communicator, len, peers }
    }

    fn with_peer<T: Send>(
        &self,
        py: Python,
        peer: i64,
        body: impl FnOnce(Arc<Bytes>, usize) -> ccl::Result<T> + Send,
    ) -> PyResult<T> {
        self.communicator.get().without_gil(py, || {
            let inner = self.inner.lock().clone();
            let inner = inner.ok_or_else(|| Error::new(ErrorKind::InvalidUsage, "the window is closed"))?;
            body(inner, natural(peer, "peer")?)
        })
    }
}

fn natural(number: i64, name: &str) -> ccl::Result<usize> {
    number.try_into().map_err(|_| errors::invalid(format_args!("{name} is {number}, but cannot be negative")))
}

/// The address and the bytes of an array.
fn on_host(array: &Span) -> ccl::Result<(*mut u8, usize)> {
    if array.queue.is_some() {
        return Err(errors::invalid("the array is on a device, but the window is in host memory"));
    }
    Ok((ptr::with_exposed_provenance_mut(array.address), array.count * array.element.size()))
}

#[pymethods]
impl Window {
    fn part(&self, py: Python, peer: i64) -> PyResult<Part> {
        self.with_peer(py, peer, |window, peer| window.part(peer).map(drop).map(|()| Part { window, peer }))
    }

    fn put(&self, py: Python, source: &Span, peer: i64, offset: i64) -> PyResult<()> {
        self.with_peer(py, peer, |window, peer| {
            let (source, bytes) = on_host(source)?;
            // SAFETY: the span holds that many bytes.
            unsafe { internal::window(&window).put(source, bytes, peer, natural(offset, "offset")?) }
        })
    }

    fn get(&self, py: Python, target: &Span, peer: i64, offset: i64) -> PyResult<()> {
        self.with_peer(py, peer, |window, peer| {
            if !target.writable {
                return Err(errors::invalid("get: the array is read-only"));
            }
            let (target, bytes) = on_host(target)?;
            // SAFETY: the span holds that many bytes.
            unsafe { internal::window(&window).get(target, bytes, peer, natural(offset, "offset")?) }
        })
    }

    fn signal(&self, py: Python, peer: i64) -> PyResult<()> {
        self.with_peer(py, peer, |window, peer| window.signal(peer))
    }

    fn wait(&self, py: Python, peer: i64) -> PyResult<()> {
        self.with_peer(py, peer, |window, peer| window.wait(peer))
    }

    fn test(&self, py: Python, peer: i64) -> PyResult<bool> {
        self.with_peer(py, peer, |window, peer| window.test(peer))
    }

    fn close(&self) {
        self.inner.lock().take();
    }
}

/// One rank's part, as a buffer of bytes.
#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Part {
    window: Arc<Bytes>,
    peer: usize,
}

#[pymethods]
impl Part {
    unsafe fn __getbuffer__(this: Bound<Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { window, peer } = this.get();
        let part = window.part(*peer).map_err(errors::exception)?;
        // SAFETY: Python gives a view to fill, which takes a reference to this object and so keeps the memory.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), part.as_ptr().cast(), part.len() as isize, 0, flags)
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}
