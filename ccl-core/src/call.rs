//! One call, described without Rust types: what every face hands to a communicator.

use crate::{DataType, Error, Op, error};
use std::{fmt, mem::ManuallyDrop, ops::Deref, ptr, str::FromStr};

/// The kinds of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Collective {
    /// The reduction of all ranks' inputs, on every rank.
    Allreduce,
    /// The reduction of all ranks' inputs, on the root.
    Reduce,
    /// The root's input, on every rank.
    Broadcast,
    /// All ranks' inputs, on every rank.
    Allgather,
    /// An allgather of parts with any lengths.
    Allgatherv,
    /// On each rank, the reduction of its part.
    ReduceScatter,
    /// A part from each rank to each rank.
    Alltoall,
    /// An alltoall of parts with any lengths.
    Alltoallv,
    /// All ranks' inputs, on the root.
    Gather,
    /// On each rank, its part of the root's input.
    Scatter,
    /// Ends once every rank has come.
    Barrier,
    /// A message to one rank.
    Send,
    /// A message from one rank.
    Recv,
}

impl Collective {
    /// In the order of their discriminants.
    pub(crate) const ALL: [(Self, &str); 13] = [
        (Self::Allreduce, "allreduce"),
        (Self::Reduce, "reduce"),
        (Self::Broadcast, "broadcast"),
        (Self::Allgather, "allgather"),
        (Self::Allgatherv, "allgatherv"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::Alltoall, "alltoall"),
        (Self::Alltoallv, "alltoallv"),
        (Self::Gather, "gather"),
        (Self::Scatter, "scatter"),
        (Self::Barrier, "barrier"),
        (Self::Send, "send"),
        (Self::Recv, "recv"),
    ];

    /// As in messages and on the command line: `reduce_scatter`.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    /// Whether it takes an operator.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::Allreduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether it takes a root.
    #[inline]
    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether it is a send or a receive, in which the other ranks take no part.
    #[inline]
    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Collective {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let letters = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
        let wanted = letters(text).replace("bcast", "broadcast");
        Self::ALL.iter().find(|row| letters(row.1) == wanted).map(|row| row.0).ok_or_else(|| {
            let known = Self::ALL.map(|row| row.1).join(", ");
            error!(InvalidArgument, "unknown collective {text:?}; known are {known}")
        })
    }
}

/// A call on raw memory, for bindings to other languages.
///
/// Counts are in elements. A buffer that this rank does not use, or that holds nothing, may be null. A call
/// is in place when the smaller buffer is exactly this rank's part of the larger; other overlaps are refused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The kind of call.
    pub collective: Collective,
    /// What is read.
    pub input: *const u8,
    /// What is written.
    pub output: *mut u8,
    /// For a collective whose buffer has a part for each rank, the elements in one part.
    pub count: usize,
    /// The type of the elements.
    pub dtype: DataType,
    /// Used only by a collective that reduces.
    pub op: Op,
    /// The root, or the peer of a send or receive.
    pub root: usize,
    /// What pairs a send with its receive.
    pub tag: u64,
    /// The parts of `input`, packed in rank order.
    pub input_counts: &'a [usize],
    /// The parts of `output`, packed in rank order.
    pub output_counts: &'a [usize],
    /// A name for a collective on host memory, such as its tensor's, which has to be the same on all ranks.
    pub match_id: &'a str,
}

impl<'a> Call<'a> {
    /// As the peer of a receive: whichever rank sends that tag first.
    pub const ANY_SOURCE: usize = usize::MAX;

    /// A call with a sum as its operator, root 0 and tag 0.
    #[inline]
    pub fn new(
        collective: Collective,
        input: *const u8,
        output: *mut u8,
        count: usize,
        dtype: DataType,
    ) -> Self {
        let (input_counts, output_counts) = (&[], &[]);
        Self {
            collective,
            input,
            output,
            count,
            dtype,
            op: Op::Sum,
            root: 0,
            tag: 0,
            input_counts,
            output_counts,
            match_id: "",
        }
    }

    /// A barrier.
    #[inline]
    pub fn barrier() -> Self {
        Self::new(Collective::Barrier, ptr::null(), ptr::null_mut(), 0, DataType::U8)
    }

    /// A send of `count` elements to `peer`.
    #[inline]
    pub fn send(input: *const u8, count: usize, dtype: DataType, peer: usize, tag: u64) -> Self {
        Self { root: peer, tag, ..Self::new(Collective::Send, input, ptr::null_mut(), count, dtype) }
    }

    /// A receive of `count` elements from `peer`.
    #[inline]
    pub fn recv(output: *mut u8, count: usize, dtype: DataType, peer: usize, tag: u64) -> Self {
        Self { root: peer, tag, ..Self::new(Collective::Recv, ptr::null(), output, count, dtype) }
    }

    /// A copy to pass to a function that is not inlined, so that the call itself can stay in registers.
    #[inline(always)]
    pub(crate) fn spilled(&self) -> impl Deref<Target = Self> {
        // SAFETY: the copy is only read, is never dropped, and does not outlive `self`.
        ManuallyDrop::new(unsafe { ptr::read(self) })
    }

    /// Sets the operator.
    #[inline]
    pub fn with_op(mut self, op: Op) -> Self {
        self.op = op;
        self
    }

    /// Sets the root.
    #[inline]
    pub fn with_root(mut self, root: usize) -> Self {
        self.root = root;
        self
    }

    /// Gives allgatherv its output counts, or alltoallv both. Either ignores `count`.
    #[inline]
    pub fn with_counts(mut self, input_counts: &'a [usize], output_counts: &'a [usize]) -> Self {
        (self.input_counts, self.output_counts) = (input_counts, output_counts);
        self
    }
}
