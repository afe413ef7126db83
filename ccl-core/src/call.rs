//! One call, described without Rust types: what every face hands to a communicator.

use crate::{DataType, Error, Op, error};
use std::{fmt, ptr, str::FromStr};

/// The kinds of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Collective {
    Allreduce,
    Reduce,
    Broadcast,
    Allgather,
    Allgatherv,
    ReduceScatter,
    Alltoall,
    Alltoallv,
    Gather,
    Scatter,
    Barrier,
    Send,
    Recv,
}

impl Collective {
    /// In the order of their discriminants.
    #[doc(hidden)]
    pub const ALL: [(Self, &str); 13] = [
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

    #[doc(hidden)]
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::Allreduce | Self::Reduce | Self::ReduceScatter)
    }

    #[doc(hidden)]
    #[inline]
    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    #[doc(hidden)]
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
#[allow(missing_docs)]
pub struct Call<'a> {
    pub collective: Collective,
    pub input: *const u8,
    pub output: *mut u8,
    /// For a collective whose buffer has a part for each rank, the elements in one part.
    pub count: usize,
    pub dtype: DataType,
    pub op: Op,
    /// The root, or the peer of a send or receive.
    pub root: usize,
    pub tag: u64,
    /// The parts of `input`, packed in rank order.
    pub input_counts: &'a [usize],
    /// The parts of `output`, packed in rank order.
    pub output_counts: &'a [usize],
}

#[allow(missing_docs)]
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
        }
    }

    #[inline]
    pub fn barrier() -> Self {
        Self::new(Collective::Barrier, ptr::null(), ptr::null_mut(), 0, DataType::U8)
    }

    #[inline]
    pub fn send(input: *const u8, count: usize, dtype: DataType, peer: usize, tag: u64) -> Self {
        Self { root: peer, tag, ..Self::new(Collective::Send, input, ptr::null_mut(), count, dtype) }
    }

    #[inline]
    pub fn recv(output: *mut u8, count: usize, dtype: DataType, peer: usize, tag: u64) -> Self {
        Self { root: peer, tag, ..Self::new(Collective::Recv, ptr::null(), output, count, dtype) }
    }

    #[inline]
    pub fn with_op(mut self, op: Op) -> Self {
        self.op = op;
        self
    }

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
