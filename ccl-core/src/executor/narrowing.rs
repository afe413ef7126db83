//! Steps whose messages to and from other hosts travel in a narrow [`Wire`](crate::Wire) format.
//!
//! The owner of an allreduce's result rounds its own copy as the wire rounds the others'. The host's executor does so
//! within the step. A device sends the result to its own rank, and so through the codec.

use super::bound_step::{Area, BoundStep, Narrowed};
use crate::kernel::{self, Codec, Form, Reduction, Source, StandardFloatMode};
use crate::plan::{Place, Plan, Step};
use crate::{Call, Collective, DataType, Result, Wire};
use std::mem::MaybeUninit;

/// The elements that are decoded, reduced and encoded at a time, which then stay in the first-level cache.
const ELEMENTS_AT_A_TIME: usize = 32 * Codec::BLOCK;

/// Who encodes and decodes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Encoder {
    /// The step itself, so its operands have the lengths of the encoded messages.
    Step,
    /// Whoever carries the step's messages.
    Proxy,
}

/// How one call is narrowed.
#[derive(Clone, Copy)]
pub(super) struct Narrowing {
    /// For raw and final values, unless those are as narrow already.
    element: Option<Codec>,
    partial: Codec,
    rounds_results: bool,
    encoder: Encoder,
}

impl Narrowing {
    /// Selection has checked that `wire` applies to `call`.
    pub fn new(call: &Call, wire: Wire, encoder: Encoder) -> Option<Self> {
        let (element, partial) = (Codec::new(wire, call.dtype), Codec::new(wire, DataType::F32)?);
        let rounds_results = call.collective == Collective::Allreduce && element.is_some();
        Some(Self { element, partial, rounds_results, encoder })
    }

    /// Leads each result that is to be rounded through the proxy of `rank`.
    pub fn adapt(&self, plan: &mut Plan, rank: usize) {
        if self.encoder == Encoder::Step || !self.rounds_results {
            return;
        }
        for step in std::mem::take(&mut plan.steps) {
            if step.result == Form::Final && !step.is_copy() {
                plan.steps.push(Step { destinations: vec![Place::Peer(rank)], ..step.clone() });
                plan.steps.push(Step { sources: vec![Place::Peer(rank).done()], ..step });
            } else {
                plan.steps.push(step);
            }
        }
    }

    /// Marks the messages of `step` that are narrowed. `is_encoded` tells the peers that get and send such ones.
    pub fn apply(&self, step: &mut BoundStep, is_encoded: impl Fn(usize) -> bool) {
        let codec = |form| if form == Form::Partial { Some(self.partial) } else { self.element };
        let operands = step.sources.iter().chain(&step.destinations);
        let codecs = operands.map(|it| codec(it.form).filter(|_| it.is_message() && is_encoded(it.peer)));
        let codecs: Vec<_> = codecs.collect();
        let is_result = step.result == Form::Final && !step.is_copy;
        let rounding =
            self.element.filter(|_| is_result && self.rounds_results && self.encoder == Encoder::Step);
        if rounding.is_none() && codecs.iter().all(Option::is_none) {
            return;
        }
        let runs: Vec<_> = step.stretches().map(|stretch| stretch.count).collect();
        for (operand, codec) in step.sources.iter_mut().chain(&mut step.destinations).zip(&codecs) {
            if let Some(codec) = codec.filter(|_| self.encoder == Encoder::Step) {
                operand.area = Area::Message;
                operand.bytes = runs.iter().map(|&count| codec.bytes(count)).sum();
            }
        }
        step.may_go_direct = false;
        step.lendable = None;
        step.narrowed = Some(Box::new(Narrowed { codecs, rounding }));
    }
}

/// A whole message of a device's step, for the proxy that encodes or decodes it.
#[derive(Clone, Debug)]
pub struct NarrowedMessage {
    codec: Codec,
    /// The elements of each stretch, at which blocks start anew.
    runs: Vec<usize>,
}

impl NarrowedMessage {
    /// `operand` counts the sources of `step`, and then its destinations. `None` if that one travels as it is.
    pub fn of(step: &BoundStep, operand: usize) -> Option<Self> {
        let codec = step.narrowed.as_ref()?.codecs[operand]?;
        Some(Self { codec, runs: step.stretches().map(|stretch| stretch.count).collect() })
    }

    /// Its length between the hosts.
    pub fn bytes(&self) -> usize {
        self.runs.iter().map(|&count| self.codec.bytes(count)).sum()
    }

