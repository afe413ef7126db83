//! `ccl run`'s side of start-up, and its ranks' way to it.

use super::variables::Variables;
use crate::bootstrap::{Rendezvous, UniqueId, client, root::Root};
use crate::socket::Credential;
use ccl_core::{ErrorExt, Result, Settings, error, membership::Identity};
use std::{fmt::Display, os::fd::AsFd, process::Command, time::Duration};

pub const VARIABLE: &str = "CCLRUN_ID";

/// The variables by which a rank would take an outer launcher for its own.
const OUTER: &str = "TORCHELASTIC_USE_AGENT_STORE OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE PMI_FD PMI_PORT \
    PMI_RANK PMI_SIZE PMIX_RANK";

/// The root of a launcher whose ranks are all on its host.
pub struct LauncherRoot {
    id: UniqueId,
    root: Root,
}

impl LauncherRoot {
    /// `replaces_ranks` says whether the launcher starts dead ranks again.
    pub fn new(settings: &Settings, replaces_ranks: bool) -> Result<Self> {
        let (id, listener) = UniqueId::listen_locally()?;
        let mut root = Root::new(vec![listener], Credential::for_key(id.key(), settings), settings)?;
        // A rank may be a script that runs several programs in turn.
        root.sessions.reusable = true;
        root.sessions.is_retried = replaces_ranks;
        Ok(Self { id, root })
    }

    /// Gives `command` the variables that lead it here.
    pub fn set_variables(&self, command: &mut Command, rank: usize, size: usize) {
        for name in OUTER.split_whitespace() {
            command.env_remove(name);
        }
        command
            .env(VARIABLE, self.id.to_text())
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", size.to_string());
        if self.root.sessions.is_retried {
            command.env("CCL_REPLACE_RANKS", "1");
        }
    }

    /// Makes [`serve`](Self::serve) return when `wake` becomes readable. Read it empty each time.
    pub fn wake_on(&mut self, wake: impl AsFd) {
        self.root.server.wake_on(wake);
    }

    /// Serves the ranks until something has happened, or `limit` has passed.
    pub fn serve(&mut self, limit: Option<Duration>) {
        self.root.poll(limit);
    }

    /// Fails the ranks that wait for this one, now or later. `how` is a phrase such as "exited with code 3".
    pub fn exited(&mut self, rank: usize, pid: u32, how: impl Display) {
        let who = Identity { pid, ..Identity::own() };
        let error = if self.root.sessions.is_retried {
            // After `RankLost` the ranks would try again.
            error!(Startup, "rank {rank} ({who}) {how}, and ccl run does not replace it")
        } else {
            error!(RankLost, "rank {rank} ({who}) {how} before the ranks had met")
        };
        self.root.sessions.exited(rank, error.blaming(rank));
    }
}

pub fn client(settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let variables = Variables(&settings.environment);
    let (rank, size) = variables.rank_and_size("RANK", "WORLD_SIZE")?;
    let id =
        UniqueId::from_text(variables.text(VARIABLE)?.as_bytes()).map_err(|error| error.within(VARIABLE))?;
    client::client(rank, size, settings, move |waiter| {
        id.connect(Credential::for_key(id.key(), waiter.settings), None, waiter)
    })
}
