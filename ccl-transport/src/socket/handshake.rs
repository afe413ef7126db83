//! Both ends prove the job's key without sending it.
//!
//! Each end sends a greeting and a nonce. The client answers with an HMAC of both nonces, and only once that is
//! right does the server send its own, so a stranger who connects gets nothing to guess a key against. These
//! bytes never change: versions are compared afterwards, where a stranger cannot fail the job with one.

use super::{JobKey, random, receive_some, send_some};
use hmac_sha256::HMAC;
use std::{
    io::{self, ErrorKind},
    os::fd::AsFd,
};

const GREETING: usize = 8;
const HELLO: usize = GREETING + 16;
const WHOLE: usize = HELLO + 32;
const REFUSAL: [u8; 32] = [0; 32];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    Server,
}

impl Role {
    fn greeting(self) -> &'static [u8; GREETING] {
        match self {
            Self::Client => b"ccl-rs?\n",
            Self::Server => b"ccl-rs!\n",
        }
    }

    fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

pub struct Handshake {
    role: Role,
    mine: Vec<u8>,
    sent: usize,
    theirs: [u8; WHOLE],
    received: usize,
}

impl Handshake {
    pub fn new(role: Role) -> io::Result<Self> {
        let nonce = random::<{ HELLO - GREETING }>().map_err(io::Error::other)?;
        let mine = [role.greeting(), &nonce[..]].concat();
        Ok(Self { role, mine, sent: 0, theirs: [0; WHOLE], received: 0 })
    }

    pub fn wants_to_write(&self) -> bool {
        self.sent < self.mine.len()
    }

    pub fn heard_hello(&self) -> bool {
        self.received >= HELLO
    }

    /// Goes as far as the socket allows, and tells whether both ends have proved `key`.
    /// Differing keys give `PermissionDenied`.
    pub fn advance(&mut self, socket: impl AsFd, key: &JobKey) -> io::Result<bool> {
        self.flush(&socket)?;
        self.received += receive_some(&socket, &mut self.theirs[self.received..])?;
        if !self.role.other().greeting().starts_with(&self.theirs[..self.received.min(GREETING)]) {
            return Err(io::Error::new(ErrorKind::InvalidData, "what answers there is not ccl-rs"));
        }
        let complete = self.received == WHOLE;
        let proof = self.theirs.last_chunk().unwrap_or(&REFUSAL);
        let proved = complete && HMAC::verify(challenge(&self.theirs, &self.mine), key.0, proof);
        if self.mine.len() == HELLO {
            if proved || self.role == Role::Client && self.heard_hello() {
                self.mine.extend(HMAC::mac(challenge(&self.mine, &self.theirs), key.0));
            } else if complete {
                self.mine.extend(REFUSAL);
            }
            self.flush(&socket)?;
        }
        if complete && !proved {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "the two ends have different job keys"));
        }
        Ok(proved && !self.wants_to_write())
    }

    fn flush(&mut self, socket: impl AsFd) -> io::Result<()> {
        if self.wants_to_write() {
            self.sent += send_some(socket, &self.mine[self.sent..])?;
        }
        Ok(())
    }
}

/// The prover's greeting comes first, so one end's proof is useless as the other's.
fn challenge(prover: &[u8], verifier: &[u8]) -> Vec<u8> {
    [&prover[..HELLO], &verifier[..HELLO]].concat()
}
