//! A rank's side of a meeting at a hub.

use super::{
    Rendezvous,
    approach::{Approach, Arrival, Waiter, Watch},
    wire::{self, MAX_BYTES, MAX_REPLY, PROTOCOL, Reply, Request, check_rank},
};
use crate::process::ProcessId;
use crate::socket::{self, Frames, JobKey};
use ccl_core::{Error, ErrorExt, ErrorKind, Result, Settings, error};
use rustix::event::PollFd;
use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

/// How long a rank that holds the hub stays after a failure, to tell the ranks that have yet to come.
const LINGER: Duration = Duration::from_secs(2);
const SUSPECT_EVERY: Duration = Duration::from_millis(500);

enum State {
    Outside(Approach),
    Seated(Box<Session>),
    Failed(Error),
}

struct Seat {
    rank: usize,
    size: usize,
    settings: Settings,
    state: State,
}

/// A seat that `approach` leads to when it is first used.
pub fn seat(
    rank: usize,
    size: usize,
    settings: &Settings,
    approach: impl FnOnce(&mut Waiter) -> Result<Arrival> + 'static,
) -> Result<Box<dyn Rendezvous>> {
    check_rank(rank, size)?;
    Ok(Box::new(Seat { rank, size, settings: settings.clone(), state: State::Outside(Box::new(approach)) }))
}

impl Seat {
    fn session(&self) -> Option<&Session> {
        if let State::Seated(session) = &self.state { Some(session) } else { None }
    }

    fn round(&self, state: State, mine: &[u8], watch: Watch) -> Result<(Box<Session>, Vec<Vec<u8>>)> {
        if mine.len() > MAX_BYTES {
            return Err(error!(InvalidArgument, "a rank can exchange {MAX_BYTES} bytes, not {}", mine.len()));
        }
        let mut waiter = Waiter::new(&self.settings, self.size, watch);
        let mut session = match state {
            State::Outside(approach) => Box::new(Session::open(approach(&mut waiter)?, self)?),
            State::Seated(session) => session,
            State::Failed(error) => return Err(error),
        };
        waiter.missing.clear();
        session.frames.queue(wire::encode(&Request::Give(mine.to_vec())));
        let values = session.collect(&mut waiter, self).inspect_err(|error| session.give_up(error))?;
        session.arrival.suspicion = None;
        Ok((session, values))
    }
}

impl Rendezvous for Seat {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&mut self, mine: &[u8], watch: Watch) -> Result<Vec<Vec<u8>>> {
        let interrupted = State::Failed(error!(InvalidUsage, "an earlier exchange was interrupted"));
        let state = std::mem::replace(&mut self.state, interrupted);
        let round = self.round(state, mine, watch);
        let (session, values) = round.inspect_err(|error| self.state = State::Failed(error.clone()))?;
        self.state = State::Seated(session);
        Ok(values)
    }

    fn job_key(&self) -> Option<JobKey> {
        let arrival = &self.session()?.arrival;
        // One hub's key serves many meetings, whose ranks are not to reach each other.
        arrival.key.as_ref().map(|key| key.derive(&arrival.meeting))
    }

    fn local_address(&self) -> Option<IpAddr> {
        let session = self.session()?;
        let own = socket::local_address(&session.arrival.socket).map(|address| address.ip());
        // A rank on the hub's host is reached where the hub was.
        own.filter(|ip| !ip.is_loopback())
            .or(session.hub_address)
            .or(own)
            .or(Some(Ipv4Addr::LOCALHOST.into()))
    }
}

struct Session {
    arrival: Arrival,
    frames: Frames,
    host: Option<ProcessId>,
    hub_address: Option<IpAddr>,
}

impl Session {
    fn open(arrival: Arrival, seat: &Seat) -> Result<Self> {
        socket::notice_silence(&arrival.socket, seat.settings.heartbeat_timeout);
        let mut frames = Frames::new(MAX_REPLY);
        frames.queue(wire::encode(&Request::Hello {
            protocol: PROTOCOL,
            meeting: arrival.meeting,
            rank: seat.rank,
        }));
        frames.queue(wire::encode(&Request::Join { size: seat.size, who: ProcessId::own()? }));
        Ok(Self { arrival, frames, host: None, hub_address: None })
    }

    fn collect(&mut self, waiter: &mut Waiter, seat: &Seat) -> Result<Vec<Vec<u8>>> {
        let mut suspected = Instant::now();
        loop {
            // If sending fails, what the hub said before it went is still to be read.
            let _ = self.frames.flush(&self.arrival.socket);
            match self.receive().map_err(|cause| self.lost(&cause))? {
                Some(Reply::Values(values, address)) if values.len() == seat.size => {
                    self.hub_address = address;
                    return Ok(values);
                }
                Some(Reply::Values(..) | Reply::Note(_)) => {
                    return Err(self.lost(&io::Error::other("its answer made no sense")));
                }
                Some(Reply::Host(who, rank)) => {
                    self.host = Some(who);
                    self.arrival.host_rank = self.arrival.host_rank.or(rank);
                }
                Some(Reply::Missing(ranks)) => {
                    waiter.missing =
                        ranks.into_iter().filter(|&rank| rank < seat.size && rank != seat.rank).collect();
                }
                Some(Reply::Failed(error)) => return Err(error),
                Some(Reply::OtherProtocol(theirs)) => {
                    return Err(error!(
                        Mismatch,
                        "the protocol version is {PROTOCOL} on rank {} but {theirs} where the ranks meet; \
                         use one version of ccl-rs on all ranks",
                        seat.rank
                    ));
                }
                None => {
                    if let Some(suspicion) = &mut self.arrival.suspicion
                        && suspected.elapsed() > SUSPECT_EVERY
                    {
                        suspicion()?;
                        suspected = Instant::now();
                    }
                    let limit = Some(waiter.tick()?);
                    let mut socket = [PollFd::new(&self.arrival.socket, self.frames.interest())];
                    match &mut self.arrival.hub {
                        Some(hub) => hub.turn(&socket, limit),
                        None => socket::wait(&mut socket, limit),
                    }
                }
            }
        }
    }

    fn receive(&mut self) -> io::Result<Option<Reply>> {
        self.frames.receive(&self.arrival.socket)?.map(|frame| wire::decode(&frame)).transpose()
    }

    fn lost(&self, cause: &io::Error) -> Error {
        let who = self.host.as_ref().map(|who| format!(" ({who})")).unwrap_or_default();
        match self.arrival.host_rank {
            Some(rank) => {
                error!(RankLost, "rank {rank}{who} died or left during start-up: {cause}").blaming(rank)
            }
            None => error!(RankLost, "the process where the ranks meet{who} is gone: {cause}"),
        }
    }

    /// Passes the cause on to the other ranks.
    fn give_up(&mut self, error: &Error) {
        self.frames.queue(wire::encode(&Request::GiveUp(error.clone())));
        let _ = self.frames.flush(&self.arrival.socket);
        let Some(hub) = &mut self.arrival.hub else { return };
        hub.turn(&[], Some(Duration::ZERO));
        let end = Instant::now() + LINGER;
        let more_may_come = !matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Aborted);
        while more_may_come && hub.meetings.has_untold() && Instant::now() < end {
            hub.turn(&[], Some(end.saturating_duration_since(Instant::now())));
        }
    }
}
