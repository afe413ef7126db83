//! Which data connections are worth reading, and waking a rank that sleeps when one becomes so.

use super::ConnectionManager;
use crate::socket::{Stream, Uninherited};
use ccl_core::{Error, ErrorExt, Result};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::{io, mem::MaybeUninit, sync::Arc};

/// So many connections are simply read at every poll. Being in an epoll set slows each packet's arrival.
const MAX_UNWATCHED: usize = 4;

pub struct Readiness {
    /// Each with its key.
    unwatched: Vec<(usize, Arc<Stream>)>,
    /// The set of all other connections, and how many they are.
    watched: Arc<Uninherited>,
    watched_count: usize,
    ready: Vec<usize>,
    /// A set that the control thread sleeps on. It has members only while a rank sleeps too.
    wakeup: Arc<Uninherited>,
    armed: Vec<Arc<Stream>>,
}

impl Readiness {
    pub fn new(manager: &ConnectionManager) -> Result<Self> {
        let new_set = || {
            let set = Uninherited::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
            set.map(Arc::new).map_err(Error::system("make an epoll set"))
        };
        let (watched, wakeup) = (new_set()?, new_set()?);
        manager.add_wakeup(wakeup.clone());
        Ok(Self {
            unwatched: Vec::new(),
            watched,
            watched_count: 0,
            ready: Vec::new(),
            wakeup,
            armed: Vec::new(),
        })
    }

    /// `is_urgent` says whether the connection carries short messages.
    pub fn add(&mut self, key: usize, socket: &Arc<Stream>, is_urgent: bool) -> io::Result<()> {
        if is_urgent && self.unwatched.len() < MAX_UNWATCHED {
            self.unwatched.push((key, socket.clone()));
        } else {
            epoll::add(&self.watched, socket, EventData::new_u64(key as u64), EventFlags::IN)?;
            self.watched_count += 1;
        }
        Ok(())
    }

    pub fn remove(&mut self, key: usize, socket: &Stream) {
        self.unwatched.retain(|(other, _)| *other != key);
        self.watched_count -= usize::from(epoll::delete(&self.watched, socket).is_ok());
    }

    /// Finds the connections to read, which [`next`](Self::next) then gives.
    pub fn poll(&mut self) -> Result<()> {
        self.ready.extend(self.unwatched.iter().map(|&(key, _)| key));
        if self.watched_count > 0 {
            let mut room = [MaybeUninit::uninit(); 64];
            match epoll::wait(&self.watched, &mut room, Some(&Timespec::default())) {
                Ok((events, _)) => self.ready.extend(events.iter().map(|event| event.data.u64() as usize)),
                Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(Error::system("poll the connections")(cause)),
            }
        }
        Ok(())
    }

    pub fn next(&mut self) -> Option<usize> {
        self.ready.pop()
    }

    /// Has the control thread woken once a connection can be read, or one of `blocked` written.
    pub fn arm(&mut self, blocked: impl Iterator<Item = Arc<Stream>>) -> bool {
        let readable = self.unwatched.iter().map(|(_, socket)| socket).cloned();
        let mut wanted: Vec<_> = readable.map(|socket| (socket, EventFlags::IN)).collect();
        for socket in blocked {
            match wanted.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &socket)) {
                Some((_, flags)) => *flags |= EventFlags::OUT,
                None => wanted.push((socket, EventFlags::OUT)),
            }
        }
        if epoll::add(&self.wakeup, &self.watched, EventData::new_u64(0), EventFlags::IN).is_err() {
            return false;
        }
        for (socket, flags) in wanted {
            if epoll::add(&self.wakeup, &socket, EventData::new_u64(0), flags).is_err() {
                self.disarm();
                return false;
            }
            self.armed.push(socket);
        }
        true
    }

    pub fn disarm(&mut self) {
        let _ = epoll::delete(&self.wakeup, &self.watched);
        self.armed.drain(..).for_each(|socket| _ = epoll::delete(&self.wakeup, &socket));
    }
}
