//! Checks of a call's arguments, before anything is written.

use crate::{Call, Collective::*, Result, error};

/// The bytes that a call touches on this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub input: usize,
    pub output: usize,
    /// How far the output starts after the input when the call is in place; `None` if it cannot be.
    pub in_place: Option<isize>,
}

impl Extent {
    pub fn larger(self) -> usize {
        self.input.max(self.output)
    }

    /// Checks that the call's buffers are there and do not partly overlap.
    #[inline(always)]
    pub fn check_addresses(&self, call: &Call) -> Result<()> {
        let (input, output) = (call.input.addr(), call.output.addr());
        let ahead = output.wrapping_sub(input);
        let apart = ahead >= self.input && ahead.wrapping_neg() >= self.output;
        if input.min(output) != 0 && (apart || self.in_place == Some(ahead as isize)) {
            return Ok(());
        }
        self.check_unusual(input, output)
    }

    #[inline(never)]
    fn check_unusual(&self, input: usize, output: usize) -> Result<()> {
        for (name, address, bytes) in [("input", input, self.input), ("output", output, self.output)] {
            if address == 0 && bytes > 0 {
                return Err(error!(InvalidArgument, "{name} is null, but should hold {bytes} bytes"));
            }
        }
        let overlap =
            input.max(output) < input.wrapping_add(self.input).min(output.wrapping_add(self.output));
        match self.in_place {
            Some(offset) if overlap && offset != output.wrapping_sub(input) as isize => {
                Err(error!(InvalidArgument, "input and output overlap, other than exactly in place"))
            }
            None if overlap => Err(error!(InvalidArgument, "input and output overlap, but must be apart")),
            _ => Ok(()),
        }
    }
}

/// Checks everything but the addresses and the operator.
#[inline(always)]
pub fn extent(call: &Call, rank: usize, size: usize) -> Result<Extent> {
    let (collective, root) = (call.collective, call.root);
    let any_source = collective == Recv && root == Call::ANY_SOURCE;
    if root >= size && (collective.has_root() || collective.is_point_to_point()) && !any_source {
        let name = if collective.has_root() { "root" } else { "peer" };
        return Err(error!(InvalidArgument, "{name} is {root}, but the ranks are 0 to {}", size - 1));
    }
    if matches!(collective, Allgatherv | Alltoallv) {
        return ragged_extent(call, rank, size);
    }
    let parts =
        if matches!(collective, Allgather | ReduceScatter | Alltoall | Gather | Scatter) { size } else { 1 };
    let all = bytes(call.count.checked_mul(parts), call, "count")?;
    let one = call.count * call.dtype.size();
    let (at_root, mine) = (|bytes| if rank == root { bytes } else { 0 }, (rank * one) as isize);
    let (input, output, in_place) = match collective {
        Reduce => (one, at_root(one), 0),
        Broadcast => (at_root(one), one, 0),
        Allgather => (one, all, -mine),
        Gather => (one, at_root(all), -mine),
        ReduceScatter => (all, one, mine),
        Scatter => (at_root(all), one, mine),
        Send => (one, 0, 0),
        Recv => (0, one, 0),
        _ => (all, all, 0),
    };
    if collective == Barrier && call.count > 0 {
        return Err(error!(InvalidArgument, "count is {}, but a barrier has no data", call.count));
    }
    Ok(Extent { input, output, in_place: Some(in_place) })
}

#[inline]
fn bytes(count: Option<usize>, call: &Call, argument: &str) -> Result<usize> {
    let bytes = count
        .and_then(|count| count.checked_mul(call.dtype.size()))
        .filter(|&bytes| bytes <= isize::MAX as usize / 4);
    bytes.ok_or_else(|| {
        error!(InvalidArgument, "{argument} overflows: no buffer holds so many {}", call.dtype)
    })
}

fn ragged_extent(call: &Call, rank: usize, size: usize) -> Result<Extent> {
    let total = |counts: &[usize], argument| {
        if counts.len() != size {
            return Err(error!(
                InvalidArgument,
                "{argument} has {} entries, but there are {size} ranks",
                counts.len()
            ));
        }
        bytes(counts.iter().try_fold(0, |sum: usize, &count| sum.checked_add(count)), call, argument)
    };
    let (output, width) = (total(call.output_counts, "output_counts")?, call.dtype.size());
    let own = call.output_counts[rank];
    if call.collective == Allgatherv {
        let before = call.output_counts[..rank].iter().sum::<usize>() * width;
        return Ok(Extent { input: own * width, output, in_place: Some(-(before as isize)) });
    }
    let input = total(call.input_counts, "input_counts")?;
    let sent = call.input_counts[rank];
    if sent != own {
        return Err(error!(
            InvalidArgument,
            "input_counts[{rank}] is {sent} but output_counts[{rank}] is {own}, on rank {rank} itself"
        ));
    }
    Ok(Extent { input, output, in_place: None })
}
