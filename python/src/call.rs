//! One call on arrays, with their lengths, types and permissions checked.

use crate::{errors::invalid, operator, span::Span};
use ccl::raw::{self, Collective::*, On, RawQueue};
use ccl::{DataType, Op, Result, internal};
use ccl_core::comm::Comm;
use pyo3::prelude::*;
use std::ptr;

#[pyclass(frozen, from_py_object, module = "ccl_rs._native")]
#[derive(Clone, Copy)]
pub struct Collective(pub raw::Collective);

#[pymethods]
impl Collective {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        name.parse().map(Self).map_err(crate::errors::exception)
    }
}

/// A call as Python words it: counts are in the arrays' elements.
pub struct Arguments {
    pub collective: raw::Collective,
    /// Without an output, the call is in place on this.
    pub input: Option<Py<Span>>,
    pub output: Option<Py<Span>>,
    pub op: Op,
    pub root: usize,
    pub tag: u64,
    pub input_counts: Vec<usize>,
    pub output_counts: Vec<usize>,
}

#[pyclass(frozen, module = "ccl_rs._native")]
pub struct Call {
    /// In the library's terms.
    arguments: Arguments,
    dtype: DataType,
    layout: Layout,
}

/// The call's count, and where its buffers start: addresses, or on OpenCL offsets.
#[derive(Default)]
struct Layout {
    count: usize,
    input: usize,
    output: usize,
}

#[pymethods]
impl Call {
    #[getter(collective)]
    fn python_collective(&self) -> Collective {
        Collective(self.collective())
    }
}

impl Call {
    pub fn new(mut arguments: Arguments, comm: &Comm) -> Result<Self> {
        let spans = [&arguments.input, &arguments.output].map(|span| span.as_ref().map(Py::get));
        let element = match spans {
            [Some(input), Some(output)] if input.element != output.element => {
                let (input, output) = (input.element, output.element);
                return Err(invalid(format_args!("the input is {input}, but the output is {output}")));
            }
            [Some(input), Some(output)] if input.queue != output.queue => {
                return Err(invalid("the input and the output are not on the same device and stream"));
            }
            [Some(span), _] | [_, Some(span)] => span.element,
            _ if arguments.collective == Barrier => {
                return Ok(Self { arguments, dtype: DataType::U8, layout: Layout::default() });
            }
            _ => return Err(invalid("the array is None")),
        };
        let (dtype, op) = operator::lower(element, &arguments.op)?;
        if arguments.collective.reduces() {
            arguments.op = op;
        }
        // Lengths are worked out on whole elements, so that messages count as the user does.
        let whole = DataType::Opaque(element.size() as u16);
        let mut call = Self { arguments, dtype: whole, layout: Layout::default() };
        call.layout = call.bind(comm)?;
        call.dtype = dtype;
        let Arguments { input_counts, output_counts, .. } = &mut call.arguments;
        let counts = input_counts.iter_mut().chain(output_counts).chain([&mut call.layout.count]);
        counts.for_each(|count| *count *= element.size() / dtype.size());
        Ok(call)
    }

    pub fn raw(&self) -> raw::Call<'_> {
        let Arguments { collective, op, root, tag, input_counts, output_counts, .. } = &self.arguments;
        let starts = self.spans().map_or([0; 2], |spans| match spans[0].queue {
            Some(RawQueue::OpenCl(_)) => spans.map(|span| span.object),
            _ => [self.layout.input, self.layout.output],
        });
        let [input, output] = starts.map(ptr::with_exposed_provenance_mut);
        let mut call = raw::Call::new(*collective, input, output, self.layout.count, self.dtype);
        call.tag = *tag;
        call.with_op(op.clone()).with_root(*root).with_counts(input_counts, output_counts)
    }

    /// The queue of a call on a device.
    pub fn on(&self) -> Option<On> {
        Some(match self.spans()?[0].queue? {
            queue @ RawQueue::OpenCl(_) => On::new(queue).with_offsets(self.layout.input, self.layout.output),
            queue => On::new(queue),
        })
    }

    /// The input and the output, of which one stands for a missing other.
    fn spans(&self) -> Option<[&Span; 2]> {
        let (input, output) = (self.arguments.input.as_ref(), self.arguments.output.as_ref());
        Some([input.or(output)?.get(), output.or(input)?.get()])
    }

    pub fn collective(&self) -> raw::Collective {
        self.arguments.collective
    }

    fn bind(&self, comm: &Comm) -> Result<Layout> {
        let mut call = self.raw();
        let [input, output] = [&self.arguments.input, &self.arguments.output].map(|span| {
            span.as_ref().map(Py::get).map(|span| internal::Span {
                start: ptr::without_provenance_mut(span.address),
                len: span.count,
                is_writable: span.writable,
            })
        });
        match (input, output) {
            (Some(buffer), None) => internal::in_place(comm, &mut call, buffer)?,
            (Some(input), Some(output)) => internal::apart(comm, &mut call, input, output)?,
            (None, Some(output)) if !internal::used_buffers(comm, &call)[0] => {
                internal::apart(comm, &mut call, &[0u8; 0][..], output)?;
                call.input = ptr::null();
            }
            _ => return Err(invalid("the input is None")),
        }
        Ok(Layout { count: call.count, input: call.input.addr(), output: call.output.addr() })
    }
}
