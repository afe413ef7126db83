//! One collective at one size: its calls, and what their buffers hold.

use super::values::Content;
use crate::raw::{Call, Collective, Collective::*};
use crate::{DataType, Error, Op};
use ccl_core::selection::parts;
use std::{ops::Range, str::FromStr};

const PAGE: usize = 4096;

/// A collective; [`Send`] stands for a send to the next rank together with a receive from the one before.
#[derive(Clone, Copy, PartialEq)]
pub struct Operation(Collective);

impl Operation {
    pub const BARRIER: Self = Self(Barrier);

    pub fn all() -> Vec<Self> {
        let collectives =
            [Allreduce, Reduce, Broadcast, Allgather, Allgatherv, ReduceScatter, Alltoall, Alltoallv];
        collectives.into_iter().chain([Gather, Scatter, Barrier, Send]).map(Self).collect()
    }

    pub fn collective(self) -> Collective {
        self.0
    }

    pub fn name(self) -> &'static str {
        if self.0 == Send { "sendrecv" } else { self.0.name() }
    }
}

impl FromStr for Operation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let ring = text.trim().to_lowercase().replace(['_', '-', '/'], "") == "sendrecv";
        let collective = if ring { Send } else { text.parse()? };
        Ok(Self(if collective == Recv { Send } else { collective }))
    }
}

pub struct Case {
    pub operation: Operation,
    pub dtype: DataType,
    pub op: Option<Op>,
    pub root: Option<usize>,
    pub ranks: usize,
    /// Elements in one block.
    pub count: usize,
    /// `count` for each rank, as the collectives with counts take it.
    counts: Vec<usize>,
}

/// Where a rank's input or output lies in the benchmark's memory, and what its blocks hold.
pub struct Buffer {
    start: usize,
    block_bytes: usize,
    contents: Vec<Content>,
}

impl Buffer {
    pub fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Content)> {
        let start = |block: usize| self.start + block * self.block_bytes;
        self.contents
            .iter()
            .enumerate()
            .map(move |(block, &content)| (start(block)..start(block + 1), content))
    }
}

impl Case {
    /// `bytes` is rounded down to whole blocks of whole elements.
    pub fn new(
        operation: Operation,
        bytes: usize,
        dtype: DataType,
        op: &Op,
        root: usize,
        ranks: usize,
    ) -> Self {
        let count = bytes / dtype.size() / parts(operation.0, ranks);
        let (op, root) = (operation.0.reduces().then(|| op.clone()), operation.0.has_root().then_some(root));
        Self { operation, dtype, op, root, ranks, count, counts: vec![count; ranks] }
    }

    /// Of the larger buffer.
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size() * parts(self.operation.0, self.ranks)
    }

    /// The memory that a rank needs for both buffers.
    pub fn room(&self) -> usize {
        self.bytes().div_ceil(PAGE).saturating_mul(2 * PAGE)
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it: the figure to compare with a link's.
    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.operation.0 {
            Allreduce => 2.0 * others,
            Reduce | Broadcast | Send => 1.0,
            _ => others,
        }
    }

    pub fn can_run_in_place(&self) -> bool {
        !matches!(self.operation.0, Alltoallv | Send | Barrier)
    }

    /// A rank's input and output.
    pub fn buffers(&self, rank: usize, in_place: bool) -> [Buffer; 2] {
        let (collective, root) = (self.operation.0, self.root.unwrap_or(0));
        let input = |rank, block| Content::Input { rank, block };
        let inputs = match collective {
            Broadcast | Scatter if rank != root => 0,
            ReduceScatter | Alltoall | Alltoallv | Scatter => self.ranks,
            _ => 1,
        };
        let outputs = match collective {
            Reduce | Gather if rank != root => Vec::new(),
            Allreduce | Reduce => vec![Content::Reduced { block: 0 }],
            ReduceScatter => vec![Content::Reduced { block: rank }],
            Allgather | Allgatherv | Gather => (0..self.ranks).map(|from| input(from, 0)).collect(),
            Alltoall | Alltoallv => (0..self.ranks).map(|from| input(from, rank)).collect(),
            Scatter => vec![input(root, rank)],
            Send => vec![input(self.previous(rank), 0)],
            _ => vec![input(root, 0)],
        };
        let block_bytes = self.count * self.dtype.size();
        let (input_start, output_start) = match collective {
            _ if !in_place => (0, self.room() / 2),
            Allgather | Allgatherv | Gather => (rank * block_bytes, 0),
            ReduceScatter | Scatter => (0, rank * block_bytes),
            _ => (0, 0),
        };
        [
            Buffer {
                start: input_start,
                block_bytes,
                contents: (0..inputs).map(|block| input(rank, block)).collect(),
            },
            Buffer { start: output_start, block_bytes, contents: outputs },
        ]
    }

    /// What a rank starts together, on memory that begins at `base`.
    pub fn calls(&self, rank: usize, base: *mut u8, buffers: &[Buffer; 2]) -> Vec<Call<'_>> {
        let [input, output] = buffers.each_ref().map(|buffer| base.wrapping_add(buffer.start));
        let call = Call::new(self.operation.0, input, output, self.count, self.dtype);
        match self.operation.0 {
            Barrier => vec![Call::barrier()],
            Send => vec![
                Call::send(input, self.count, self.dtype, (rank + 1) % self.ranks, 0),
                Call::recv(output, self.count, self.dtype, self.previous(rank), 0),
            ],
            Allgatherv => vec![call.with_counts(&[], &self.counts)],
            Alltoallv => vec![call.with_counts(&self.counts, &self.counts)],
            _ => vec![call.with_op(self.op.clone().unwrap_or(Op::Sum)).with_root(self.root.unwrap_or(0))],
        }
    }

    fn previous(&self, rank: usize) -> usize {
        (rank + self.ranks - 1) % self.ranks
    }
}
