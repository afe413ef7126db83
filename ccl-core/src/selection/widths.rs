//! How many bytes a reduction really sends between hosts. Partial sums of narrow floats travel as f32, and a narrow
//! wire format shrinks everything.

use crate::algorithms::{Method, Participant};
use crate::kernel::{Codec, Form, Reduction};
use crate::{Call, Collective, DataType, Op, Topology, Wire};

/// Among more participants, the share of partial values hardly changes.
const MAX_PLANNED_PARTICIPANTS: usize = 256;

/// The bytes that a value takes between hosts, for each byte of the call's type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Widths {
    raw: f64,
    partial: f64,
    result: f64,
}

impl Widths {
    pub const EQUAL: Self = Self { raw: 1.0, partial: 1.0, result: 1.0 };

    pub fn new(call: &Call, wire: Wire) -> Self {
        let reduction = call.collective.reduces().then(|| Reduction::new(call.dtype, &call.op, 1));
        let Some(Ok(reduction)) = reduction else { return Self::EQUAL };
        let width = |dtype, form| {
            let block_bytes = Codec::new(wire, dtype)
                .map_or(Codec::BLOCK * reduction.width(form), |codec| codec.bytes(Codec::BLOCK));
            block_bytes as f64 / (Codec::BLOCK * call.dtype.size()) as f64
        };
        let (partial, result) = (width(DataType::F32, Form::Partial), width(call.dtype, Form::Final));
        Self { raw: if matches!(call.op, Op::PreMulSum(_)) { partial } else { result }, partial, result }
    }

    /// The mean over all that the root sends and receives, in the plan that `method` runs between hosts.
    pub fn mean(self, collective: Collective, method: Method, participants: usize) -> f64 {
        if self.partial == self.result {
            return self.result;
        }
        let topology = Topology::new(0..participants.min(MAX_PLANNED_PARTICIPANTS));
        let Some(plan) = method.carrier().plan(collective, Participant::new(&topology, 0, 0)) else {
            return self.result;
        };
        let (mut blocks, mut weighted) = (0.0, 0.0);
        for step in &plan.steps {
            let received = step.sources.iter().filter(|from| from.place.peer().is_some());
            for form in received.map(|from| from.form).chain(step.receivers().map(|_| step.result)) {
                let width = match form {
                    Form::Final => self.result,
                    Form::Raw if method.between.is_none() => self.raw,
                    // With two levels, a host's contribution is a sum already.
                    _ => self.partial,
                };
                blocks += step.blocks.count() as f64;
                weighted += step.blocks.count() as f64 * width;
            }
        }
        weighted / blocks.max(1.0)
    }
}
