//! A client of PyTorch's `TCPStore`, which torchrun's agent or the program keeps at `MASTER_ADDR:MASTER_PORT`.
//!
//! A request is a byte for its kind, then its arguments. Numbers are in the host's byte order, and a string has
//! its length in front as a `u64`.
//!
//! The store outlives programs and restarts, and no count of those is the same on all hosts. So each rank takes a
//! ticket, and rank 0 posts its id with the last ticket that it has seen. An older post is never taken.

use super::{endpoint::Endpoint, variables::Variables};
use crate::{
    bootstrap::{UniqueId, connect::Waiter, kvs::Kvs},
    socket::{self, Address, Uninherited},
};
use ccl_core::{Deadline, Result, error};
use rustix::{
    event::{PollFd, PollFlags},
    net::{getpeername, sockopt::socket_error},
};
use std::{io, net::SocketAddr, os::fd::AsFd, time::Duration};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const VALIDATION_NUMBER: u32 = 0x3C85_F7CE;

/// How long a listener may take to show that it is a store.
const PROBE_TIME: Duration = Duration::from_millis(850);
/// How long one address may take to connect.
const ATTEMPT_TIME: Duration = Duration::from_secs(4);

pub struct TcpStore {
    endpoint: Endpoint,
    /// For messages.
    name: String,
    tickets_key: Vec<u8>,
    root_key: Vec<u8>,
    socket: Option<Uninherited>,
    /// On rank 0, the last ticket that its post answers.
    served: i64,
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

impl TcpStore {
    pub fn new(endpoint: Endpoint, variables: Variables) -> Self {
        let run = variables.0.get("TORCHELASTIC_RUN_ID").unwrap_or_default();
        let key = |name| string(format!("/ccl-rs/{run}/{name}").as_bytes());
        let name = format!("PyTorch's store at {endpoint}");
        Self { endpoint, name, tickets_key: key("tickets"), root_key: key("root"), socket: None, served: 0 }
    }

    /// The store at one of `addresses`, if what listens there gives back a value that it was given.
    pub fn probe(endpoint: &Endpoint, addresses: &[SocketAddr], waiter: &mut Waiter) -> Result<Option<Self>> {
        let mut store = Self::new(endpoint.clone(), Variables(&waiter.settings.environment));
        let Ok(socket) = connect(addresses, waiter)? else { return Ok(None) };
        let word = string(b"/ccl-rs/probe");
        // The request is far shorter than a new socket's buffer. If it fails, so does the answer.
        let _ = socket::send_some(&socket, &[&[SET][..], &word, &word, &[GET], &word].concat());
        let mut answer = vec![0; word.len()];
        let mut received = 0;
        let mut deadline = Deadline::new(Some(PROBE_TIME), None);
        while received < word.len() {
            waiter.wait(&mut [PollFd::new(&socket, PollFlags::IN)], Duration::from_millis(50), endpoint)?;
            let Ok(length) = socket::receive_some(&socket, &mut answer[received..]) else { return Ok(None) };
            received += length;
            if answer[..received] != word[..received] || deadline.has_expired() {
                return Ok(None);
            }
        }
        store.socket = Some(socket);
        Ok(Some(store))
    }

    /// Sends a request, and fills `answer`. The first one connects.
    fn ask(&mut self, request: &[&[u8]], answer: &mut [u8], waiter: &mut Waiter) -> Result<()> {
        let socket = loop {
            if let Some(socket) = &self.socket {
                break socket.as_fd();
            }
            match connect(&self.endpoint.await_addresses(waiter)?, waiter)? {
                Ok(socket) => self.socket = Some(socket),
                Err(tried) => {
                    let pause = waiter.pause();
                    waiter.sleep(pause, format_args!("PyTorch's store at {tried}"))?;
                }
            }
        };
        waiter.send(socket, &request.concat(), &self.name)?;
        waiter.receive(socket, answer, &self.name)
    }

    /// Takes so many tickets, and gives the last that anyone has taken.
    fn take_tickets(&mut self, count: i64, waiter: &mut Waiter) -> Result<i64> {
        let mut last = [0; 8];
        self.ask(&[&[ADD], &self.tickets_key.clone(), &count.to_ne_bytes()], &mut last, waiter)?;
        Ok(i64::from_ne_bytes(last))
    }

    /// The posted id, if it answers `ticket`.
    fn read_post(&mut self, ticket: i64, waiter: &mut Waiter) -> Result<Option<Vec<u8>>> {
        let mut length = [0; 8];
        self.ask(&[&[GET], &self.root_key.clone()], &mut length, waiter)?;
        let mut served = [0; 8];
        let mut root_id = vec![0; UniqueId::TEXT_BYTES];
        if u64::from_ne_bytes(length) != (served.len() + root_id.len()) as u64 {
            return Err(error!(Startup, "what answers as {} does not hold what rank 0 wrote", self.name));
        }
        self.ask(&[], &mut served, waiter)?;
        self.ask(&[], &mut root_id, waiter)?;
        Ok((i64::from_le_bytes(served) >= ticket).then_some(root_id))
    }
}

impl Kvs for TcpStore {
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>> {
        if let Some(root_id) = root_id {
            return self.poll(root_id, waiter).map(|()| root_id.into());
        }
        let ticket = self.take_tickets(1, waiter)?;
        self.ask(&[&[WAIT], &1_u64.to_ne_bytes(), &self.root_key.clone()], &mut [0], waiter)?;
        waiter.poll(self.name.clone(), |waiter| self.read_post(ticket, waiter))
    }

    fn poll(&mut self, root_id: &str, waiter: &mut Waiter) -> Result<()> {
        let last = self.take_tickets(0, waiter)?;
        if std::mem::replace(&mut self.served, last) == last {
            return Ok(());
        }
        let post = string(&[&last.to_le_bytes(), root_id.as_bytes()].concat());
        self.ask(&[&[SET], &self.root_key.clone(), &post], &mut [], waiter)
    }
}

/// A validated connection to the first of `addresses` that takes one, or what came of each.
fn connect(addresses: &[SocketAddr], waiter: &mut Waiter) -> Result<Result<Uninherited, String>> {
    let mut tried = Vec::new();
    for &address in addresses {
        match attempt(address, waiter)? {
            Ok(socket) => return Ok(Ok(socket)),
            Err(cause) => tried.push(format!("{address}: {cause}")),
        }
    }
    Ok(Err(tried.join(", ")))
}

fn attempt(address: SocketAddr, waiter: &mut Waiter) -> Result<io::Result<Uninherited>> {
    let socket = match Address::Tcp(address).connect() {
        Ok(socket) => socket,
        refused => return Ok(refused),
    };
    let mut deadline = Deadline::new(Some(ATTEMPT_TIME), None);
    while getpeername(&socket).is_err() {
        if let Ok(Err(cause)) | Err(cause) = socket_error(&socket) {
            return Ok(Err(cause.into()));
        }
        if deadline.has_expired() {
            return Ok(Err(io::ErrorKind::TimedOut.into()));
        }
        let tried = format_args!("PyTorch's store at {address}: no answer");
        waiter.wait(&mut [PollFd::new(&socket, PollFlags::OUT)], ATTEMPT_TIME, tried)?;
    }
    let validate = [&[VALIDATE][..], &VALIDATION_NUMBER.to_ne_bytes()].concat();
    Ok(socket::send_some(&socket, &validate).map(|_| socket))
}
