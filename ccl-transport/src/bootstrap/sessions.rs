//! The root's decisions, free of sockets: who has joined, when a round is complete, and who is told what.

use super::table::Table;
use super::wire::{ClientId, PROTOCOL, Reply, Request, SessionId, check_rank};
use crate::process::ProcessId;
use ccl_core::{Error, ErrorExt, error};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    net::IpAddr,
    time::{Duration, Instant},
};

/// How many ended sessions are remembered, for ranks that come after the end.
const MAX_ENDED: usize = 256;

struct Member {
    client: ClientId,
    who: ProcessId,
}

struct Session {
    id: SessionId,
    size: usize,
    members: BTreeMap<usize, Member>,
    values: BTreeMap<usize, Vec<u8>>,
    reached_at: Option<IpAddr>,
    /// The first rank to come from the root's own process.
    root_rank: Option<usize>,
    /// When to tell those who wait whom they wait for, if that has changed.
    report_due: Option<Instant>,
}

enum ClientState {
    Greeted(SessionId, usize),
    /// A rank of the session that this client opened.
    Joined(ClientId, usize),
    Closed,
}

enum Outcome {
    /// Its size, and the processes that came.
    Full(usize, BTreeSet<u64>),
    Failed {
        error: Error,
        size: usize,
        notified: BTreeSet<usize>,
    },
}

pub struct Sessions {
    root_process: ProcessId,
    /// Whether any process may take an id up again, and not only those that used it before.
    pub reusable: bool,
    /// Whether ranks try again after a failure, so that one which comes late need not hear of it.
    pub is_retried: bool,
    clients: HashMap<ClientId, ClientState>,
    /// By the client that opened each, since an id may be used again before its last session is over.
    sessions: HashMap<ClientId, Session>,
    /// Those that still have a free member.
    open: HashMap<SessionId, ClientId>,
    ended: VecDeque<(SessionId, Outcome)>,
    /// Ranks that the launcher has seen exit.
    gone: BTreeMap<usize, Error>,
    /// What is to be sent, and to whom.
    pub outbox: Vec<(Vec<ClientId>, Reply)>,
}

impl Sessions {
    pub fn new(root_process: ProcessId) -> Self {
        let (clients, sessions, open, ended, gone, outbox) = Default::default();
        Self {
            root_process,
            reusable: false,
            is_retried: false,
            clients,
            sessions,
            open,
            ended,
            gone,
            outbox,
        }
    }

    pub fn is_root_process(&self, who: &ProcessId) -> bool {
        *who == self.root_process
    }

    /// `reached_at` is the root's end of the client's connection. False means that the request is out of turn.
    pub fn handle(&mut self, client: ClientId, request: Request, reached_at: Option<IpAddr>) -> bool {
        match (self.clients.get(&client), request) {
            (Some(ClientState::Closed), _) => {}
            (None, Request::Hello { protocol: PROTOCOL, session, rank }) => {
                self.clients.insert(client, ClientState::Greeted(session, rank));
            }
            (None, Request::Hello { protocol, session, rank }) => {
                let error = error!(
                    Mismatch,
                    "the protocol version is {protocol} on rank {rank} but {PROTOCOL} on {}; \
                     use one version of ccl-rs on all ranks",
                    self.root_process
                );
                self.close_with(vec![client], Reply::OtherProtocol(PROTOCOL));
                self.fail_open(session, rank, error.blaming(rank));
            }
            (Some(&ClientState::Greeted(id, rank)), Request::Join { size, who })
                if check_rank(rank, size).is_ok() =>
            {
                self.join(id, rank, size, Member { client, who }, reached_at);
            }
            (Some(&ClientState::Joined(session, rank)), Request::Contribute(value)) => {
                return self.contribute(session, rank, value);
            }
            (Some(&ClientState::Joined(session, rank)), Request::Abort(error)) => {
                self.fail(session, error.within(format_args!("rank {rank} gave up")));
            }
            _ => return false,
        }
        true
    }

    /// The client's connection has ended. Ranks that need nothing more never read the failure that follows.
    pub fn leave(&mut self, client: ClientId, cause: &str) {
        if let Some(&ClientState::Joined(key, rank)) = self.clients.get(&client)
            && let Some(member) = self.sessions.get(&key).and_then(|session| session.members.get(&rank))
        {
            let error =
                error!(RankLost, "rank {rank} ({}) died or left during start-up: {cause}", member.who);
            self.fail(key, error.blaming(rank));
        }
        self.clients.remove(&client);
    }

    /// Fails every session, now or later, that has yet to hear from `rank`.
    pub fn exited(&mut self, rank: usize, error: Error) {
        for key in self.open.values().copied().collect::<Vec<_>>() {
            if self.sessions.get(&key).is_some_and(|session| rank < session.size) {
                self.fail(key, error.clone());
            }
        }
        self.gone.insert(rank, error);
    }

    /// Nobody else can get in.
    pub fn fail_all_open(&mut self, error: &Error) {
        for key in self.open.values().copied().collect::<Vec<_>>() {
            self.fail(key, error.clone());
        }
    }

    /// Whether some rank has yet to come and hear that the last session failed.
    pub fn has_unnotified(&self) -> bool {
        matches!(self.ended.back(), Some((_, Outcome::Failed { size, notified, .. })) if notified.len() < *size)
    }

    /// Tells waiting ranks whom they miss where that is due, and returns when it next is.
    pub fn report(&mut self, now: Instant) -> Option<Instant> {
        for session in self.sessions.values_mut() {
            if session.report_due.take_if(|due| *due <= now).is_some() {
                let missing = (0..session.size).filter(|rank| !session.values.contains_key(rank)).collect();
                self.outbox.push((session.clients(), Reply::Missing(missing)));
            }
        }
        self.sessions.values().filter_map(|session| session.report_due).min()
    }

