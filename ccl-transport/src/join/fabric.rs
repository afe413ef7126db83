//! The first message over a fabric. Providers connect lazily and retry for ever, so NICs that cannot reach each other
//! would otherwise show only as a call that times out.

use super::{rank_info::RankInfos, startup::Startup};
use crate::net::{Endpoint, Fabric, Limits, NetTransport, Peer};
use crate::ofi::MAX_RAILS;
use crate::socket::pause;
use ccl_core::{Deadline, ErrorExt, Result, Topology, comm::check_interrupt, error, transport::Transport};
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// No communicator has this lane.
const LANE: u32 = u32::MAX;
/// Where the heartbeat has no limit.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

/// The rank that has the place of `rank` on the next host.
pub fn counterpart(topology: &Topology, rank: usize) -> usize {
    let next = &topology.hosts()[(topology.host_of(rank) + 1) % topology.hosts().len()];
    next[topology.neighbours(rank).partition_point(|&other| other < rank) % next.len()]
}

/// Each rank sends to its counterpart. If any message does not arrive, all ranks get the same `Startup` error.
pub fn check(
    startup: &mut Startup,
    endpoint: &Arc<Endpoint>,
    peers: Arc<[Peer]>,
    rank_infos: &RankInfos,
    topology: &Topology,
    timeout: Option<Duration>,
) -> Result<()> {
    let Some(Fabric { nics, is_striped, needs_all_connections }) = endpoint.fabric() else { return Ok(()) };
    let rank = startup.rendezvous.rank();
    let is_tried = |from, to| match needs_all_connections {
        true => topology.host_of(from) != topology.host_of(to),
        false => counterpart(topology, from) == to,
    };
    // So many pieces pass through every NIC.
    let Limits { message_bytes, piece_bytes, .. } = *endpoint.limits();
    let striped = (MAX_RAILS.div_ceil(message_bytes.div_ceil(piece_bytes)), message_bytes);
    let (messages, len) = if is_striped { striped } else { (1, 0) };
    let owed = |is_owed: &dyn Fn(usize) -> bool| {
        (0..topology.size()).filter(|&other| is_owed(other)).map(|other| (other, messages)).collect()
    };
    let mut exchange = Exchange {
        transport: endpoint.transport(rank_infos.id.into(), LANE, rank, peers),
        to_send: owed(&|other| is_tried(rank, other)),
        to_receive: owed(&|other| is_tried(other, rank)),
        len,
    };
    let failure = exchange.run(startup, timeout.unwrap_or(DEFAULT_TIMEOUT));
    let failures = startup.share(failure.map(|failure| (failure, nics)))?;
    let Some((rank, (other, cause))) =
        failures.distinct().find_map(|(rank, it)| Some((rank, it.0.as_ref()?)))
    else {
        return Ok(());
    };
    let describe = |rank: usize| match failures.get(rank) {
        Some((_, nics)) => format!("{nics} of rank {rank} ({})", rank_infos.identity(rank)),
        None => format!("rank {rank}"),
    };
    let error = error!(
        Startup,
        "start-up: {} carries no message between {} and {}: {cause}; check that these NICs are on one network, or \
         choose others with CCL_MNIC_NAME",
        endpoint.name(),
        describe(rank),
        describe(*other)
    );
    Err(error.blaming(*other))
}

struct Exchange {
    transport: NetTransport,
    /// How many messages are left, by rank.
    to_send: BTreeMap<usize, usize>,
    to_receive: BTreeMap<usize, usize>,
    len: usize,
}

impl Exchange {
    /// Gives the rank with which it failed, if it did, and why.
    fn run(&mut self, startup: &mut Startup, timeout: Duration) -> Result<Option<(usize, String)>> {
        let mut deadline = Deadline::new(Some(timeout), None);
        loop {
            check_interrupt()?;
            // A rank that has died would look like a fabric that does not work.
            startup.rendezvous.check()?;
            match self.advance() {
                Ok(None) => return Ok(None),
                Ok(Some(other)) if deadline.has_expired() => {
                    return Ok(Some((other, format!("none arrived in {} s", timeout.as_secs_f64()))));
                }
                Ok(Some(_)) => std::thread::sleep(pause(deadline.waited()).min(Duration::from_millis(5))),
                Err(error) => return error.rank().map(|other| Some((other, error.to_string()))).ok_or(error),
            }
        }
    }

    /// Gives a rank that is still waited for.
    fn advance(&mut self) -> Result<Option<usize>> {
        for (&other, left) in &mut self.to_send {
            if let Some(room) = self.transport.reserve(other, self.len)? {
                // SAFETY: the room has that length.
                unsafe { room.write_bytes(0, self.len) };
                self.transport.commit(other, self.len, 0)?;
                *left -= 1;
            }
        }
        for (&other, left) in &mut self.to_receive {
            if self.transport.peek(other)?.is_some() {
                self.transport.release(other)?;
                *left -= 1;
            }
        }
        self.to_send.retain(|_, left| *left > 0);
        self.to_receive.retain(|_, left| *left > 0);
        let unsent = self.transport.poll()?;
        Ok(self.to_receive.keys().chain(self.to_send.keys()).next().copied().or(unsent))
    }
}