    /// Each run's start as it is and encoded, and its elements.
    fn runs(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        self.runs.iter().scan((0, 0), |next, &count| {
            let (plain, encoded) = *next;
            *next = (plain + count * self.codec.width(), encoded + self.codec.bytes(count));
            Some((plain, encoded, count))
        })
    }

    /// # Safety
    /// `from` holds the operand's bytes, `to` has room for [`bytes`](Self::bytes), and the two do not overlap.
    pub unsafe fn encode(&self, from: *const u8, to: *mut u8) {
        let mode = StandardFloatMode::enter();
        for (plain, encoded, count) in self.runs() {
            // SAFETY: by the caller's promise.
            unsafe { self.codec.encode(&mode, from.add(plain), to.add(encoded), count) }
        }
    }

    /// # Safety
    /// `from` holds [`bytes`](Self::bytes), `to` has room for the operand's, and the two do not overlap.
    pub unsafe fn decode(&self, from: *const u8, to: *mut u8) {
        let mode = StandardFloatMode::enter();
        for (plain, encoded, count) in self.runs() {
            // SAFETY: by the caller's promise.
            unsafe { self.codec.decode(&mode, from.add(encoded), to.add(plain), count) }
        }
    }
}

#[repr(align(64))]
struct Buffer(MaybeUninit<[f32; ELEMENTS_AT_A_TIME]>);

/// Runs a narrowed step on the host, given the addresses of its first stretch.
///
/// # Safety
/// Every operand is valid for every stretch, and each narrowed one for its encoded message.
#[inline(never)]
pub(super) unsafe fn run(
    (step, narrowed): (&BoundStep, &Narrowed),
    reduction: &Reduction,
    sources: &[Source],
    destinations: &[*mut u8],
) -> Result<()> {
    let mode = StandardFloatMode::enter();
    let operands: Vec<_> = step.sources.iter().chain(&step.destinations).collect();
    let mut buffers: Vec<_> = (0..sources.len() + 2).map(|_| Buffer(MaybeUninit::uninit())).collect();
    let buffers: Vec<*mut u8> = buffers.iter_mut().map(|buffer| buffer.0.as_mut_ptr().cast()).collect();
    let (reduced, rounded) = (buffers[sources.len()], buffers[sources.len() + 1]);
    let Some(any_codec) = narrowed.codecs.iter().flatten().next().or(narrowed.rounding.as_ref()) else {
        return Ok(());
    };
    let mut decoded = sources.to_vec();
    let mut encoded_offset = 0;
    for stretch in step.stretches() {
        for first in (0..stretch.count).step_by(ELEMENTS_AT_A_TIME) {
            let count = (stretch.count - first).min(ELEMENTS_AT_A_TIME);
            let offset = |index: usize| match narrowed.codecs[index] {
                Some(_) => encoded_offset,
                None => {
                    let start = stretch.offsets[index].wrapping_sub(operands[index].offset);
                    start.wrapping_add(first * reduction.width(operands[index].form))
                }
            };
            // SAFETY: the operands hold these elements by the caller's promise, and each buffer has room for so many.
            unsafe {
                // The result in the wire's format, once that is anywhere.
                let mut encoded = None;
                for (index, source) in sources.iter().enumerate() {
                    decoded[index].data = source.data.wrapping_add(offset(index));
                    if let Some(codec) = &narrowed.codecs[index] {
                        encoded = Some(decoded[index].data).filter(|_| step.is_copy);
                        codec.decode(&mode, decoded[index].data, buffers[index], count);
                        decoded[index].data = buffers[index];
                    }
                }
                if !step.is_copy {
                    reduction.combine_in(&mode, &decoded, &[reduced], step.result, count, false)?;
                }
                if let Some(codec) = &narrowed.rounding {
                    codec.encode(&mode, reduced, rounded, count);
                    codec.decode(&mode, rounded, reduced, count);
                    encoded = Some(rounded.cast_const());
                }
                let result = if step.is_copy { decoded[0].data } else { reduced };
                for (index, destination) in (sources.len()..).zip(destinations) {
                    let to = destination.wrapping_add(offset(index));
                    match (&narrowed.codecs[index], encoded) {
                        (None, _) => kernel::copy(result, &[to], count * reduction.width(step.result), false),
                        (Some(codec), Some(from)) => kernel::copy(from, &[to], codec.bytes(count), false),
                        (Some(codec), None) => {
                            codec.encode(&mode, result, to, count);
                            encoded = Some(to.cast_const());
                        }
                    }
                }
            }
            encoded_offset += any_codec.bytes(count);
        }
    }
    Ok(())
}
