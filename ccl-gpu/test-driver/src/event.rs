//! Events: ordinary ones, which keep their state until reset, and the counter-based ones that SYCL uses,
//! which stand for the last command that was told to signal them.

use crate::{
    Out,
    abi::*,
    engine, give, lock,
    topology::{Context, Device},
};
use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

const COUNTER_BASED_POOL_STYPE: u32 = 0x2_0014;

pub struct Pool {
    context: Context,
    desc: EventPoolDesc,
    counter_based: bool,
    taken: Arc<Mutex<HashSet<u32>>>,
}

#[derive(Default)]
pub struct Flag {
    pub raised: AtomicBool,
    /// How many submitted commands have yet to wait for this flag or to change it.
    pub users: AtomicUsize,
}

pub struct Event {
    pub context: Context,
    counter_based: bool,
    host_visible: bool,
    flag: Mutex<Arc<Flag>>,
    slot: Option<(Arc<Mutex<HashSet<u32>>>, u32)>,
}

impl Event {
    fn new(context: Context, counter_based: bool) -> Box<Self> {
        let flag = Mutex::new(Arc::new(Flag { raised: counter_based.into(), ..Flag::default() }));
        Box::new(Self { context, counter_based, host_visible: true, flag, slot: None })
    }

    pub fn flag(&self) -> Arc<Flag> {
        lock(&self.flag).clone()
    }

    /// The flag that a new command is to raise.
    pub fn next_flag(&self) -> Arc<Flag> {
        if self.counter_based {
            *lock(&self.flag) = Arc::default();
        }
        self.flag()
    }

    fn require_unused(&self, action: &str) {
        if !self.counter_based && self.flag().users.load(SeqCst) > 0 {
            misuse!("an event was {action} while a command still has to wait for it or signal it");
        }
    }
}

pub extern "C" fn create_pool(
    context: &Context,
    desc: &EventPoolDesc,
    _: u32,
    _: usize,
    out: Out<Box<Pool>>,
) -> Status {
    let counter_based = desc.header.has_extension(COUNTER_BASED_POOL_STYPE);
    give(out, Box::new(Pool { context: *context, desc: *desc, counter_based, taken: Arc::default() }))
}

pub extern "C" fn create(pool: &Pool, desc: &EventDesc, out: Out<Box<Event>>) -> Status {
    if desc.index >= pool.desc.count || !lock(&pool.taken).insert(desc.index) {
        misuse!("index {} of an event pool of {} is not free", desc.index, pool.desc.count);
    }
    let mut event = Event::new(pool.context, pool.counter_based);
    event.host_visible = pool.desc.flags & POOL_HOST_VISIBLE != 0;
    event.slot = Some((pool.taken.clone(), desc.index));
    give(out, event)
}

pub extern "C" fn create_counter_based(
    context: &Context,
    _: &Device,
    _: &Header,
    out: Out<Box<Event>>,
) -> Status {
    give(out, Event::new(*context, true))
}

pub extern "C" fn destroy(event: Box<Event>) -> Status {
    event.require_unused("destroyed");
    if let Some((taken, index)) = &event.slot {
        lock(taken).remove(index);
    }
    SUCCESS
}

pub extern "C" fn signal(event: &Event) -> Status {
    if event.counter_based {
        return INVALID_ARGUMENT;
    }
    event.flag().raised.store(true, SeqCst);
    engine::wake();
    SUCCESS
}

pub extern "C" fn reset(event: &Event) -> Status {
    if event.counter_based {
        return INVALID_ARGUMENT;
    }
    event.require_unused("reset");
    event.flag().raised.store(false, SeqCst);
    SUCCESS
}

pub extern "C" fn synchronize(event: &Event, nanoseconds: u64) -> Status {
    if !event.host_visible {
        misuse!("the host asked for an event whose pool is not host-visible");
    }
    let flag = event.flag();
    engine::wait(nanoseconds, || flag.raised.load(SeqCst))
}

/// SYCL's first adapter polls events that the host need never see, so here it never does.
pub extern "C" fn query(event: &Event) -> Status {
    if event.host_visible { synchronize(event, 0) } else { crate::NOT_READY }
}
