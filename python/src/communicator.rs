//! A communicator, with one way to run a call and one to start some.

use crate::call::{Arguments, Call, Collective};
use crate::request::{Request, Running};
use crate::{errors, joining::duration, operator::Operator, span::Span, waiting, window::Window};
use ccl::{Error, ErrorKind, Op, UniqueId, raw};
use ccl_core::ErrorExt;
use ccl_core::sync::Mutex;
use pyo3::{IntoPyObjectExt, prelude::*, types::PyString};
use std::sync::Arc;

#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Communicator {
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    newcomers: Vec<usize>,
    inner: Mutex<Option<Arc<ccl::Communicator>>>,
    running: Mutex<Vec<Arc<Running>>>,
}

impl Communicator {
    pub fn new(inner: ccl::Communicator) -> Self {
        let (rank, size) = (inner.rank(), inner.size());
        let newcomers = inner.newcomers().to_vec();
        Self { rank, size, newcomers, inner: Mutex::new(Some(Arc::new(inner))), running: Mutex::default() }
    }

    pub fn without_gil<T: Send>(
        &self,
        py: Python,
        body: impl FnOnce() -> ccl::Result<T> + Send,
    ) -> PyResult<T> {
        waiting::without_gil(py, body)?.map_err(errors::exception)
    }

    fn inner(&self) -> ccl::Result<Arc<ccl::Communicator>> {
        self.inner
            .lock()
            .clone()
            .ok_or_else(|| Error::new(ErrorKind::InvalidUsage, "the communicator is closed"))
    }

    /// Forgets the calls that have ended, and looks after those whose request was dropped.
    fn reap_ended(&self, py: Python) -> PyResult<()> {
        let is_dropped = |running: &&Arc<Running>| Arc::strong_count(running) == 1 && !running.has_ended();
        let dropped: Vec<_> = self.running.lock().iter().filter(is_dropped).cloned().collect();
        if !dropped.is_empty() {
            // Their errors have ended the communicator, so the next call raises them.
            waiting::without_gil(py, || dropped.iter().for_each(|running| drop(running.test())))?;
        }
        // Arrays are freed outside the lock, as that can run any Python code.
        let ended: Vec<_> = self.running.lock().extract_if(.., |running| running.has_ended()).collect();
        drop(ended);
        Ok(())
    }
}

