//! Device programs: what kernels/program.cl runs, and the words in which it reads them.
//!
//! A program has sequences of steps, which run independently of each other. A collective is one sequence, and a
//! group has one for each peer and direction. A step is a plan's, bound to addresses. Each channel takes every n-th
//! chunk through its sequence, so it runs a copy of the plan that the checker has proved.

pub(crate) mod compile;
pub(crate) mod merge;

use crate::kernel::{Format, ITEM};
use bytemuck::{Pod, Zeroable};
use ccl_core::{Result, error};
use std::{ffi::CStr, ops::Range};

pub const KERNEL_NAME: &CStr = c"run";

/// The work items of a group on Level Zero, and the most threads of a block on CUDA.
pub const GROUP_SIZE: usize = 256;
pub(crate) const MAX_THREADS: usize = 512;
const MIN_THREADS: usize = 64;

/// The kernel counts the blocks that have left in ten bits.
pub(crate) const MAX_BLOCKS: usize = 1023;

/// The most sources and targets of one step together.
const MAX_OPERANDS: usize = 512;

/// Messages that one channel of a FIFO holds.
pub(crate) const SLOTS: usize = 4;
const _: () = assert!(SLOTS >= ccl_core::transport::QUEUE_DEPTH, "plans are proved for deeper queues");

/// The bytes of the flags and counters at one end of one channel.
pub(crate) const FIFO_BYTES: usize = 256;

/// The longest message that can go as packets, in each of which 4 bytes of data come with a flag.
pub(crate) const MAX_PACKED_BYTES: usize = MAX_THREADS * ITEM;
/// Up to so many ranks, the kernel has the whole program of such a call in its shared memory.
pub(crate) const MAX_PACKED_RANKS: usize = 16;
pub(crate) const PACKET_SLOT_BYTES: usize = 2 * MAX_PACKED_BYTES;
/// kernels/packets.cl says why there are more than of other slots.
pub(crate) const PACKET_SLOTS: usize = 2 * SLOTS;

/// Bits of [`Arguments::flags`].
pub(crate) mod flags {
    /// An earlier launch of the call has left its cursors.
    pub const RESUMES: u64 = 1;
    /// A block leaves where it would wait, and a later launch goes on from there.
    pub const SUSPENDS: u64 = 2;
    /// Another round of the call follows.
    pub const CONTINUES: u64 = 4;
    /// After a failure the kernel stays until the host releases it.
    pub const HOLDS: u64 = 8;
    /// The kernel tells the host that it has begun.
    pub const ANNOUNCES: u64 = 16;
    pub const IS_REPLAY: u64 = 32;
    /// The call has failed before it began.
    pub const FAILS: u64 = 64;
    /// A replay tells the host of itself only if it has to wait or fails, as a write to the host slows its fences.
    pub const IS_QUIET: u64 = 128;
    /// Where the kernel would wait it ends instead, and tells the host that it has missed.
    pub const TESTS: u64 = 256;
    /// The program's messages are packets.
    pub const HAS_PACKETS: u64 = 512;
    /// Its steps are those that [`is_one_shot_allreduce`](super::is_one_shot_allreduce) accepts, of a sum or an average.
    pub const IS_ONE_SHOT_SUM: u64 = 1024;
}

/// The kernel's one parameter.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    /// The program in pinned memory, its copy on the device, its length, and what marks that copy as whole.
    pub program: u64,
    pub mirror: u64,
    pub words: u64,
    pub id: u64,
    /// A word for each block and sequence.
    pub cursors: u64,
    pub input: u64,
    pub output: u64,
    /// What each message is stamped with.
    pub digest: u64,
    pub arithmetic: u64,
    pub factor: u64,
    /// Unless 0, where the factor is read from.
    pub factor_at: u64,
    /// The call's status in pinned memory, its count of blocks that have left, and its number. Behind that count lies
    /// whether a quiet replay has spoken.
    pub status: u64,
    pub counter: u64,
    pub number: u64,
    /// The words by which the host cancels and releases, and the one that a failed kernel leaves for later ones.
    pub host: u64,
    pub poisoned: u64,
    /// What the stream waits for between the launches of a call that suspends.
    pub doorbell: u64,
    /// Unless 0, the launch only waits for this word to reach `number`.
    pub after: u64,
    pub flags: u64,
    /// How often a block that suspends looks again before it leaves.
    pub polls: u64,
    /// Where one rank works for all: their flags, their count, and the round.
    pub rank_flags: u64,
    pub ranks: u64,
    pub round: u64,
    pub round_offset: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub format: Format,
    pub blocks: usize,
    /// A back end may take another number.
    pub threads: usize,
    pub arguments: Arguments,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum FifoKind {
    #[default]
    Queue,
    /// A chunk's slot follows from its number, and not from the messages before the call.
    Ring,
    /// It has no slots, so its sender never waits.
    Counter,
}

