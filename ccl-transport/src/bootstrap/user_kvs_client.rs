//! Setting and getting the values that a unique id's root keeps.

use super::{
    UniqueId,
    connect::Waiter,
    wire::{self, MAX_BYTES, MAX_REQUEST, Reply, Request},
};
use crate::socket::{self, Frames};
use ccl_core::{Deadline, Result, Settings, error};
use rustix::event::PollFd;
use std::time::Duration;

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
        let mut on_wait = |_: &[usize]| match settings.timeout {
            Some(limit) if deadline.has_expired() => {
                Err(error!(Timeout, "{MAKER} did not answer in {limit:?}"))
            }
            _ => Ok(()),
        };
        let mut waiter = Waiter::new(settings, 0, 1, &mut on_wait);
        let socket =
            self.connect(socket::Credential::for_key(self.key(), settings), None, &mut waiter)?.socket;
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
