//! Values that the holders of a unique id leave for each other at its hub: oneCCL's key-value store.

use super::{
    UniqueId,
    approach::Waiter,
    wire::{self, MAX_BYTES, MAX_REQUEST, MeetingId, Reply, Request},
};
use crate::socket::{self, Frames};
use ccl_core::{Result, Settings, error};
use rustix::event::PollFd;
use std::{collections::HashMap, time::Duration};

/// For all ids of one process, which keeps its notes until it ends.
const MAX_KEPT_BYTES: usize = 256 << 20;
/// What an entry costs beyond its key and value, roughly.
const ENTRY_BYTES: usize = 128;

#[derive(Default)]
pub struct Notes {
    values: HashMap<(MeetingId, String), Vec<u8>>,
    bytes: usize,
}

impl Notes {
    pub fn answer(&mut self, meeting: MeetingId, key: String, value: Option<Vec<u8>>) -> Reply {
        let place = (meeting, key);
        let old = self.values.get(&place);
        let Some(value) = value else { return Reply::Note(old.cloned().unwrap_or_default()) };
        let cost = |value: &Vec<u8>| ENTRY_BYTES + place.1.len() + value.len();
        let bytes = self.bytes - old.map_or(0, cost) + cost(&value);
        if bytes > MAX_KEPT_BYTES {
            return Reply::Failed(error!(InvalidUsage, "the store is full: it holds {MAX_KEPT_BYTES} bytes"));
        }
        self.bytes = bytes;
        self.values.insert(place, value);
        Reply::Note(Vec::new())
    }
}

impl UniqueId {
    /// With a `value`, leaves it under `key`. Without, gives what is there, which is empty if nothing is.
    pub fn note(&self, key: &str, value: Option<&[u8]>, settings: &Settings) -> Result<Vec<u8>> {
        let bytes = key.len() + value.map_or(0, <[u8]>::len);
        if bytes > MAX_BYTES {
            return Err(error!(
                InvalidArgument,
                "a key and its value have at most {MAX_BYTES} bytes, not {bytes}"
            ));
        }
        const MAKER: &str = "the process that made the unique id";
        let since = std::time::Instant::now();
        let mut watch = |_: &[usize]| match settings.timeout {
            Some(limit) if since.elapsed() > limit => {
                Err(error!(Timeout, "{MAKER} did not answer in {limit:?}"))
            }
            _ => Ok(()),
        };
        let mut waiter = Waiter::new(settings, 1, &mut watch);
        let socket = self.approach(self.key(), None, &mut waiter)?.socket;
        socket::notice_silence(&socket, settings.heartbeat_timeout);
        let (meeting, key, value) = (self.meeting(), key.to_owned(), value.map(<[u8]>::to_vec));
        let mut frames = Frames::new(MAX_REQUEST);
        frames.queue(wire::encode(&Request::Note { meeting, key, value }));
        loop {
            let frame = frames.flush(&socket).and_then(|_| frames.receive(&socket));
            match frame.and_then(|frame| frame.map(|frame| wire::decode(&frame)).transpose()) {
                Ok(Some(Reply::Note(value))) => return Ok(value),
                Ok(Some(Reply::Failed(error))) => return Err(error),
                Ok(_) => waiter.wait(&mut [PollFd::new(&socket, frames.interest())], Duration::MAX, MAKER)?,
                Err(cause) => return Err(error!(RankLost, "{MAKER} is gone: {cause}")),
            }
        }
    }
}
