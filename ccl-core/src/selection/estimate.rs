//! A method's time on a reference machine, and the size of chunk that makes it least.
//!
//! Only the four basic operations are used, which round alike on every host, so all ranks choose alike.

use super::profile::{Profile, is_direct, profile};
use super::{Choice, Method, Problem};
use crate::algorithms::{BINOMIAL, HIERARCHICAL, ONE_SHOT, planned_as};
use crate::plan::MAX_CHUNK_BYTES;
use crate::transport::REMOTE_DEPTH;
use crate::{Collective::*, Wire};

/// Below this, a stripe costs more in messages than it gains in overlap.
const MIN_STRIPE_BYTES: f64 = (64 << 10) as f64;

/// Bounds what a rank has to stage when all others send to it at once.
const MAX_DIRECT_CHUNK_BYTES: f64 = (16 << 20) as f64;

const MAX_PIECES: usize = 16;

/// A smaller chunk has to gain this much, since real messages cost more than the model's.
const WORTHWHILE: f64 = 0.95;

/// A machine, in seconds and bytes a second.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// From one host to another.
    pub latency: f64,
    /// Of a host's link in each direction, which its ranks share.
    pub bandwidth: f64,
    /// What a message between hosts costs its sender, and again its receiver.
    pub overhead: f64,
    /// These two are the same within a host.
    pub local_latency: f64,
    pub local_overhead: f64,
    /// What a rank reads and writes, added up.
    pub memory_bandwidth: f64,
}

impl Model {
    /// The machine that the defaults are chosen for: 100 Gbit/s Ethernet.
    pub const REFERENCE: Self = Self {
        latency: 10e-6,
        bandwidth: 12.5e9,
        overhead: 2e-6,
        local_latency: 0.1e-6,
        local_overhead: 0.05e-6,
        memory_bandwidth: 100e9,
    };
}

/// A method on a topology.
struct Pipeline {
    flat: Profile,
    has_root: bool,
    /// How many times a chunk's data crosses a host's link for each time that it crosses a participant's.
    crowding: f64,
    /// The bytes on a link for each byte of the call's type.
    width: f64,
    stripes: f64,
    /// Within a host, for the busiest rank: messages for each piece, and chunks read and written.
    local_calls: f64,
    local_data: f64,
    local_message_bytes: f64,
}

impl Pipeline {
    fn new(Problem { collective, topology, widths, .. }: Problem, method: Method) -> Self {
        let (ranks, hosts) = (topology.ranks_per_host()[1] as f64, topology.hosts().len());
        let participants = if method.between.is_some() { hosts } else { topology.size() };
        // The others are estimated only to size their chunks, for which any exchange will do.
        let mut flat = profile(collective, method.carrier(), participants).unwrap_or_else(|| {
            let (hops, cut) = (participants as f64, participants as f64);
            Profile {
                hops,
                calls: hops,
                path: 1.0,
                busy_calls: hops,
                link: 1.0,
                cut,
                waits: hops,
                overlap: None,
            }
        });
        let stripes = if method.algorithm == &HIERARCHICAL { ranks } else { 1.0 };
        let phases = if planned_as(collective) == Allreduce { 2.0 } else { 1.0 };
        let (local_calls, local_data) = match method.between {
            Some(_) if stripes > 1.0 => (2.0 * phases * (ranks - 1.0), 3.0 * phases),
            Some(_) => (phases * ranks, (ranks + 3.0) * phases),
            None => (0.0, 0.0),
        };
        let mut crowding = 1.0;
        if method.between.is_none() && topology.shares_hosts() {
            crowding = if collective.has_root() { 1.0 } else { ranks };
            flat.spare_neighbours(method.algorithm, topology);
        }
        let local_message_bytes = topology.local_message_bytes() as f64;
        Self {
            flat,
            has_root: collective.has_root(),
            crowding,
            width: widths.mean(collective, method, participants),
            stripes,
            local_calls,
            local_data,
            local_message_bytes,
        }
    }

    fn pieces(&self, chunk: f64) -> usize {
        ((chunk / self.stripes / self.local_message_bytes).ceil() as usize).clamp(1, MAX_PIECES)
    }

