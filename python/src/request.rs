//! Calls that run in the background, and the arrays that they keep alive.

use crate::{call::Call, communicator::Communicator};
use ccl::raw;
use ccl_core::sync::Mutex;
use pyo3::prelude::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// For each call that received, the rank that sent.
type Sources = Vec<Option<usize>>;

/// Calls that were started together. Their communicator holds this until they have ended.
pub struct Running {
    requests: Vec<ccl::Result<raw::Request>>,
    arrays: Mutex<Vec<Py<Call>>>,
    ended: AtomicBool,
}

impl Running {
    pub fn new(calls: Vec<Py<Call>>, requests: Vec<ccl::Result<raw::Request>>) -> Arc<Self> {
        Arc::new(Self { requests, arrays: Mutex::new(calls), ended: AtomicBool::new(false) })
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Relaxed)
    }

    pub fn test(&self) -> Option<ccl::Result<Sources>> {
        let is_done = |request: &ccl::Result<raw::Request>| request.iter().all(|it| it.test().is_some());
        self.requests.iter().all(is_done).then(|| self.wait())
    }

    /// Waits for every call, also past an error, since only then are the arrays free.
    pub fn wait(&self) -> ccl::Result<Sources> {
        let wait = |request: &ccl::Result<raw::Request>| request.as_ref().map_err(Clone::clone)?.wait();
        let results: Vec<_> = self.requests.iter().map(wait).collect();
        // A wait inside a custom operator fails although its call goes on.
        let has_ended = self.requests.iter().flatten().all(|it| it.test().is_some());
        self.ended.fetch_or(has_ended, Relaxed);
        results.into_iter().collect()
    }

    /// Lets the arrays go, once the calls have ended.
    fn release(&self) {
        if self.has_ended() {
            let arrays = std::mem::take(&mut *self.arrays.lock());
            drop(arrays);
        }
    }
}

#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Request {
    pub running: Arc<Running>,
    pub communicator: Py<Communicator>,
}

#[pymethods]
impl Request {
    fn test(&self, py: Python) -> PyResult<bool> {
        let outcome = self.communicator.get().without_gil(py, || self.running.test().transpose());
        self.running.release();
        Ok(outcome?.is_some())
    }

    fn wait(&self, py: Python) -> PyResult<Sources> {
        let outcome = self.communicator.get().without_gil(py, || self.running.wait());
        self.running.release();
        outcome
    }
}
