//! The formats in which sums travel between hosts.

use crate::{Error, error};
use std::{fmt, str::FromStr};

/// What sums and averages of floats send between hosts. A narrow format sends fewer bytes, and rounds. All ranks still
/// get the same bits, and a NaN or an infinity still shows in the result.
///
/// Calls of up to 4 KiB, calls of `f64` and other operators always stay exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wire {
    /// Nothing is rounded for the network.
    #[default]
    Exact,
    /// Two bytes an element. Each crossing changes a value by at most 1/256 of itself.
    Bf16,
    /// One byte an element, and one for the scale of each block of 32. Each crossing changes a value by at most 1/126 of
    /// the largest in its block.
    Int8,
}

/// In the order of the variants.
pub(crate) const WIRES: [(&str, Wire); 3] =
    [("exact", Wire::Exact), ("bf16", Wire::Bf16), ("int8", Wire::Int8)];

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(WIRES[*self as usize].0)
    }
}

impl FromStr for Wire {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = WIRES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        let unknown = || error!(InvalidArgument, "wire is {text:?}, but must be exact, bf16 or int8");
        found.map(|&(_, wire)| wire).ok_or_else(unknown)
    }
}
