//! Waiting for the other ranks while a communicator is made.

use super::shared::Shared;
use crate::bootstrap::Rendezvous;
use ccl_core::{
    Deadline, Error, ErrorExt, ErrorKind, Result, Settings, comm::check_interrupt, membership::Identity,
};
use serde::{Serialize, de::DeserializeOwned};
use std::time::Duration;

/// How many missing ranks a message lists.
const MAX_NAMED: usize = 32;

/// The deadline of one start, split or shrink.
pub struct StartupDeadline {
    rank: usize,
    deadline: Deadline,
    on_wait: Option<Box<dyn Fn() -> Result<()>>>,
}

impl StartupDeadline {
    pub fn new(rank: usize, timeout: Option<Duration>, settings: &Settings) -> Self {
        Self { rank, deadline: Deadline::new(timeout, settings.warn_after), on_wait: None }
    }

    /// Also gives up when `on_wait` fails.
    pub fn with_on_wait(self, on_wait: impl Fn() -> Result<()> + 'static) -> Self {
        Self { on_wait: Some(Box::new(on_wait)), ..self }
    }

    pub fn check(&mut self, missing: &[usize]) -> Result<()> {
        check_interrupt()?;
        self.on_wait.iter().try_for_each(|on_wait| on_wait())?;

        let who = || match missing {
            [] => "the other ranks".to_owned(),
            [rank] => format!("rank {rank}"),
            _ if missing.len() > MAX_NAMED => {
                format!("ranks {:?} and {} more", &missing[..MAX_NAMED], missing.len() - MAX_NAMED)
            }
            _ => format!("ranks {missing:?}"),
        };
        self.deadline
            .check(self.rank, "start-up", || (missing.first().copied(), format!("{} never came", who())))
    }
}

/// Words a failure of this rank's own so that the others can place it.
pub fn own_fault(rank: usize, error: Error) -> Error {
    match error.rank() {
        Some(_) => error,
        None => error.within(format_args!("rank {rank} ({})", Identity::own())).blaming(rank),
    }
}

pub struct Startup {
    pub rendezvous: Box<dyn Rendezvous>,
    pub deadline: StartupDeadline,
}

impl Startup {
    /// Gives every rank's value to all, or to all the error of the lowest rank that has one.
    pub fn share<T: Serialize + DeserializeOwned>(&mut self, mine: Result<T>) -> Result<Shared<T>> {
        self.share_with_detail(mine.map(|value| (value, ())))
    }

    /// The same, with a part that the others read only when they need it.
    pub fn share_with_detail<T, Detail>(&mut self, mine: Result<(T, Detail)>) -> Result<Shared<T, Detail>>
    where
        T: Serialize + DeserializeOwned,
        Detail: Serialize + DeserializeOwned,
    {
        let mine = mine.map_err(|error| own_fault(self.rendezvous.rank(), error));
        let bytes = postcard::to_stdvec(&mine).map_err(Error::system("encode a start-up message"))?;
        let all = self.rendezvous.exchange(&bytes, &mut |missing| self.deadline.check(missing));
        // A rank's own failure explains more than what followed from it. But of several lost ranks, only the
        // start-up knows which went first.
        let all =
            all.map_err(|error| mine.err().filter(|own| own.kind() != ErrorKind::RankLost).unwrap_or(error))?;
        Shared::new(all)
    }
}
