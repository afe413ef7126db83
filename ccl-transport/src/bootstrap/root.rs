//! The root of start-up. Whoever owns it polls it: a thread, `ccl run`, or rank 0 while it waits.

use super::{
    server::{Event, Server},
    sessions::Sessions,
    user_kvs::UserKvs,
    wire::{self, ClientId, Reply, Request, SessionId},
};
use crate::{
    process::ProcessId,
    socket::{Credential, JobKey, Uninherited},
};
use ccl_core::{Error, ErrorExt, ErrorKind, Result, Settings, error, log};
use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

/// How many leaders attach to the root, and to each other leader.
const FAN_OUT: usize = 4;
/// How long a rank that holds the root stays after a failure, to tell the ranks that have yet to come.
const LINGER: Duration = Duration::from_secs(2);

/// The leaders of one session, which form a tree in the order in which they come.
#[derive(Default)]
struct Leaders {
    count: usize,
    listening: Vec<SocketAddr>,
}

impl Leaders {
    /// Adds a leader, and gives its parent. `None` is the root.
    fn add(&mut self, address: Option<SocketAddr>) -> Option<SocketAddr> {
        let parent =
            (self.count / FAN_OUT).checked_sub(1).and_then(|index| self.listening.get(index).copied());
        self.count += 1;
        self.listening.extend(address);
        parent
    }
}

pub struct Root {
    pub server: Server,
    pub sessions: Sessions,
    leaders: HashMap<SessionId, Leaders>,
    user_kvs: UserKvs,
    /// The first caller that was refused for its key.
    wrong_key: Option<String>,
}

impl Root {
    pub fn new(listeners: Vec<Uninherited>, credential: Credential, settings: &Settings) -> Result<Self> {
        Ok(Self {
            server: Server::new(listeners, credential, JobKey::random()?, settings)?,
            sessions: Sessions::new(ProcessId::own()?),
            leaders: HashMap::new(),
            user_kvs: UserKvs::default(),
            wrong_key: None,
        })
    }

    /// Sleeps until there is something to do or `limit` has passed, and does it.
    pub fn poll(&mut self, limit: Option<Duration>) {
        let now = Instant::now();
        let report = self.sessions.report(now).map(|due| due - now);
        self.deliver();
        for event in self.server.poll(limit.into_iter().chain(report).min()) {
            match event {
                Event::Request(client, request) => self.answer(client, request),
                Event::Left(client, cause) => self.sessions.leave(client, &cause),
                Event::OverLimit(limit) => {
                    self.sessions
                        .fail_all_open(&error!(System, "the process where the ranks meet is {limit}"));
                }
                // It may be a stranger, who must not fail the job.
                Event::WrongKey(caller) if self.server.has_owner() && self.wrong_key.is_none() => {
                    let refusal =
                        format!("rank 0 refused {caller}; if that is a rank, give all the same CCL_JOB_KEY");
                    log!(Warn, "{refusal}");
                    self.wrong_key = Some(refusal);
                }
                Event::WrongKey(_) => {}
            }
        }
        self.deliver();
    }

    /// Adds to a timeout what may be its reason.
    pub fn explain(&self, error: Error) -> Error {
        match &self.wrong_key {
            Some(refusal) if error.kind() == ErrorKind::Timeout => {
                error.rank().into_iter().fold(error!(Timeout, "{error}; {refusal}"), Error::blaming)
            }
            _ => error,
        }
    }

    /// Serves a little longer, after the rank that holds the root has failed with `error`.
    pub fn linger(&mut self, error: &Error) {
        self.poll(Some(Duration::ZERO));
        let end = Instant::now() + LINGER;
        let more_may_come = !matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Aborted);
        while more_may_come && self.sessions.has_unnotified() && Instant::now() < end {
            self.poll(Some(end.saturating_duration_since(Instant::now())));
        }
        self.server.linger();
    }

    fn answer(&mut self, client: ClientId, request: Request) {
        let reply = match request {
            Request::Kvs { session, key, value } => self.user_kvs.answer(session, key, value),
            Request::Lead { session, port } => {
                let address = self.server.address_of(client).zip(port).map(SocketAddr::from);
                Reply::Parent(self.leaders.entry(session).or_default().add(address))
            }
            request => {
                let is_own =
                    matches!(&request, Request::Join { who, .. } if self.sessions.is_root_process(who));
                if is_own && !self.server.has_owner() {
                    self.server.set_own(client);
                }
                if !self.sessions.handle(client, request, self.server.reached_at(client)) {
                    self.server.close(client, "a message came out of turn");
                }
                return;
            }
        };
        self.server.send(&[client], &wire::encode(&reply), false);
    }

    fn deliver(&mut self) {
        for (clients, reply) in self.sessions.outbox.drain(..) {
            let has_values = matches!(reply, Reply::Values(..));
            if has_values || matches!(reply, Reply::Failed(_)) {
                // That session's leaders stop listening. For another session this only makes the tree wider.
                self.leaders.clear();
            }
            self.server.send(&clients, &wire::encode(&reply), has_values);
        }
        self.server.flush();
    }
}
