//! A rank's side of a session at a root.

use super::{
    Rendezvous, Table,
    connect::{Connect, Connection, OnWait, Service, Waiter},
    wire::{self, MAX_BYTES, MAX_REPLY, PROTOCOL, Path, Reply, Request, check_rank},
};
use crate::process::ProcessId;
use crate::socket::{self, Frames, JobKey};
use ccl_core::{Error, ErrorExt, Result, Settings, error};
use rustix::event::PollFd;
use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

enum State {
    Unconnected(Connect),
    Joined(Box<Joined>),
    Failed(Error),
}

struct Client {
    rank: usize,
    size: usize,
    settings: Settings,
    state: State,
}

/// A client that `connect` leads to when it is first used.
pub fn client(
    rank: usize,
    size: usize,
    settings: &Settings,
    connect: impl FnOnce(&mut Waiter) -> Result<Connection> + 'static,
) -> Result<Box<dyn Rendezvous>> {
    check_rank(rank, size)?;
    Ok(Box::new(Client {
        rank,
        size,
        settings: settings.clone(),
        state: State::Unconnected(Box::new(connect)),
    }))
}

impl Client {
    fn joined(&self) -> Option<&Joined> {
        if let State::Joined(joined) = &self.state { Some(joined) } else { None }
    }

    fn round(&self, state: State, mine: &[u8], on_wait: OnWait) -> Result<(Box<Joined>, Table)> {
        if mine.len() > MAX_BYTES {
            return Err(error!(InvalidArgument, "a rank can exchange {MAX_BYTES} bytes, not {}", mine.len()));
        }
        let mut waiter = Waiter::new(&self.settings, self.rank, self.size, on_wait);
        let mut joined = match state {
            State::Unconnected(connect) => Box::new(Joined::open(connect(&mut waiter)?, self)?),
            State::Joined(joined) => joined,
            State::Failed(error) => return Err(error),
        };
        waiter.missing.clear();
        joined.frames.queue(wire::encode(&Request::Contribute(mine.to_vec())));
        let values = joined.collect(&mut waiter, self).inspect_err(|error| joined.abort(error))?;
        joined.connection.poll_kvs = None;
        Ok((joined, values))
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
        let interrupted = State::Failed(error!(InvalidUsage, "an earlier exchange was interrupted"));
        let state = std::mem::replace(&mut self.state, interrupted);
        let round = self.round(state, mine, on_wait);
        let (joined, values) = round.inspect_err(|error| self.state = State::Failed(error.clone()))?;
        self.state = State::Joined(joined);
        Ok(values)
    }

    fn check(&mut self) -> Result<()> {
        let State::Joined(joined) = &mut self.state else { return Ok(()) };
        let checked = joined.check();
        if let (Err(error), Some(Service::Relay(relay))) = (&checked, &mut joined.connection.service) {
            relay.abort(error);
        }
        checked.inspect_err(|error| self.state = State::Failed(error.clone()))
    }

    fn job_key(&self) -> Option<JobKey> {
        let Joined { connection, key, .. } = self.joined()?;
        let key = key.as_ref().filter(|_| !connection.credential.is_public())?;
        // One root's key serves many sessions, whose ranks are not to reach each other.
        Some(key.derive(&connection.session))
    }

    fn round_trip(&self) -> Option<Duration> {
        self.joined()?.connection.round_trip
    }

    fn local_address(&self) -> Option<IpAddr> {
        let joined = self.joined()?;
        let own = socket::local_address(&joined.connection.socket).map(|address| address.ip());
        // A rank is reached where its host's leader is, and on the root's host where the root was.
        own.filter(|ip| !ip.is_loopback())
            .or(joined.path.address)
            .or(joined.root_address)
            .or(own)
            .or(Some(Ipv4Addr::LOCALHOST.into()))
    }
}

struct Joined {
    connection: Connection,
    frames: Frames,
    root_process: Option<ProcessId>,
    root_address: Option<IpAddr>,
    key: Option<JobKey>,
    path: Path,
}

impl Joined {
    fn open(connection: Connection, client: &Client) -> Result<Self> {
        socket::set_keepalive(&connection.socket, client.settings.heartbeat_timeout);
        let mut frames = Frames::new(MAX_REPLY);
        if socket::is_local(&connection.socket) {
            frames = frames.taking_files();
        }
        frames.queue(wire::encode(&Request::Hello {
            protocol: PROTOCOL,
            session: connection.session,
            rank: client.rank,
        }));
        frames.queue(wire::encode(&Request::Join { size: client.size, who: ProcessId::own()? }));
        Ok(Self {
            connection,
            frames,
            root_process: None,
            root_address: None,
            key: None,
            path: Path::default(),
        })
    }

