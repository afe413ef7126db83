//! From a rank's plan for a collective to the steps of its device program.

use super::{Area, Operand, Step};
use ccl_core::Collective;
use ccl_core::executor::schedule::{self, BoundStep};
use ccl_core::executor::{NarrowedMessage, Schedule};
use ccl_core::kernel::Form;
use ccl_core::plan;
use ccl_core::signature::mix;
use std::collections::HashMap;
use std::{ops::Range, sync::Arc};

/// The messages of one step on an edge: one of `bytes` for each of its chunks.
#[derive(Clone, Debug)]
pub struct Messages {
    pub stage: usize,
    pub chunks: Range<usize>,
    pub bytes: usize,
    /// Set if the proxy encodes or decodes them.
    pub narrowed: Option<Arc<NarrowedMessage>>,
}

/// All that a call sends to one peer, or receives from it, in the order of its steps.
#[derive(Debug)]
pub struct Edge {
    pub peer: usize,
    pub sends: bool,
    pub messages: Vec<Messages>,
    /// For alltoallv, the bytes of the pair, which no digest holds.
    pub length: Option<u64>,
}

impl Edge {
    pub fn bytes(&self) -> usize {
        self.messages.iter().map(|messages| messages.bytes * messages.chunks.len()).sum()
    }

    pub fn is_narrowed(&self) -> bool {
        self.messages.iter().any(|messages| messages.narrowed.is_some())
    }

    pub fn salt(&self) -> u32 {
        self.length.map_or(0, |length| mix(0, length) as u32)
    }
}

/// A message's FIFO is the index of its edge.
pub struct Compiled {
    pub steps: Vec<Step>,
    pub edges: Vec<Edge>,
    pub scratch_bytes: usize,
}

struct Compiler<'a> {
    schedule: &'a Schedule,
    channels: usize,
    is_ragged_pairs: bool,
    /// One copy of the scratch.
    scratch_stride: usize,
    edge_indices: HashMap<(usize, bool), usize>,
    compiled: Compiled,
}

pub fn compile(schedule: &Schedule, collective: Collective, channels: usize) -> Compiled {
    let scratch_stride = schedule.scratch_bytes().iter().sum::<usize>();
    let scratch_bytes = scratch_stride * schedule.scratch_copies * channels.min(schedule.chunking.chunks);
    let mut compiler = Compiler {
        schedule,
        channels,
        is_ragged_pairs: collective == Collective::Alltoallv,
        scratch_stride,
        edge_indices: HashMap::new(),
        compiled: Compiled { steps: Vec::new(), edges: Vec::new(), scratch_bytes },
    };
    for step in &schedule.plan.steps {
        for chunks in runs_of_equal_chunks(schedule, step) {
            if let Some(bound) = schedule.bind(step, chunks.start) {
                compiler.add(&bound, step.stage, chunks);
            }
        }
    }
    compiler.compiled
}

/// A step's blocks never grow from one chunk to the next, so chunks of as many elements are laid out alike.
/// The first stands apart if it is empty, as alltoallv's pairs meet there even with nothing to send.
fn runs_of_equal_chunks(schedule: &Schedule, step: &plan::Step) -> Vec<Range<usize>> {
    let chunking = &schedule.chunking;
    let mut runs = Vec::new();
    let mut start = 0;
    while start < chunking.chunks {
        let elements = chunking.elements(step, start);
        let (mut last_equal, mut end) =
            (start, if start == 0 && elements == 0 { 1 } else { chunking.chunks });
        while end - last_equal > 1 {
            let middle = last_equal.midpoint(end);
            if chunking.elements(step, middle) == elements {
                last_equal = middle;
            } else {
                end = middle;
            }
        }
        runs.push(start..end);
        start = end;
    }
    runs
}

impl Compiler<'_> {
    fn add(&mut self, bound: &BoundStep, stage: usize, chunks: Range<usize>) {
        let mut operands = Vec::new();
        for (index, operand) in bound.sources.iter().chain(&bound.destinations).enumerate() {
            let narrowed = NarrowedMessage::of(bound, index).map(Arc::new);
            let messages = Messages { stage, chunks: chunks.clone(), bytes: operand.bytes, narrowed };
            operands.push(self.operand(bound, operand, index >= bound.sources.len(), messages));
        }
        let mut stretches: Vec<_> =
            bound.stretches().map(|stretch| (stretch.count, stretch.offsets)).collect();
        if stretches.is_empty() && (bound.sends || bound.receives) {
            stretches.push((0, vec![0; operands.len()]));
        }
        let width = self.schedule.width(if bound.is_copy { bound.result } else { Form::Raw });
        for (index, (count, offsets)) in stretches.iter().enumerate() {
            let placed =
                operands.iter().zip(offsets).map(|(&operand, &offset)| Operand { offset, ..operand });
            let mut sources: Vec<_> = placed.collect();
            let targets = sources.split_off(bound.sources.len());
            self.compiled.steps.push(Step {
                sources,
                targets,
                bytes: count * width,
                chunks: chunks.clone(),
                stage,
                channels: 0..self.channels,
                is_copy: bound.is_copy,
                is_final: bound.result != Form::Partial,
                waits: index == 0,
                signals: index + 1 == stretches.len(),
            });
        }
    }

    fn operand(
        &mut self,
        bound: &BoundStep,
        operand: &schedule::Operand,
        sends: bool,
        messages: Messages,
    ) -> Operand {
        let (area, stride) = match operand.area {
            schedule::Area::Input => (Area::Input, self.schedule.stride_bytes),
            schedule::Area::Output => (Area::Output, self.schedule.stride_bytes),
            schedule::Area::Scratch => {
                (Area::Scratch { copies: self.schedule.scratch_copies }, self.scratch_stride)
            }
            _ => {
                let edges = &mut self.compiled.edges;
                let fifo = *self.edge_indices.entry((operand.peer, sends)).or_insert(edges.len());
                if fifo == edges.len() {
                    let length = self.is_ragged_pairs.then_some(bound.salt);
                    edges.push(Edge { peer: operand.peer, sends, messages: Vec::new(), length });
                }
                edges[fifo].messages.push(messages);
                (Area::Message { fifo, salt: edges[fifo].salt(), length: bound.salt }, 0)
            }
        };
        Operand { area, offset: 0, stride, is_partial: !bound.is_copy && operand.form == Form::Partial }
    }
}
