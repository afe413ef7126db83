//! Both ends prove the job's key without sending it.
//!
//! Each end sends a greeting and a nonce. The client answers with an HMAC of both nonces, and only once that is
//! right does the server send its own, so a stranger who connects gets nothing to guess a key against. These
//! bytes never change: versions are compared afterwards, where a stranger cannot fail the job with one.
//! Only the last byte of a greeting varies: it says whether a key exchange follows.

use super::{Credential, JobKey, Stream, Uninherited, cipher::KeyExchange, random, receive_some, send_some};
use hmac_sha256::HMAC;
use rustix::process::{Resource, getrlimit};
use std::{
    io::{self, ErrorKind},
    os::fd::AsFd,
};

const GREETING: usize = 8;
const HELLO: usize = GREETING + 16;
const WHOLE: usize = HELLO + 32;
const PLAIN: u8 = b'\n';
const ENCRYPTED: u8 = b'e';
const REFUSAL: [u8; 32] = [0; 32];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    Server,
}

impl Role {
    fn greeting(self) -> &'static [u8; GREETING - 1] {
        match self {
            Self::Client => b"ccl-rs?",
            Self::Server => b"ccl-rs!",
        }
    }

    fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

/// A process is out of descriptors. It holds that process's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("out of file descriptors (the limit is {0}; raise `ulimit -n`)")]
pub struct OverLimit(pub u64);

impl OverLimit {
    pub fn own() -> Self {
        Self(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
    }

    pub(super) fn of(cause: &io::Error) -> Option<Self> {
        cause.get_ref()?.downcast_ref().copied()
    }

    /// What a server sends in place of its proof: a shorter one, and the limit.
    fn encode(self, key: &JobKey, challenge: &[u8]) -> [u8; 32] {
        let limit = self.0.to_le_bytes();
        let mut answer = HMAC::mac([challenge, &limit].concat(), key.0);
        answer[24..].copy_from_slice(&limit);
        answer
    }

    fn decode(answer: &[u8; 32], key: &JobKey, challenge: &[u8]) -> Option<Self> {
        let claimed = Self(u64::from_le_bytes(*answer.last_chunk()?));
        (claimed.encode(key, challenge) == *answer).then_some(claimed)
    }
}

pub struct Handshake {
    /// Makes a server turn the client away once that has proved the key.
    pub over_limit: Option<OverLimit>,
    role: Role,
    mine: Vec<u8>,
    sent: usize,
    theirs: [u8; WHOLE],
    received: usize,
    key_exchange: Option<Box<KeyExchange>>,
}

impl Handshake {
    pub fn new(role: Role, encrypts: bool) -> io::Result<Self> {
        let nonce = random::<{ HELLO - GREETING }>().map_err(io::Error::other)?;
        let mine = [role.greeting(), &[if encrypts { ENCRYPTED } else { PLAIN }][..], &nonce].concat();
        Ok(Self {
            over_limit: None,
            role,
            mine,
            sent: 0,
            theirs: [0; WHOLE],
            received: 0,
            key_exchange: None,
        })
    }

    pub fn wants_to_write(&self) -> bool {
        self.sent < self.mine.len() || self.key_exchange.as_ref().is_some_and(|it| it.wants_to_write())
    }

    pub fn heard_hello(&self) -> bool {
        self.received >= HELLO
    }

    /// Goes as far as the socket allows, and tells whether both ends have proved the key.
    /// Differing keys give `PermissionDenied`.
    pub fn advance(&mut self, socket: impl AsFd, credential: &Credential) -> io::Result<bool> {
        if self.key_exchange.is_none() && self.prove(&socket, credential)? {
            if self.mine[GREETING - 1] == PLAIN {
                return Ok(true);
            }
            let is_client = self.role == Role::Client;
            let prologue = if is_client {
                challenge(&self.mine, &self.theirs)
            } else {
                challenge(&self.theirs, &self.mine)
            };
            self.key_exchange =
                Some(Box::new(KeyExchange::new(is_client, &credential.key_for(&socket)?, &prologue)?));
        }
        self.key_exchange.as_mut().map_or(Ok(false), |exchange| exchange.advance(socket.as_fd()))
    }

    /// The connection, once [`advance`](Self::advance) has given `true`.
    pub fn finish(self, socket: Uninherited) -> io::Result<Stream> {
        Ok(match self.key_exchange {
            Some(exchange) => Stream::encrypted(socket, exchange.finish()?),
            None => Stream::plain(socket),
        })
    }

    fn prove(&mut self, socket: impl AsFd, credential: &Credential) -> io::Result<bool> {
        self.flush(&socket)?;
        self.receive(&socket)?;
        if self.role == Role::Client && self.heard_hello() && self.mine.len() == HELLO {
            let key = credential.key_for(&socket)?;
            self.mine.extend(HMAC::mac(challenge(&self.mine, &self.theirs), key.0));
            self.flush(&socket)?;
        }
        if self.received < WHOLE {
            return Ok(false);
        }
        let verdict = credential.key_for(&socket).and_then(|key| self.verify(key));
        if self.mine.len() == HELLO {
            let challenge = challenge(&self.mine, &self.theirs);
            self.mine.extend(match (&verdict, self.over_limit) {
                (Ok(key), None) => HMAC::mac(challenge, key.0),
                (Ok(key), Some(limit)) => limit.encode(key, &challenge),
                (Err(_), _) => REFUSAL,
            });
            self.flush(&socket)?;
        }
        verdict?;
        self.over_limit.map_or(Ok(!self.wants_to_write()), |limit| Err(io::Error::other(limit)))
    }

    /// Reads until the socket is empty, but nothing beyond the other end's proof.
    fn receive(&mut self, socket: impl AsFd) -> io::Result<()> {
        while self.received < WHOLE {
            match receive_some(&socket, &mut self.theirs[self.received..])? {
                0 => break,
                length => self.received += length,
            }
            if !self.role.other().greeting().starts_with(&self.theirs[..self.received.min(GREETING - 1)]) {
                return Err(io::Error::new(ErrorKind::InvalidData, "what answers there is not ccl-rs"));
            }
        }
        Ok(())
    }

    fn verify(&self, key: JobKey) -> io::Result<JobKey> {
        if self.mine[GREETING - 1] != self.theirs[GREETING - 1] {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                "only one of the two ends has CCL_ENCRYPT=1",
            ));
        }
        let challenge = challenge(&self.theirs, &self.mine);
        let proof = self.theirs.last_chunk().unwrap_or(&REFUSAL);
        if HMAC::verify(&challenge, key.0, proof) {
            return Ok(key);
        }
        Err(match OverLimit::decode(proof, &key, &challenge) {
            Some(limit) => io::Error::other(limit),
            None => io::Error::new(ErrorKind::PermissionDenied, "the two ends have different job keys"),
        })
    }

    fn flush(&mut self, socket: impl AsFd) -> io::Result<()> {
        if self.sent < self.mine.len() {
            self.sent += send_some(socket, &self.mine[self.sent..])?;
        }
        Ok(())
    }
}

/// The prover's greeting comes first, so one end's proof is useless as the other's.
fn challenge(prover: &[u8], verifier: &[u8]) -> Vec<u8> {
    [&prover[..HELLO], &verifier[..HELLO]].concat()
}
