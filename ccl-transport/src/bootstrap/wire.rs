//! What a rank and the root say to each other once both have proved the key.

use crate::{process::ProcessId, socket::Frames};
use ccl_core::{Error, Result, error};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{net::IpAddr, sync::Arc};

/// Raise it with any change to what ranks send each other.
pub const PROTOCOL: u32 = 2;
/// The largest world size.
pub const MAX_RANKS: usize = 1 << 20;
/// The most that one rank gives to an exchange.
pub const MAX_BYTES: usize = 1 << 20;
pub const MAX_REQUEST: usize = MAX_BYTES + 64;
pub const MAX_REPLY: usize = 1 << 30;

pub type SessionId = [u8; 16];

/// The first variant, here and in [`Reply`], is the same in every version.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Hello {
        protocol: u32,
        session: SessionId,
        rank: usize,
    },
    Join {
        size: usize,
        who: ProcessId,
    },
    Contribute(Vec<u8>),
    Abort(Error),
    /// Sets a value, or asks for it. It needs no greeting.
    Kvs {
        session: SessionId,
        key: String,
        value: Option<Vec<u8>>,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    OtherProtocol(u32),
    /// The root's process, and its rank if it has joined: the one to name if the connection ends.
    Root(ProcessId, Option<usize>),
    /// The key for the job's other connections, masked with a nonce and the key that this one proved.
    Key([u8; 32], [u8; 16]),
    Missing(Vec<usize>),
    /// Every rank's bytes, and an address at which another host reached the root.
    Values(Vec<Vec<u8>>, Option<IpAddr>),
    Failed(Error),
    Kvs(Vec<u8>),
}

pub fn encode(message: &impl Serialize) -> Arc<[u8]> {
    // Only types that postcard cannot represent fail, and the receiver would refuse the empty frame.
    Frames::encode(&postcard::to_stdvec(message).unwrap_or_default())
}

pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> std::io::Result<T> {
    postcard::from_bytes(frame).map_err(|_| std::io::Error::other("a message made no sense"))
}

pub fn check_rank(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(error!(InvalidArgument, "the world size is {size}, but must be from 1 to {MAX_RANKS}"));
    }
    if rank >= size {
        return Err(error!(InvalidArgument, "rank is {rank}, but must be below the world size, {size}"));
    }
    Ok(())
}