    fn join(&mut self, id: SessionId, rank: usize, size: usize, member: Member, reached_at: Option<IpAddr>) {
        let client = member.client;
        if let Some(error) = self.refuse_late_rank(id, rank, size, &member.who) {
            return self.close_with(vec![client], Reply::Failed(error));
        }
        let key = *self.open.entry(id).or_insert(client);
        let session = self.sessions.entry(key).or_insert_with(|| Session {
            id,
            size,
            members: BTreeMap::new(),
            values: BTreeMap::new(),
            reached_at: None,
            root_rank: None,
            report_due: None,
        });
        let gone = self.gone.range(..size).next().map(|(_, error)| error.clone());
        if let Some(error) = session.conflict(rank, size, &member.who).or(gone) {
            // The larger of two sizes tells how many may still come.
            session.size = session.size.max(size);
            self.close_with(vec![client], Reply::Failed(error.clone()));
            return self.fail_open(id, rank, error);
        }
        let is_root = session.root_rank.is_none() && member.who == self.root_process;
        session.members.insert(rank, member);
        session.reached_at = session.reached_at.or(reached_at.filter(|ip| !ip.is_loopback()));
        self.clients.insert(client, ClientState::Joined(key, rank));
        session.root_rank = session.root_rank.or(is_root.then_some(rank));
        let listeners = if is_root { session.clients() } else { vec![client] };
        self.outbox.push((listeners, Reply::Root(self.root_process.clone(), session.root_rank)));
        if session.members.len() == size {
            let members = session.members.values().map(|member| member.who.nonce).collect();
            self.remember(id, Outcome::Full(size, members));
        }
    }

    fn refuse_late_rank(
        &mut self,
        id: SessionId,
        rank: usize,
        size: usize,
        who: &ProcessId,
    ) -> Option<Error> {
        let (_, outcome) = self.ended.iter_mut().find(|(ended, _)| *ended == id)?;
        let error = match outcome {
            Outcome::Failed { .. } if self.is_retried => return None,
            // A rank that has heard of the failure is trying again.
            Outcome::Failed { error, notified, .. } => return notified.insert(rank).then(|| error.clone()),
            Outcome::Full(_, members) if self.reusable || members.contains(&who.nonce) => return None,
            Outcome::Full(full, _) if *full != size => {
                error!(
                    Mismatch,
                    "the world size is {size} on rank {rank} but {full} on those that met before it"
                )
            }
            Outcome::Full(..) => {
                error!(Mismatch, "rank {rank} joined twice: all ranks had met before {who} came")
            }
        };
        Some(error.blaming(rank))
    }

    fn contribute(&mut self, key: ClientId, rank: usize, value: Vec<u8>) -> bool {
        let Some(session) = self.sessions.get_mut(&key) else { return false };
        if session.values.insert(rank, value).is_some() {
            return false;
        }
        if session.values.len() == session.size {
            session.report_due = None;
            let values: Vec<_> = std::mem::take(&mut session.values).into_values().collect();
            self.outbox.push((session.clients(), Reply::Values(Table::new(&values), session.reached_at)));
        } else {
            // A report goes to every rank and may name every rank, so larger jobs get fewer.
            let delay = Duration::from_millis(10 + 2 * session.size as u64);
            session.report_due.get_or_insert(Instant::now() + delay);
        }
        true
    }

    /// Fails the session that `rank`, which knows why, was about to join.
    fn fail_open(&mut self, id: SessionId, rank: usize, error: Error) {
        match self.open.get(&id) {
            Some(&key) => self.fail(key, error),
            None => self.remember(id, Outcome::Failed { error, size: 0, notified: BTreeSet::new() }),
        }
        if let Some((_, Outcome::Failed { notified, .. })) = self.ended.back_mut() {
            notified.insert(rank);
        }
    }

    fn fail(&mut self, key: ClientId, error: Error) {
        let Some(session) = self.sessions.remove(&key) else { return };
        self.close_with(session.clients(), Reply::Failed(error.clone()));
        if self.open.get(&session.id) == Some(&key) {
            let notified = session.members.into_keys().collect();
            self.remember(session.id, Outcome::Failed { error, size: session.size, notified });
        }
    }

    fn remember(&mut self, id: SessionId, outcome: Outcome) {
        self.open.remove(&id);
        self.ended.retain(|(ended, _)| *ended != id);
        if self.ended.len() == MAX_ENDED {
            self.ended.pop_front();
        }
        self.ended.push_back((id, outcome));
    }

    fn close_with(&mut self, clients: Vec<ClientId>, reply: Reply) {
        self.clients.extend(clients.iter().map(|&client| (client, ClientState::Closed)));
        self.outbox.push((clients, reply));
    }
}

impl Session {
    fn clients(&self) -> Vec<ClientId> {
        self.members.values().map(|member| member.client).collect()
    }

    fn conflict(&self, rank: usize, size: usize, who: &ProcessId) -> Option<Error> {
        let error = if size != self.size {
            let (other, member) = self.members.first_key_value()?;
            error!(
                Mismatch,
                "the world size is {} on rank {other} ({}) but {size} on rank {rank} ({who})",
                self.size,
                member.who
            )
        } else {
            error!(Mismatch, "rank {rank} joined twice: from {} and from {who}", self.members.get(&rank)?.who)
        };
        Some(error.blaming(rank))
    }
}

#[cfg(test)]
mod tests;
