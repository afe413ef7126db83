//! The thread that runs commands: late, and in the least convenient order that the specification allows.
//!
//! Commands of a ring *start* in order, each once its events are signalled. Started ones finish in any
//! order, unless the list is in-order or a barrier lies between them. A kernel may wait, so each has a thread.

use crate::{NOT_READY, abi::*, event::Flag, kernel::Launch, lock, memory::Operand, topology::Place};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ptr,
    sync::{
        Arc, Condvar, LazyLock, Mutex, Once,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

#[derive(Clone)]
pub enum Work {
    /// Only waits or signals.
    Nothing,
    /// Starts when all earlier commands of its list have finished.
    Barrier,
    Copy {
        to: Operand,
        from: Operand,
        size: usize,
    },
    Fill {
        to: Operand,
        pattern: Vec<u8>,
        size: usize,
    },
    Timestamp(Operand),
    Launch(Launch),
    Reset(Arc<Flag>),
}

#[derive(Clone)]
pub struct Command {
    pub work: Work,
    pub waits: Vec<Arc<Flag>>,
    pub signal: Option<Arc<Flag>>,
}

/// Either a list's own ring, or one that all lists with the same ordinal, index and priority share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Ring {
    Own(usize),
    /// An engine runs its ring of low priority only while the other is empty.
    Shared {
        place: Place,
        ordinal: u32,
        index: u32,
        is_low: bool,
    },
}

/// How far a list has come.
#[derive(Default)]
pub struct Progress {
    pub unfinished: AtomicUsize,
    running: AtomicUsize,
}

pub struct Submitted {
    pub command: Command,
    /// Given on submission.
    pub number: u64,
    pub in_order: bool,
    pub list: Arc<Progress>,
    /// The recorded list that the command comes from.
    pub recording: Option<Arc<Progress>>,
}

#[derive(Default)]
struct State {
    rings: HashMap<Ring, VecDeque<Submitted>>,
    started: Vec<Submitted>,
    last_number: u64,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
/// By number, whether each is a kernel that may use all memory.
static UNFINISHED: Mutex<BTreeMap<u64, bool>> = Mutex::new(BTreeMap::new());
static WORK: Condvar = Condvar::new();
static FINISHED: Condvar = Condvar::new();

impl Submitted {
    fn lists(&self) -> impl Iterator<Item = &Arc<Progress>> {
        [&self.list].into_iter().chain(&self.recording)
    }

    fn can_start(&self) -> bool {
        let follows_all = self.in_order || matches!(self.command.work, Work::Barrier);
        self.command.waits.iter().all(|flag| flag.raised.load(SeqCst))
            && !(follows_all && self.list.running.load(SeqCst) > 0)
    }

    fn run(&self) {
        let held = &mut Vec::new();
        match &self.command.work {
            Work::Nothing | Work::Barrier => {}
            Work::Copy { to, from, size } => {
                let (to, from) = (to.resolve(held), from.resolve(held));
                if (to as usize).abs_diff(from as usize) < *size {
                    misuse!("a copy of {size} bytes overlaps itself");
                }
                // SAFETY: allocations were checked for size; for ordinary memory the program answers.
                unsafe { ptr::copy_nonoverlapping(from, to, *size) }
            }
            Work::Fill { to, pattern, size } => {
                // SAFETY: as for a copy.
                let bytes = unsafe { std::slice::from_raw_parts_mut(to.resolve(held), *size) };
                bytes.iter_mut().zip(pattern.iter().cycle()).for_each(|(byte, value)| *byte = *value);
            }
            // SAFETY: as for a copy; the specification asks for an aligned address.
            Work::Timestamp(to) => unsafe {
                to.resolve(held).cast::<u64>().write(crate::properties::ticks())
            },
            Work::Launch(launch) => launch.run(held),
            Work::Reset(flag) => flag.raised.store(false, SeqCst),
        }
    }