    fn collect(&mut self, waiter: &mut Waiter, client: &Client) -> Result<Table> {
        let mut kvs_due = Instant::now();
        loop {
            // If sending fails, what the root said before it went is still to be read.
            let _ = self.frames.flush(&self.connection.socket);
            let reply = match self.receive().map_err(|cause| self.lost(&cause))? {
                Some(Reply::ValuesInFile(address)) => Some(Reply::Values(self.map_table()?, address)),
                reply => reply,
            };
            match reply {
                Some(Reply::Values(values, address)) if values.ranks() == client.size => {
                    self.root_address = address;
                    return Ok(values);
                }
                Some(
                    Reply::Values(..)
                    | Reply::ValuesInFile(_)
                    | Reply::Kvs(_)
                    | Reply::Parent(_)
                    | Reply::For { .. },
                ) => {
                    return Err(self.lost(&io::Error::other("its answer made no sense")));
                }
                Some(Reply::Root(who, rank)) => {
                    self.root_process = Some(who);
                    self.connection.root_rank = self.connection.root_rank.or(rank);
                }
                Some(Reply::Welcome { masked_key, nonce, path }) => {
                    self.path = path;
                    let proved = self.connection.credential.key_for(&self.connection.socket);
                    self.key =
                        Some(JobKey(proved.map_err(|cause| self.lost(&cause))?.mask(masked_key, &nonce)));
                }
                Some(Reply::Missing(ranks)) => {
                    waiter.missing =
                        ranks.into_iter().filter(|&rank| rank < client.size && rank != client.rank).collect();
                }
                Some(Reply::Failed(error)) => return Err(error),
                Some(Reply::OtherProtocol(theirs)) => {
                    return Err(error!(
                        Mismatch,
                        "the protocol version is {PROTOCOL} on rank {} but {theirs} where the ranks meet; \
                         use one version of ccl-rs on all ranks",
                        client.rank
                    ));
                }
                None => self.wait(waiter, &mut kvs_due)?,
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        self.connection.service.iter_mut().for_each(|service| service.poll(Some(Duration::ZERO)));
        while let Some(reply) = self.receive().map_err(|cause| self.lost(&cause))? {
            if let Reply::Failed(error) = reply {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Sleeps until the root may have answered. Rank 0 and the leaders serve the others meanwhile.
    fn wait(&mut self, waiter: &mut Waiter, kvs_due: &mut Instant) -> Result<()> {
        let Connection { socket, service, poll_kvs, .. } = &mut self.connection;
        let Some(service) = service else {
            socket::wait(&mut [PollFd::new(socket, self.frames.interest())], Some(waiter.tick()?));
            return Ok(());
        };
        let mut limit = waiter.tick().map_err(|error| match service {
            Service::Root(root) => root.explain(error),
            Service::Relay(_) => error,
        })?;
        if let Some(poll_kvs) = poll_kvs {
            if Instant::now() >= *kvs_due {
                poll_kvs(waiter)?;
                *kvs_due = Instant::now() + waiter.pause();
            }
            limit = limit.min(kvs_due.saturating_duration_since(Instant::now()));
        }
        service.poll(Some(limit));
        Ok(())
    }

    fn receive(&mut self) -> io::Result<Option<Reply>> {
        self.frames.receive(&self.connection.socket)?.map(|frame| wire::decode(&frame)).transpose()
    }

    fn map_table(&mut self) -> Result<Table> {
        let file = self.frames.take_file().ok_or(rustix::io::Errno::MFILE);
        Table::map(&file.map_err(Error::system("take the table of ranks"))?)
    }

    fn lost(&self, cause: &io::Error) -> Error {
        if let Some((rank, who)) = &self.path.leader {
            return error!(RankLost, "rank {rank} ({who}) died or left during start-up: {cause}")
                .blaming(*rank);
        }
        let who = self.root_process.as_ref().map(|who| format!(" ({who})")).unwrap_or_default();
        match self.connection.root_rank {
            Some(rank) => {
                error!(RankLost, "rank {rank}{who} died or left during start-up: {cause}").blaming(rank)
            }
            None => error!(RankLost, "the process where the ranks meet{who} is gone: {cause}"),
        }
    }

    /// Passes the cause on to the other ranks.
    fn abort(&mut self, error: &Error) {
        self.frames.queue(wire::encode(&Request::Abort(error.clone())));
        let _ = self.frames.flush(&self.connection.socket);
        match &mut self.connection.service {
            Some(Service::Root(root)) => root.linger(error),
            Some(Service::Relay(relay)) => relay.abort(error),
            None => socket::linger([&self.connection.socket]),
        }
    }
}
