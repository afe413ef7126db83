//! What ranks must agree on in a call, and how to put a disagreement into words.

use crate::{Call, Collective, DataType, Op};
use serde::{Deserialize, Serialize};
use std::fmt;

/// Why a call was made, where that is more than its arguments say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Plain,
    /// This rank refused the arguments. The call still counts, or its next would pair with the others' last.
    Refused,
    /// Several small allreduces of a group, as one.
    Fused,
    /// The buffers are a device's.
    Device,
    Split,
    Close,
    /// The collectives that make a window. A receive stands for a wait on one.
    Window,
    Grow,
    SetWire,
}

const PURPOSES: [Purpose; 9] = {
    use Purpose::*;
    [Plain, Refused, Fused, Device, Split, Close, Window, Grow, SetWire]
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// Collective, purpose and operator, a byte each, and the type in the upper half.
    pub(crate) kind: u64,
    pub(crate) count: u64,
    /// The root or peer, or a hash of how `count` is divided.
    pub(crate) detail: u64,
}

/// The call that an internal message belongs to.
#[derive(Clone, Copy, Debug)]
pub struct UserCall {
    pub signature: Signature,
    pub tag: u64,
}

impl UserCall {
    #[inline]
    pub fn new(call: &Call, purpose: Purpose) -> Self {
        Self { signature: Signature::new(call, purpose), tag: call.tag }
    }
}

impl fmt::Display for UserCall {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.signature.with_tag(self.tag))
    }
}

/// Not secure, but every bit of each input reaches every bit of the result.
#[inline]
pub fn mix(state: u64, word: u64) -> u64 {
    let product = u128::from(state ^ word ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

impl Signature {
    #[inline(always)]
    pub fn new(call: &Call, purpose: Purpose) -> Self {
        let collective = call.collective;
        let op = if collective.reduces() { call.op.code() } else { 0 };
        let kind = collective as u64
            | (purpose as u64) << 8
            | u64::from(op) << 16
            | u64::from(call.dtype.code()) << 32;
        let detail =
            if collective.has_root() || collective.is_point_to_point() { call.root as u64 } else { 0 };
        let plain = Self { kind, count: call.count as u64, detail };
        match collective {
            _ if purpose == Purpose::Refused => Self { kind: kind & 0xffff, ..Self::default() },
            Collective::Allgatherv => plain.divided(call.output_counts.iter().copied()),
            Collective::Alltoallv => Self { count: 0, ..plain },
            _ => plain,
        }
    }

    /// For a call whose arguments were bad.
    pub(crate) fn refused(collective: Collective) -> Self {
        Self::new(&Call { collective, ..Call::barrier() }, Purpose::Refused)
    }

    /// For a call whose count is the sum of `counts`.
    pub fn divided(self, counts: impl Iterator<Item = usize>) -> Self {
        let add = |(sum, hash): (u64, u64), count| (sum.wrapping_add(count as u64), mix(hash, count as u64));
        let (count, detail) = counts.fold((0, 0), add);
        Self { count, detail, ..self }
    }

    #[inline]
    pub fn hash(self) -> u64 {
        mix(mix(mix(0, self.kind), self.count), self.detail)
    }

    /// Six bits, good enough to choose a place in a cache.
    #[inline]
    pub(crate) fn quick_hash(self) -> usize {
        let word = self.kind.rotate_left(20) ^ self.count ^ self.detail.rotate_left(40);
        (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize
    }

    pub fn collective(self) -> Collective {
        Collective::ALL.get(usize::from(self.kind as u8)).map_or(Collective::Barrier, |row| row.0)
    }

    pub fn purpose(self) -> Purpose {
        PURPOSES.get(usize::from((self.kind >> 8) as u8)).copied().unwrap_or(Purpose::Plain)
    }

    pub fn dtype(self) -> DataType {
        DataType::from_code((self.kind >> 32) as u32)
    }

    pub(crate) fn op(self) -> &'static str {
        Op::name_of((self.kind >> 16) as u8)
    }

    /// What the user called.
    pub fn name(self) -> &'static str {
        match self.purpose() {
            Purpose::Split => "split",
            Purpose::Close => "close",
            Purpose::Window => "window",
            Purpose::Grow => "grow",
            Purpose::SetWire => "set_wire",
            _ => self.collective().name(),
        }
    }

    /// A send or receive with its tag, or a wait with its window's number, in words. A collective has only its name.
    pub fn with_tag(self, tag: u64) -> String {
        match self.purpose() {
            _ if !self.collective().is_point_to_point() => self.name().to_owned(),
            Purpose::Window => format!("{self} on window #{tag}"),
            _ => format!("{self} with tag {tag}"),
        }
    }

    /// Each argument that ranks compare, by name, in the order in which a difference is worth reporting.
    fn arguments(self) -> [(&'static str, String); 8] {
        let is = |purpose, yes: &str, no: &str| (if self.purpose() == purpose { yes } else { no }).to_owned();
        let division = format!("{} (hash {:04x})", self.count, self.detail as u16);
        [
            ("collective", self.name().to_owned()),
            ("the call", is(Purpose::Refused, "refused for a bad argument", "valid")),
            ("the call", is(Purpose::Fused, "fused with others of a group", "on its own")),
            ("memory", is(Purpose::Device, "a device's", "the host's")),
            ("type", self.dtype().to_string()),
            ("operator", self.op().to_owned()),
            ("count", self.count.to_string()),
            if self.collective().has_root() {
                ("root", self.detail.to_string())
            } else {
                ("the division of the count", division)
            },
        ]
    }

    /// `count is 12 on rank 0 but 3000000 on rank 1`
    pub fn difference((rank, ours): (usize, Self), (other, theirs): (usize, Self)) -> String {
        let differing =
            ours.arguments().into_iter().zip(theirs.arguments()).find(|(ours, theirs)| ours != theirs);
        match differing {
            Some(((name, ours), (_, theirs))) => {
                format!("{name} is {ours} on rank {rank} but {theirs} on rank {other}")
            }
            None => format!("the counts differ on rank {rank} and rank {other}"),
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let collective = self.collective();
        if (self.purpose(), collective) == (Purpose::Window, Collective::Recv) {
            return write!(f, "wait for a signal from rank {}", self.detail);
        }
        f.write_str(self.name())?;
        match (self.purpose(), collective) {
            (Purpose::Refused, _) => return f.write_str(" (refused)"),
            (Purpose::Split | Purpose::Close | Purpose::Window | Purpose::Grow | Purpose::SetWire, _)
            | (_, Collective::Barrier) => {
                return Ok(());
            }
            (_, Collective::Alltoallv) => write!(f, " of {}", self.dtype())?,
            _ => write!(f, " of {} {}", self.count, self.dtype())?,
        }
        match collective {
            Collective::Recv if self.detail == Call::ANY_SOURCE as u64 => f.write_str(" from any rank")?,
            Collective::Recv => write!(f, " from rank {}", self.detail)?,
            Collective::Send => write!(f, " to rank {}", self.detail)?,
            _ if collective.has_root() => write!(f, ", root {}", self.detail)?,
            _ => {}
        }
        if collective.reduces() { write!(f, ", {}", self.op()) } else { Ok(()) }
    }
}