#[pymethods]
impl Communicator {
    /// Checks a call. If this raises, the caller has to [`refuse`](Self::refuse). `root` is `None` for any source.
    #[pyo3(signature = (
        collective, input, output = None, op = None, root = Some(0), tag = 0, input_counts = vec![],
        output_counts = vec![],
    ))]
    #[expect(clippy::too_many_arguments)]
    fn bind(
        &self,
        collective: Collective,
        input: Option<Py<Span>>,
        output: Option<Py<Span>>,
        op: Option<&Operator>,
        root: Option<i64>,
        tag: u64,
        input_counts: Vec<usize>,
        output_counts: Vec<usize>,
    ) -> PyResult<Call> {
        let (collective, op) = (collective.0, op.map_or(Op::Sum, |op| op.0.clone()));
        let root = root.map_or(Ok(raw::Call::ANY_SOURCE), |root| {
            root.try_into().map_err(|_| errors::invalid(format_args!("{root} is not a rank")))
        });
        let call = root.and_then(|root| {
            let arguments =
                Arguments { collective, input, output, op, root, tag, input_counts, output_counts };
            Call::new(arguments, ccl::internal::core(&*self.inner()?))
        });
        call.map_err(|error| errors::exception(error.within(collective)))
    }

    /// Counts a call that was not made, so that this rank's next does not pair with the others' last.
    fn refuse(&self, py: Python, collective: Collective) -> PyResult<()> {
        let refuse = |inner: Arc<ccl::Communicator>| inner.refuse(collective.0, errors::invalid("refused"));
        waiting::without_gil(py, || drop(self.inner().map(refuse)))
    }

    /// For a receive, gives the rank that sent.
    fn run(&self, py: Python, call: &Call) -> PyResult<Option<usize>> {
        // SAFETY: the call holds its arrays, whose lengths it has checked.
        self.without_gil(py, || unsafe {
            match call.on() {
                None => self.inner()?.run(&call.raw()),
                Some(on) => self.inner()?.start_on(&call.raw(), &on)?.wait(),
            }
        })
    }

    /// `bind` and `run` in one step, for arrays that export a buffer and an operator that has a name.
    /// For anything else, a bad argument too, it does nothing and gives `NotImplemented`.
    #[expect(clippy::too_many_arguments)]
    fn try_run(
        &self,
        py: Python,
        collective: Collective,
        array: &Bound<PyAny>,
        out: &Bound<PyAny>,
        op: &Bound<PyAny>,
        root: &Bound<PyAny>,
        tag: &Bound<PyAny>,
    ) -> PyResult<Py<PyAny>> {
        let span = |array: &Bound<PyAny>| match array.is_none() {
            true => Some(None),
            false => Py::new(py, Span::of_buffer(array)?).ok().map(Some),
        };
        let bind = || {
            let op = match op.is_none() {
                true => Op::Sum,
                false => op.cast::<PyString>().ok()?.to_str().ok()?.parse().ok()?,
            };
            let (input, output) = (span(array)?, span(out)?);
            self.bind(
                collective,
                input,
                output,
                Some(&Operator(op)),
                root.extract().ok()?,
                tag.extract().ok()?,
                vec![],
                vec![],
            )
            .ok()
        };
        match bind() {
            Some(call) => self.run(py, &call)?.into_py_any(py),
            None => Ok(py.NotImplemented()),
        }
    }

    /// Starts all of `calls` as a group, or refuses all.
    fn start(this: Bound<Self>, mut calls: Vec<Py<Call>>) -> PyResult<Request> {
        let (py, communicator) = (this.py(), this.get());
        communicator.reap_ended(py)?;
        let running = communicator.without_gil(py, || {
            // SAFETY: the calls hold their arrays, and are kept until they have ended.
            let requests = unsafe { start_together(&*communicator.inner()?, &calls) }?;
            let running = Running::new(std::mem::take(&mut calls), requests);
            communicator.running.lock().push(running.clone());
            Ok(running)
        })?;
        Ok(Request { running, communicator: this.unbind() })
    }

    fn split(&self, py: Python, color: Option<u64>, key: i64) -> PyResult<Option<Self>> {
        let part = self.without_gil(py, || self.inner()?.split(color, key))?;
        Ok(part.map(Self::new))
    }

    fn window(this: Bound<Self>, bytes: usize) -> PyResult<Window> {
        let communicator = this.get();
        let inner = communicator.without_gil(this.py(), || communicator.inner()?.window(bytes))?;
        Ok(Window::new(inner, this.unbind()))
    }

    fn duplicate(&self, py: Python) -> PyResult<Self> {
        Ok(Self::new(self.without_gil(py, || self.inner()?.duplicate())?))
    }

    fn set_wire(&self, py: Python, wire: &str) -> PyResult<()> {
        self.without_gil(py, || {
            let inner = self.inner()?;
            let refuse = |error: &ccl::Error| drop(inner.refuse(raw::Collective::Allgather, error.clone()));
            inner.set_wire(wire.parse().inspect_err(refuse)?)
        })
    }

    fn shrink(&self, py: Python) -> PyResult<(Self, Vec<usize>, u64)> {
        let shrunk = self.without_gil(py, || self.inner()?.shrink())?;
        Ok((Self::new(shrunk.communicator), shrunk.survivors, shrunk.last_call))
    }

    fn repair(&self, py: Python, id: Option<&[u8]>) -> PyResult<(Self, Vec<usize>, u64)> {
        let shrunk = self.without_gil(py, || match id {
            Some(id) => self.inner()?.repair_with_id(&UniqueId::from_bytes(id)?),
            None => self.inner()?.repair(),
        })?;
        Ok((Self::new(shrunk.communicator), shrunk.survivors, shrunk.last_call))
    }

    fn grow(&self, py: Python, id: Option<&[u8]>, size: usize) -> PyResult<Self> {
        let grown = self.without_gil(py, || {
            let inner = self.inner()?;
            let id = id.map(UniqueId::from_bytes).transpose();
            let id = id.inspect_err(|error| drop(inner.refuse(raw::Collective::Allgather, error.clone())))?;
            inner.grow(id.as_ref(), size)
        })?;
        Ok(Self::new(grown))
    }

    fn set_timeout(&self, seconds: Option<f64>) -> PyResult<()> {
        let timeout = duration(seconds)?;
        self.inner().map(|inner| inner.set_timeout(timeout)).map_err(errors::exception)
    }

    fn check(&self) -> PyResult<()> {
        self.inner().and_then(|inner| inner.check()).map_err(errors::exception)
    }

    fn completed_calls(&self) -> PyResult<u64> {
        self.inner().map(|inner| inner.completed_calls()).map_err(errors::exception)
    }

    /// It takes no lock of a call's, so a signal handler may use it.
    fn abort(&self, py: Python) {
        py.detach(|| self.inner().iter().for_each(|inner| inner.abort()));
    }

    fn finalize(&self, py: Python) -> PyResult<()> {
        self.without_gil(py, || ccl::internal::finalize(&*self.inner()?))
    }

    /// Leaves without waiting for other ranks. Calls that are still running abort the communicator.
    fn release(&self, py: Python) {
        py.detach(|| {
            let inner = self.inner.lock().take();
            drop(inner);
        });
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // This ends all calls before their arrays go.
        Python::try_attach(|py| self.release(py));
    }
}

/// # Safety
/// As for [`ccl::Communicator::start`] and [`ccl::Communicator::start_on`].
unsafe fn start_together(
    comm: &ccl::Communicator,
    calls: &[Py<Call>],
) -> ccl::Result<Vec<ccl::Result<raw::Request>>> {
    if let [call] = calls {
        let (raw, on) = (call.get().raw(), call.get().on());
        // SAFETY: by the caller's promise.
        let request = unsafe { on.map_or_else(|| comm.start(&raw), |on| comm.start_on(&raw, &on)) }?;
        return Ok(vec![Ok(request)]);
    }
    let mut group = raw::Group::default();
    let add = |call: &Call| match call.on() {
        None => group.add(comm, &call.raw()),
        // SAFETY: by the caller's promise.
        Some(on) => unsafe { group.add_on(comm, &call.raw(), &on) },
    };
    // Every call is added, so that all are counted if one is refused.
    calls.iter().map(Py::get).map(add).fold(Ok(()), Result::and)?;
    // SAFETY: by the caller's promise.
    Ok(unsafe { group.start() })
}
