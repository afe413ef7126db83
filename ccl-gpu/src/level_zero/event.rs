//! Host-visible events, made in pools and used again.

use super::{
    abi::*,
    api::{Owned, Raw, api, check},
};
use ccl_core::Result;
use parking_lot::Mutex;
use std::{ptr, sync::Arc};

const POOL_SIZE: u32 = 64;

#[derive(Default)]
struct Stock {
    free: Vec<Raw>,
    // Dropped in this order: a pool outlives its events.
    events: Vec<Owned>,
    pools: Vec<Owned>,
}

/// The events of one context.
pub struct Events {
    context: Raw,
    stock: Arc<Mutex<Stock>>,
}

/// An event. Dropping it resets it, so no command may still have to wait for it or signal it.
pub struct Event {
    pub raw: Raw,
    stock: Arc<Mutex<Stock>>,
}

impl Events {
    pub fn new(context: Raw) -> Self {
        Self { context, stock: Arc::default() }
    }

    /// An event that is not signalled.
    pub fn take(&self) -> Result<Event> {
        let mut stock = self.stock.lock();
        let raw = match stock.free.pop() {
            Some(raw) => raw,
            None => self.create(&mut stock)?,
        };
        Ok(Event { raw, stock: self.stock.clone() })
    }

    fn create(&self, stock: &mut Stock) -> Result<Raw> {
        let count = stock.events.len() as u32;
        let (pool, index) = ((count / POOL_SIZE) as usize, count % POOL_SIZE);
        if pool == stock.pools.len() {
            let desc = EventPoolDesc { flags: POOL_HOST_VISIBLE, count: POOL_SIZE, ..Default::default() };
            // SAFETY: the context is alive. Naming no device makes the pool visible to all of them.
            stock.pools.push(unsafe {
                Owned::new(api()?.zeEventPoolDestroy, |out| {
                    call!(zeEventPoolCreate(self.context, &desc, 0, ptr::null(), out))
                })
            }?);
        }
        // Host scope flushes and invalidates caches as far as the host and other devices.
        let desc = EventDesc { index, signal: SCOPE_HOST, wait: SCOPE_HOST, ..Default::default() };
        // SAFETY: the index is within the pool, and unused.
        let event = unsafe {
            Owned::new(api()?.zeEventDestroy, |out| call!(zeEventCreate(stock.pools[pool].raw, &desc, out)))
        }?;
        let raw = event.raw;
        stock.events.push(event);
        Ok(raw)
    }
}

impl Event {
    /// Whether the event is signalled, after waiting at most that long.
    pub fn wait(&self, nanoseconds: u64) -> Result<bool> {
        // SAFETY: the event is alive and host-visible.
        match unsafe { status!(zeEventHostSynchronize(self.raw, nanoseconds)) } {
            NOT_READY => Ok(false),
            status => check("zeEventHostSynchronize", status).map(|()| true),
        }
    }

    pub fn is_signalled(&self) -> Result<bool> {
        self.wait(0)
    }

    pub fn signal(&self) -> Result<()> {
        // SAFETY: the event is alive and host-visible.
        unsafe { call!(zeEventHostSignal(self.raw)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and no command refers to it any more.
        if unsafe { status!(zeEventHostReset(self.raw)) } == SUCCESS {
            self.stock.lock().free.push(self.raw);
        }
    }
}
