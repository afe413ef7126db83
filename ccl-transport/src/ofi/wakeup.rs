//! Waking a rank that sleeps, once a completion queue has something for it.

use crate::socket::Uninherited;
use ccl_core::{Error, ErrorExt, Result};
use rustix::event::epoll::{self, EventData, EventFlags};
use std::{
    os::fd::{BorrowedFd, RawFd},
    sync::Arc,
};

pub struct Wakeup {
    /// An epoll set that the control thread sleeps on. It has members only while a rank sleeps too.
    pub set: Arc<Uninherited>,
    armed: Vec<RawFd>,
}

impl Wakeup {
    pub fn new() -> Result<Self> {
        let set = Uninherited::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        Ok(Self { set: Arc::new(set.map_err(Error::system("make an epoll set"))?), armed: Vec::new() })
    }

    /// `queues` are the descriptors of open completion queues.
    pub fn arm(&mut self, queues: Vec<RawFd>) -> bool {
        for queue in queues {
            // SAFETY: the queue is open.
            let descriptor = unsafe { BorrowedFd::borrow_raw(queue) };
            if epoll::add(&self.set, descriptor, EventData::new_u64(0), EventFlags::IN).is_err() {
                self.disarm();
                return false;
            }
            self.armed.push(queue);
        }
        true
    }

    pub fn disarm(&mut self) {
        for queue in self.armed.drain(..) {
            // SAFETY: the number only names an entry of our set. If its queue has closed, there is none.
            let _ = epoll::delete(&self.set, unsafe { BorrowedFd::borrow_raw(queue) });
        }
    }
}
