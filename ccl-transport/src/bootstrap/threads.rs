//! Threads of one process as ranks.

use super::{JobKey, Rendezvous, connect::OnWait, table::Table};
use ccl_core::sync::{Condvar, Mutex};
use ccl_core::{Error, ErrorExt, Result, error, membership::Identity};
use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    key: Option<JobKey>,
}

#[derive(Default)]
struct State {
    given: Vec<Option<Vec<u8>>>,
    rounds: u64,
    last_round: Table,
    failure: Option<Error>,
}

struct Client {
    rank: usize,
    size: usize,
    shared: Arc<Shared>,
}

/// A client for each of `size` threads, in rank order. One that is dropped fails those that still need it.
pub fn threads(size: usize) -> Vec<Box<dyn Rendezvous + Send>> {
    let state = Mutex::new(State { given: vec![None; size], ..State::default() });
    let shared = Arc::new(Shared { state, changed: Condvar::new(), key: JobKey::random().ok() });
    (0..size).map(|rank| Box::new(Client { rank, size, shared: shared.clone() }) as _).collect()
}

/// The client of a job of one rank.
pub fn alone() -> Box<dyn Rendezvous> {
    threads(1).remove(0)
}

impl Shared {
    fn fail(&self, error: Error) {
        self.state.lock().failure.get_or_insert(error);
        self.changed.notify_all();
    }
}

impl Rendezvous for Client {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&mut self, mine: &[u8], on_wait: OnWait) -> Result<Table> {
        let mut state = self.shared.state.lock();
        let round = state.rounds;
        state.given[self.rank] = Some(mine.to_vec());
        if state.failure.is_none() && state.given.iter().all(Option::is_some) {
            let given: Vec<_> = state.given.iter_mut().filter_map(Option::take).collect();
            state.last_round = Table::new(&given);
            state.rounds += 1;
            self.shared.changed.notify_all();
        }
        loop {
            let waiting = |state: &mut State| state.rounds == round && state.failure.is_none();
            let woken = self.shared.changed.wait_timeout_while(state, Duration::from_millis(25), waiting);
            (state, _) = woken;
            if state.rounds != round {
                return Ok(state.last_round.clone());
            }
            if let Some(error) = &state.failure {
                return Err(error.clone());
            }
            let missing: Vec<_> = (0..self.size).filter(|&rank| state.given[rank].is_none()).collect();
            drop(state);
            on_wait(&missing).inspect_err(|error| {
                self.shared.fail(error.clone().within(format_args!("rank {} gave up", self.rank)));
            })?;
            state = self.shared.state.lock();
        }
    }

    fn job_key(&self) -> Option<JobKey> {
        self.shared.key.clone()
    }

    fn local_address(&self) -> Option<IpAddr> {
        Some(Ipv4Addr::LOCALHOST.into())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let error = error!(RankLost, "rank {} ({}) left during start-up", self.rank, Identity::own());
        self.shared.fail(error.blaming(self.rank));
    }
}
