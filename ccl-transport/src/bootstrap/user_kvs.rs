//! Values that the holders of a unique id leave for each other at its root: oneCCL's key-value store.

use super::{
    UniqueId,
    connect::Waiter,
    wire::{self, MAX_BYTES, MAX_REQUEST, Reply, Request, SessionId},
};
use crate::socket::{self, Frames};
use ccl_core::{Deadline, Result, Settings, error};
use rustix::event::PollFd;
use std::{collections::HashMap, time::Duration};

/// For all ids of one process, which keeps its notes until it ends.
const MAX_KEPT_BYTES: usize = 256 << 20;
/// What an entry costs beyond its key and value, roughly.
const ENTRY_BYTES: usize = 128;

#[derive(Default)]
pub struct UserKvs {
    values: HashMap<(SessionId, String), Vec<u8>>,
    bytes: usize,
}

impl UserKvs {
    pub fn answer(&mut self, session: SessionId, key: String, value: Option<Vec<u8>>) -> Reply {
        let entry = (session, key);
        let old = self.values.get(&entry);
        let Some(value) = value else { return Reply::Kvs(old.cloned().unwrap_or_default()) };
        let cost = |value: &Vec<u8>| ENTRY_BYTES + entry.1.len() + value.len();
        let bytes = self.bytes - old.map_or(0, cost) + cost(&value);
        if bytes > MAX_KEPT_BYTES {
            return Reply::Failed(error!(InvalidUsage, "the store is full: it holds {MAX_KEPT_BYTES} bytes"));
        }
        self.bytes = bytes;
        self.values.insert(entry, value);
        Reply::Kvs(Vec::new())
    }
}

impl UniqueId {
    /// With a `value`, leaves it under `key`. Without, gives what is there, which is empty if nothing is.
    pub fn access_kvs(&self, key: &str, value: Option<&[u8]>, settings: &Settings) -> Result<Vec<u8>> {
        let bytes = key.len() + value.map_or(0, <[u8]>::len);
        if bytes > MAX_BYTES {
            return Err(error!(
                InvalidArgument,
                "a key and its value have at most {MAX_BYTES} bytes, not {bytes}"
            ));
        }
        const MAKER: &str = "the process that made the unique id";
        let mut deadline = Deadline::new(settings.timeout, None);
        let mut watch = |_: &[usize]| match settings.timeout {
            Some(limit) if deadline.has_expired() => {
                Err(error!(Timeout, "{MAKER} did not answer in {limit:?}"))
            }
            _ => Ok(()),
        };
        let mut waiter = Waiter::new(settings, 1, &mut watch);
        let socket = self.connect(self.key().into(), None, &mut waiter)?.socket;
        socket::set_keepalive(&socket, settings.heartbeat_timeout);
        let (session, key, value) = (self.session(), key.to_owned(), value.map(<[u8]>::to_vec));
        let mut frames = Frames::new(MAX_REQUEST);
        frames.queue(wire::encode(&Request::Kvs { session, key, value }));
        loop {
            let frame = frames.flush(&socket).and_then(|_| frames.receive(&socket));
            match frame.and_then(|frame| frame.map(|frame| wire::decode(&frame)).transpose()) {
                Ok(Some(Reply::Kvs(value))) => return Ok(value),
                Ok(Some(Reply::Failed(error))) => return Err(error),
                Ok(_) => waiter.wait(&mut [PollFd::new(&socket, frames.interest())], Duration::MAX, MAKER)?,
                Err(cause) => return Err(error!(RankLost, "{MAKER} is gone: {cause}")),
            }
        }
    }
}
