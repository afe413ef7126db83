//! What a rank and the root say to each other once both have proved the key.

use super::table::Table;
use crate::{process::ProcessId, socket::Frames};
use ccl_core::{Error, Result, error, membership::Identity};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

/// Raise it with any change to what ranks send each other.
pub const PROTOCOL: u32 = 3;
/// The largest world size.
pub const MAX_RANKS: usize = 1 << 20;
/// The most that one rank gives to an exchange.
pub const MAX_BYTES: usize = 1 << 20;
pub const MAX_REQUEST: usize = MAX_BYTES + 64;
pub const MAX_REPLY: usize = 1 << 30;

pub type SessionId = [u8; 16];
/// One rank's connection, as the root or a leader numbers it.
pub type ClientId = u64;

/// How a rank reaches the root. A direct connection has neither.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Path {
    /// The next leader on the way: the one to name if the connection ends.
    pub leader: Option<(usize, Identity)>,
    /// The address by which the rank's host reached the root.
    pub address: Option<IpAddr>,
}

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
    /// A leader asks the root for its parent. Other leaders can reach it on `port`.
    Lead {
        session: SessionId,
        port: Option<u16>,
    },
    /// A leader will pass its clients' requests on this connection.
    Attach,
    /// The next request is from this client of the leader.
    From(ClientId),
    /// The connection of this client of the leader has ended.
    Left(ClientId, String),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    OtherProtocol(u32),
    /// The root's process, and its rank if it has joined: the one to name if the connection ends.
    Root(ProcessId, Option<usize>),
    /// The key for the job's other connections, masked with a nonce and the key that this one proved.
    Welcome {
        masked_key: [u8; 32],
        nonce: [u8; 16],
        path: Path,
    },
    Missing(Vec<usize>),
    /// Every rank's bytes, and an address at which another host reached the root.
    Values(Table, Option<IpAddr>),
    Failed(Error),
    Kvs(Vec<u8>),
    /// The leader to attach to, or `None` for the root.
    Parent(Option<SocketAddr>),
    /// The next reply is for these clients of the leader.
    For {
        clients: Vec<ClientId>,
        has_values: bool,
    },
    /// [`Values`](Self::Values), whose table is the file that comes with this.
    ValuesInFile(Option<IpAddr>),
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