    fn finish(self) {
        lock(&UNFINISHED).remove(&self.number);
        self.list.running.fetch_sub(1, SeqCst);
        self.lists().for_each(|list| _ = list.unfinished.fetch_sub(1, SeqCst));
        if let Some(flag) = &self.command.signal {
            flag.users.fetch_sub(1, SeqCst);
            flag.raised.store(true, SeqCst);
        }
        FINISHED.notify_all();
    }
}

impl State {
    /// Starts all that can start, and says whether anything is running.
    fn start(&mut self) -> bool {
        let starved: Vec<_> = self.rings.keys().copied().filter(|&ring| self.is_starved(ring)).collect();
        self.rings.retain(|name, ring| {
            while !starved.contains(name) && ring.front().is_some_and(Submitted::can_start) {
                let next = ring.pop_front().unwrap();
                next.command.waits.iter().for_each(|flag| _ = flag.users.fetch_sub(1, SeqCst));
                next.list.running.fetch_add(1, SeqCst);
                if let Work::Barrier = next.command.work {
                    next.finish();
                } else {
                    self.started.push(next);
                }
            }
            !ring.is_empty()
        });
        !self.started.is_empty()
    }

    fn is_starved(&self, ring: Ring) -> bool {
        let Ring::Shared { place, ordinal, index, is_low: true } = ring else { return false };
        self.rings.contains_key(&Ring::Shared { place, ordinal, index, is_low: false })
    }

    fn can_go_on(&self) -> bool {
        !self.started.is_empty()
            || self
                .rings
                .iter()
                .any(|(&name, ring)| !self.is_starved(name) && ring.front().is_some_and(Submitted::can_start))
    }
}

fn serve() {
    let mut random = SmallRng::seed_from_u64(std::process::id().into());
    loop {
        drop(WORK.wait_while(lock(&STATE), |state| !state.can_go_on()));
        // The pause lets commands gather to be reordered, and lets a host that does not wait run ahead.
        thread::sleep(Duration::from_micros(random.random_range(0..200)));
        let mut state = lock(&STATE);
        while state.start() {
            let count = state.started.len();
            let index = if random.random() { count - 1 } else { random.random_range(0..count) };
            let next = state.started.remove(index);
            if let Work::Launch(_) = next.command.work {
                thread::spawn(move || {
                    next.run();
                    let _state = lock(&STATE);
                    next.finish();
                    WORK.notify_one();
                });
                continue;
            }
            drop(state);
            next.run();
            state = lock(&STATE);
            next.finish();
        }
    }
}

pub fn submit(ring: Ring, mut next: Submitted) {
    static THREAD: Once = Once::new();
    THREAD.call_once(|| drop(thread::spawn(serve)));
    next.lists().for_each(|list| _ = list.unfinished.fetch_add(1, SeqCst));
    next.command
        .waits
        .iter()
        .chain(&next.command.signal)
        .for_each(|flag| _ = flag.users.fetch_add(1, SeqCst));
    let mut state = lock(&STATE);
    state.last_number += 1;
    next.number = state.last_number;
    lock(&UNFINISHED)
        .insert(next.number, matches!(&next.command.work, Work::Launch(launch) if launch.is_indirect));
    state.rings.entry(ring).or_default().push_back(next);
    WORK.notify_one();
}

/// Waits for what has been submitted so far: for all of it, or for the kernels with indirect access.
pub fn wait_for_submitted(only_indirect: bool) {
    let last = lock(&STATE).last_number;
    wait(u64::MAX, || {
        lock(&UNFINISHED).range(..=last).all(|(_, &is_indirect)| only_indirect && !is_indirect)
    });
}

/// Tells the engine and all waiters that the host signalled an event.
pub fn wake() {
    let _state = lock(&STATE);
    WORK.notify_one();
    FINISHED.notify_all();
}

pub fn wait(nanoseconds: u64, done: impl Fn() -> bool) -> Status {
    if nanoseconds > 0 {
        drop(FINISHED.wait_timeout_while(lock(&STATE), Duration::from_nanos(nanoseconds), |_| !done()));
    }
    if done() { SUCCESS } else { NOT_READY }
}
