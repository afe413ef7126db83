//! A client of the store that torchrun's agent keeps at `MASTER_ADDR:MASTER_PORT`.
//!
//! A request is a byte for its kind, then its arguments. Numbers are in the host's byte order, and a string has
//! its length in front as a `u64`.

use super::{Variables, master::Master};
use crate::{
    bootstrap::{UniqueId, connect::Waiter, kvs::Kvs},
    socket::Address,
};
use ccl_core::{Result, error};
use rustix::{
    event::{PollFd, PollFlags},
    net::{getpeername, sockopt::socket_error},
};
use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const VALIDATION_NUMBER: u32 = 0x3C85_F7CE;

/// How long one address may take before the next has its turn.
const CONNECT_LIMIT: Duration = Duration::from_secs(4);

pub struct AgentStore {
    master: Master,
    rank: usize,
    /// The store outlives a restart, and so do the keys of the ranks before it.
    prefix: String,
}

impl AgentStore {
    pub(super) fn new(rank: usize, variables: Variables) -> Result<Self> {
        let [run, restarts] =
            ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"].map(|name| variables.0.get(name));
        let prefix = format!("/ccl-rs/{}/{}", run.unwrap_or_default(), restarts.unwrap_or("0"));
        Ok(Self { master: Master::new(variables)?, rank, prefix })
    }

    fn connect(&self, waiter: &mut Waiter) -> Result<OwnedFd> {
        let addresses = self.master.await_addresses(waiter)?;
        let since = Instant::now();
        loop {
            let mut tried = Vec::new();
            for &address in &addresses {
                match attempt(&Address::Tcp(address), waiter)? {
                    Ok(socket) => return Ok(socket),
                    Err(cause) => tried.push(format!("{address}: {cause}")),
                }
            }
            let tried = format!("torchrun's store at {}", tried.join(", "));
            if waiter.settings.heartbeat_timeout.is_some_and(|limit| since.elapsed() > limit) {
                return Err(error!(Startup, "cannot reach {tried}"));
            }
            waiter.sleep(crate::socket::pause(since.elapsed()), tried)?;
        }
    }
}

fn attempt(address: &Address, waiter: &mut Waiter) -> Result<io::Result<OwnedFd>> {
    let socket = match address.connect() {
        Ok(socket) => socket,
        refused => return Ok(refused),
    };
    let since = Instant::now();
    while getpeername(&socket).is_err() {
        if let Ok(Err(cause)) | Err(cause) = socket_error(&socket) {
            return Ok(Err(cause.into()));
        }
        if since.elapsed() > CONNECT_LIMIT {
            return Ok(Err(io::ErrorKind::TimedOut.into()));
        }
        let tried = format_args!("torchrun's store at {address}: no answer");
        waiter.wait(&mut [PollFd::new(&socket, PollFlags::OUT)], CONNECT_LIMIT, tried)?;
    }
    Ok(Ok(socket))
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

impl Kvs for AgentStore {
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>> {
        let socket = self.connect(waiter)?;
        let peer = format!("torchrun's store at {}", self.master);
        let mut ask = |kind: u8, arguments: &[&[u8]], answer: &mut [u8]| {
            waiter.send(socket.as_fd(), &[&[kind][..], &arguments.concat()].concat(), &peer)?;
            waiter.receive(socket.as_fd(), answer, &peer)
        };
        let mut number = [0; 8];
        ask(VALIDATE, &[&VALIDATION_NUMBER.to_ne_bytes()], &mut [])?;
        // The store counts a rank's sessions, since a script may run several programs in turn.
        let counter = string(&format!("{}/meetings of {}", self.prefix, self.rank));
        ask(ADD, &[&counter, &1_i64.to_ne_bytes()], &mut number)?;
        let key = string(&format!("{}/hub {}", self.prefix, i64::from_ne_bytes(number)));
        if let Some(root_id) = root_id {
            ask(SET, &[&key, &string(root_id)], &mut [])?;
        }
        ask(WAIT, &[&1_u64.to_ne_bytes(), &key], &mut [0])?;
        ask(GET, &[&key], &mut number)?;
        let mut posted = vec![0; UniqueId::TEXT_BYTES];
        if u64::from_ne_bytes(number) != posted.len() as u64 {
            return Err(error!(Startup, "what answers as {peer} does not hold what rank 0 wrote"));
        }
        waiter.receive(socket.as_fd(), &mut posted, &peer)?;
        Ok(posted)
    }
}
