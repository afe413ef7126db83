//! Which address a rank offers, and whether the others get through to it.

use super::{Card, Operator, Pulse, Purpose, Switchboard, Unreachable};
use crate::{
    bootstrap::Rendezvous,
    socket::{JobKey, choose_interfaces, wait, warn_without_key},
};
use ccl_core::{Result, Settings};
use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

/// Each address costs a descriptor here, and an attempt at the other end.
const MOST_ADDRESSES: usize = 4;
const PROBES_AT_ONCE: usize = 64;
const PROBE_PATIENCE: Duration = Duration::from_secs(5);

impl Switchboard {
    /// Listens where the settings say, or else where the rendezvous was reached, and makes the job's card.
    pub fn listen_for(&self, job: &dyn Rendezvous, settings: &Settings) -> Result<Card> {
        let ips: Vec<IpAddr> = match &settings.tcp_interface {
            Some(choice) => choose_interfaces("CCL_TCP_IFACE", choice)?
                .iter()
                .map(|it| it.ip)
                .take(MOST_ADDRESSES)
                .collect(),
            None => vec![job.local_address().unwrap_or(Ipv4Addr::LOCALHOST.into())],
        };
        if job.job_key().is_none() {
            ips.iter().for_each(|&ip| warn_without_key(Some(ip)));
        }
        self.listen(&ips, settings.tcp_ports.as_ref(), &job.job_key().unwrap_or(JobKey::NONE))
    }
}

/// Calls other processes only to see whether they answer.
pub struct Prober {
    pub board: Arc<Switchboard>,
    operator: Operator,
}

impl Prober {
    pub fn new() -> Result<Self> {
        let board = Arc::new(Switchboard::new()?);
        Ok(Self { operator: Operator::new(board.clone(), Pulse::new(Some(PROBE_PATIENCE))), board })
    }

    /// The places in `cards` of those that cannot be reached, each with the reason.
    pub fn probe(&mut self, cards: &[Card], key: &JobKey) -> Vec<(usize, String)> {
        let (mut failures, mut open, mut untried) = (Vec::new(), HashMap::new(), cards.iter().enumerate());
        loop {
            for (place, card) in untried.by_ref().take(PROBES_AT_ONCE - open.len()) {
                match self.board.introduce(card, key) {
                    Ok(()) => {
                        self.board.call(card.node, Purpose::Control);
                        open.insert(card.node, place);
                    }
                    Err(cause) => failures.push((place, cause.to_string())),
                }
            }
            if open.is_empty() && untried.len() == 0 {
                failures.sort();
                return failures;
            }
            for link in self.answer(Pulse::CHECK_EVERY).into_iter().filter(|link| link.outgoing) {
                if let (Some(place), Err(Unreachable::Ended(why) | Unreachable::Silent(why))) =
                    (open.remove(&link.node), link.socket)
                {
                    failures.push((place, why));
                }
            }
        }
    }

    /// Waits no longer than `limit` for something to do, and does it. Others' probes need this to be called.
    pub fn answer(&mut self, limit: Duration) -> Vec<super::Link> {
        let (mut sockets, patience) = self.operator.interests();
        wait(&mut sockets, Some(patience.min(limit)));
        self.operator.advance().control_links
    }
}