/// One direction between two ranks, or between a rank and its proxy. Addresses are those of channel 0.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fifo {
    /// The end that this rank polls, and the one that it signals.
    pub own: u64,
    pub theirs: u64,
    /// In the receiver's memory.
    pub slots: u64,
    pub slot_bytes: usize,
    pub kind: FifoKind,
    /// What the kernel reports when it waits here.
    pub name: usize,
    /// Unless 0, the words that wake the peer's stream.
    pub doorbells: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Area {
    Input,
    Output,
    Buffer(u64),
    /// Each channel has so many copies, which its chunks take in turn.
    Scratch {
        copies: usize,
    },
    /// A buffer of a rank that shares the GPU, and the offset that holds if that rank bounces it.
    Shared {
        rank: usize,
        is_output: bool,
        bounced_offset: usize,
    },
    /// An index into the program's FIFOs. Both ends must have the same `salt`; `length` is for the error if not.
    Message {
        fifo: usize,
        salt: u32,
        length: u64,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub area: Area,
    pub offset: usize,
    /// The bytes from one chunk, or one copy of the scratch, to the next.
    pub stride: usize,
    pub is_partial: bool,
}

impl Operand {
    pub fn new(area: Area, stride: usize) -> Self {
        Self { area, offset: 0, stride, is_partial: false }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub sources: Vec<Operand>,
    pub targets: Vec<Operand>,
    /// Of each operand that is not partial; for a copy, of all.
    pub bytes: usize,
    /// The chunks that the step is for.
    pub chunks: Range<usize>,
    pub stage: usize,
    /// The blocks that share those chunks.
    pub channels: Range<usize>,
    pub is_copy: bool,
    pub is_final: bool,
    /// A message in several stretches takes a step for each. The first waits for it, and the last signals.
    pub waits: bool,
    pub signals: bool,
}

impl Step {
    /// Whether kernels/packets.cl can run it.
    pub fn takes_packets(&self) -> bool {
        let is_plain = |operand: &Operand| match operand.area {
            Area::Input | Area::Output => !operand.is_partial,
            Area::Message { .. } => !operand.is_partial && operand.offset == 0,
            _ => false,
        };
        self.bytes <= MAX_PACKED_BYTES
            && self.chunks == (0..1)
            && self.waits
            && self.signals
            && self.sources.iter().chain(&self.targets).all(is_plain)
    }

    /// A copy of one chunk, on one channel.
    pub fn copy(sources: Vec<Operand>, targets: Vec<Operand>, bytes: usize) -> Self {
        Self {
            sources,
            targets,
            bytes,
            chunks: 0..1,
            stage: 0,
            channels: 0..1,
            is_copy: true,
            is_final: true,
            waits: true,
            signals: true,
        }
    }

    /// This step for `total` bytes in chunks of its own size: one step for the whole chunks, and one for the rest.
    pub fn spread(self, total: usize) -> impl Iterator<Item = Self> {
        let (whole, rest) = (total / self.bytes, total % self.bytes);
        let last = Self { bytes: rest, chunks: whole..whole + 1, ..self.clone() };
        let first = Self { chunks: 0..whole, ..self };
        [(whole > 0).then_some(first), (rest > 0 || whole == 0).then_some(last)].into_iter().flatten()
    }

    /// The round in which its channels have all done with it.
    pub fn end_round(&self) -> usize {
        self.stage + self.chunks.end.div_ceil(self.channels.len())
    }
}

/// Whether the first step sends the input to all other ranks, and the second reduces what has come into the output.
pub(crate) fn is_one_shot_allreduce(steps: &[Step], ranks: usize) -> bool {
    let [send, reduce] = steps else { return false };
    let is_input = |operand: &Operand| matches!(operand.area, Area::Input) && operand.offset == 0;
    let is_message = |operand: &Operand| matches!(operand.area, Area::Message { .. });
    let sends_input = matches!(&send.sources[..], [source] if is_input(source))
        && send.targets.len() + 1 == ranks
        && send.targets.iter().all(is_message);
    let reduces_all = reduce.sources.len() == ranks
        && reduce.sources.iter().all(|source| is_input(source) || is_message(source))
        && matches!(reduce.targets[..], [Operand { area: Area::Output, offset: 0, .. }]);
    sends_input && reduces_all && send.bytes == reduce.bytes && send.bytes > 0
}

#[derive(Debug, Default)]
pub(crate) struct Program {
    pub sequences: Vec<Vec<Step>>,
    pub fifos: Vec<Fifo>,
    pub scratch: u64,
    /// What a failed call fills, with its bytes.
    pub outputs: Vec<(Area, usize)>,
    /// Where one rank works for all, the address of each rank's entry. They are the last words.
    pub entries: Vec<u64>,
    /// Those that every launch of it has.
    pub flags: u64,
}

fn pair(low: usize, high: usize) -> u64 {
    (high as u64) << 32 | low as u64
}

impl Program {
    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.sequences.iter().flatten()
    }

    pub fn blocks(&self) -> usize {
        let used = |step: &Step| step.channels.start + step.channels.len().min(step.chunks.end);
        self.steps().map(used).fold(1, usize::max)
    }

    /// Small blocks start sooner. A thread for each of the program's `words` loads them all at once.
    pub fn threads(&self, words: usize) -> usize {
        let items = self.steps().map(|step| step.bytes.div_ceil(ITEM)).fold(words, usize::max);
        items.next_power_of_two().clamp(MIN_THREADS, MAX_THREADS)
    }

    pub fn rounds(&self) -> usize {
        self.steps().map(Step::end_round).fold(0, usize::max)
    }

    /// The first word is left for the program's id.
    pub fn encode(&self) -> Result<Vec<u64>> {
        const HEADER: usize = 3;
        let mut words = vec![0; HEADER + 2 * self.sequences.len()];
        words[1] = self.sequences.len() as u64;
        for (index, steps) in self.sequences.iter().enumerate() {
            let start = words.len();
            steps.iter().try_for_each(|step| self.encode_step(step, &mut words))?;
            words[HEADER + 2 * index] = pair(start, words.len());
            words[HEADER + 2 * index + 1] = steps.iter().map(Step::end_round).fold(0, usize::max) as u64;
        }
        let start = words.len();
        for &(area, bytes) in &self.outputs {
            let [kind, base, ..] = self.encode_operand(Operand::new(area, 0));
            words.extend([kind, base, bytes as u64]);
        }
        words[2] = pair(start, words.len());
        words.extend(&self.entries);
        Ok(words)
    }

    fn encode_step(&self, step: &Step, words: &mut Vec<u64>) -> Result<()> {
        let operands = step.sources.len() + step.targets.len();
        if operands > MAX_OPERANDS {
            return Err(error!(
                Unsupported,
                "a step of this algorithm has {operands} operands, and a device takes {MAX_OPERANDS}; force another"
            ));
        }
        let flags = [step.is_copy, step.is_final, step.waits, step.signals];
        let flags = flags.into_iter().enumerate().map(|(bit, is_set)| usize::from(is_set) << bit).sum();
        words.extend([
            step.bytes as u64,
            pair(step.chunks.start, step.chunks.end),
            pair(step.channels.len() | step.channels.start << 16, step.stage),
            pair(step.sources.len() | step.targets.len() << 16, flags),
        ]);
        words.extend(step.sources.iter().chain(&step.targets).flat_map(|&it| self.encode_operand(it)));
        Ok(())
    }

    fn encode_operand(&self, operand: Operand) -> [u64; 8] {
        let (offset, stride) = (operand.offset as u64, operand.stride as u64);
        let mut words = match operand.area {
            Area::Input => [0, offset, stride, 0, 0, 0, 0, 0],
            Area::Output => [1, offset, stride, 0, 0, 0, 0, 0],
            Area::Buffer(address) => [2, address + offset, stride, 0, 0, 0, 0, 0],
            Area::Scratch { copies } => [pair(3, copies), self.scratch + offset, stride, 0, 0, 0, 0, 0],
            Area::Shared { rank, is_output, bounced_offset } => {
                [4 + u64::from(is_output), rank as u64, stride, offset, bounced_offset as u64, 0, 0, 0]
            }
            Area::Message { fifo, salt, length } => {
                let Fifo { own, theirs, slots, slot_bytes, kind, name, doorbells } = self.fifos[fifo];
                let (kind, peer) = (6 + kind as u64, pair(name, salt as usize));
                [kind, slots + offset, slot_bytes as u64, own, theirs, length, peer, doorbells]
            }
        };
        words[0] |= u64::from(operand.is_partial) << 8;
        words
    }
}