    fn seconds(&self, bytes: f64, chunk: f64) -> f64 {
        let (Self { flat, .. }, model) = (self, Model::REFERENCE);
        let wire = chunk * self.width * self.crowding / model.bandwidth;
        let memory = chunk / model.memory_bandwidth;
        let local =
            self.local_calls * self.pieces(chunk) as f64 * model.local_overhead + self.local_data * memory;
        // What crosses a link is read and written at both ends.
        let staging = 4.0 * memory / self.stripes;
        let (delay, calls) = (flat.hops * model.latency, flat.calls * model.overhead);
        let (sending, copying) = (flat.path * wire, flat.path * staging);
        let first = local
            + match flat.overlap {
                None if self.has_root => delay + calls + sending + copying,
                None => {
                    // Stripes take turns on a link, so one's latency passes while the others are sent.
                    let queued = (1.0 - 1.0 / self.stripes) * wire / flat.cut;
                    let last_stripe = delay + calls + sending / self.stripes + queued;
                    last_stripe.max(flat.link * wire + model.latency + 2.0 * model.overhead) + copying
                }
                Some([before, after]) => {
                    // Behind other stripes on the root's link, messages come in any order.
                    let after = if self.has_root && self.stripes > 1.0 { after.max(0.43) } else { after };
                    let arrival = delay + sending.max(before * calls) + model.overhead + copying / 2.0;
                    (arrival + after * calls).max(calls + copying)
                }
            };
        let busy = flat.busy_calls * model.overhead + flat.link * staging + local;
        let each = if flat.waits >= 1.0 {
            first
        } else {
            // A queue's room comes back a round trip after it was taken.
            let window = (2.0 * (model.latency + model.overhead) + wire) / REMOTE_DEPTH as f64;
            let turn = flat.waits * (model.latency + busy + flat.link * wire);
            (flat.link * wire).max(busy).max(window).max(turn)
        };
        first + (bytes / chunk.max(1.0) - 1.0).max(0.0) * each
    }
}

/// The seconds that a method takes, and how it runs for that.
pub fn estimate(problem: Problem, method: Method) -> (f64, Choice) {
    let (pipeline, bytes) = (Pipeline::new(problem, method), problem.whole_bytes() as f64);
    let Pipeline { flat, stripes, local_message_bytes, .. } = &pipeline;
    let mut largest = problem.topology.network_message_bytes as f64 * flat.cut * stripes;
    if is_direct(method.algorithm) {
        largest = largest.min(MAX_DIRECT_CHUNK_BYTES);
    }
    let keeps_wide_messages_remote =
        method.algorithm == &BINOMIAL && matches!(problem.collective, Gather | Scatter);
    if method.between.is_some() {
        largest = largest.min(MAX_CHUNK_BYTES as f64).min(local_message_bytes * stripes * MAX_PIECES as f64);
    } else if problem.topology.shares_hosts() && !keeps_wide_messages_remote {
        largest = largest.min(local_message_bytes * flat.cut);
    }

    let mut chunk = (bytes / (bytes / largest).ceil().max(1.0)).ceil();
    let mut best = (pipeline.seconds(bytes, chunk), chunk);
    while chunk >= 2.0 * MIN_STRIPE_BYTES * stripes.min(2.0) {
        chunk = (chunk / 2.0).ceil();
        let seconds = pipeline.seconds(bytes, chunk);
        if seconds < WORTHWHILE * best.0 {
            best = (seconds, chunk);
        }
    }
    // The sizes of a call with counts are not known from `bytes`.
    let is_ragged = matches!(problem.collective, Allgatherv | Alltoallv);
    let choice = Choice {
        algorithm: method.algorithm,
        message_bytes: usize::MAX,
        chunk_bytes: if is_ragged { MAX_DIRECT_CHUNK_BYTES } else { best.1 } as usize,
        between: method.between.unwrap_or(&ONE_SHOT),
        pieces: pipeline.pieces(best.1),
        owners: problem.topology.size(),
        wire: if problem.keeps_wire(method) { problem.wire } else { Wire::Exact },
    };
    (best.0, choice)
}
