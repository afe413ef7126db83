//! The ways in which ranks first come together.

use crate::errors::{exception, invalid};
use crate::{communicator::Communicator, waiting};
use ccl::{Error, ErrorKind, UniqueId};
use pyo3::{prelude::*, types::PyBytes};
use std::{sync::Arc, time::Duration};

/// `None`, 0 and infinity are for ever.
pub fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        None => Ok(None),
        Some(seconds) if seconds >= 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds > 0.0))
        }
        Some(seconds) => {
            Err(exception(invalid(format_args!("the timeout is {seconds}, not 0 or more seconds"))))
        }
    }
}

#[pyfunction]
pub fn unique_id(py: Python<'_>) -> PyResult<Bound<'_, PyBytes>> {
    let id = waiting::without_gil(py, UniqueId::new)?.map_err(exception)?;
    Ok(PyBytes::new(py, &id.to_bytes()))
}

#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Options {
    inner: ccl::Options,
}

#[pymethods]
impl Options {
    /// Without a `timeout`, the settings' holds.
    #[new]
    fn new(timeout: Option<f64>, settings: Vec<(String, String)>) -> PyResult<Self> {
        let mut inner = settings.iter().fold(ccl::Options::new(), |all, (name, value)| all.set(name, value));
        if timeout.is_some() {
            inner = inner.timeout(duration(timeout)?);
        }
        Ok(Self { inner })
    }

    fn init(&self, py: Python) -> PyResult<Communicator> {
        self.join(py, || self.inner.init())
    }

    fn join_unique_id(&self, py: Python, id: &[u8], rank: usize, size: usize) -> PyResult<Communicator> {
        self.join(py, || self.inner.join_unique_id(&UniqueId::from_bytes(id)?, rank, size))
    }

    fn join_address(&self, py: Python, address: &str, rank: usize, size: usize) -> PyResult<Communicator> {
        self.join(py, || self.inner.join_address(address, rank, size))
    }

    fn join_store(&self, py: Python, store: Py<PyAny>, rank: usize, size: usize) -> PyResult<Communicator> {
        let store = Arc::new(Store(store));
        self.join(py, || self.inner.join_store(store.clone(), rank, size))
    }

    /// The ranks of one communicator, for as many threads.
    fn local(&self, py: Python, size: usize) -> PyResult<Vec<Communicator>> {
        let ranks = waiting::without_gil(py, || self.inner.local(size, Ok))?.map_err(exception)?;
        Ok(ranks.into_iter().map(Communicator::new).collect())
    }
}

impl Options {
    fn join(
        &self,
        py: Python,
        meet: impl FnOnce() -> ccl::Result<ccl::Communicator> + Send,
    ) -> PyResult<Communicator> {
        waiting::without_gil(py, meet)?.map(Communicator::new).map_err(exception)
    }
}

/// A Python object with `set` and `get`. What they raise is what the join raises.
struct Store(Py<PyAny>);

impl Store {
    fn ask<T>(&self, body: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> ccl::Result<T> {
        Python::attach(|py| {
            body(self.0.bind(py)).map_err(|raised| {
                let error = Error::new(ErrorKind::Startup, format_args!("the store failed: {raised}"));
                waiting::raise_later(raised);
                error
            })
        })
    }
}

impl ccl::Store for Store {
    fn set(&self, key: &str, value: &[u8]) -> ccl::Result<()> {
        self.ask(|store| store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop))
    }

    fn get(&self, key: &str) -> ccl::Result<Option<Vec<u8>>> {
        self.ask(|store| store.call_method1("get", (key,))?.extract())
    }
}
