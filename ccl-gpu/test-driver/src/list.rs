//! Immediate and recorded command lists.

use crate::{
    Array, Out,
    abi::*,
    engine::{self, Command, Progress, Ring, Submitted, Work},
    event::Event,
    give,
    kernel::Kernel,
    memory::Operand,
    properties::QUEUE_GROUPS,
    topology::{Context, Device},
};
use std::sync::{Arc, Mutex, MutexGuard, atomic::Ordering::SeqCst};

const QUEUE_IN_ORDER: u32 = 1 << 1;
const LIST_IN_ORDER: u32 = 1 << 3;
const MODE_SYNCHRONOUS: u32 = 1;
const PRIORITY_LOW: u32 = 1;

structures! {
    ListDesc = 0xf { ordinal: u32, flags: u32 }
}

#[derive(Default)]
struct Recording {
    commands: Vec<Command>,
    closed: bool,
}

pub struct List {
    context: Context,
    context_handle: usize,
    device: &'static Device,
    ordinal: u32,
    in_order: bool,
    synchronous: bool,
    /// Absent for a recorded list.
    ring: Option<Ring>,
    progress: Arc<Progress>,
    recording: Mutex<Recording>,
}

type Events<'a> = Array<&'a Event>;

impl List {
    fn new(context: &Context, device: &'static Device, ordinal: u32, in_order: bool) -> Box<Self> {
        Box::new(Self {
            context: *context,
            context_handle: std::ptr::from_ref(context) as usize,
            device,
            ordinal,
            in_order,
            synchronous: false,
            ring: None,
            progress: Arc::default(),
            recording: Mutex::default(),
        })
    }

    fn exclusive(&self) -> MutexGuard<'_, Recording> {
        self.recording.try_lock().unwrap_or_else(|_| misuse!("two threads use one command list at once"))
    }

    fn require_idle(&self, action: &str) {
        if self.progress.unfinished.load(SeqCst) > 0 {
            misuse!("a command list was {action} while its commands are unfinished");
        }
    }

    fn operand(&self, address: usize, size: usize) -> Operand {
        Operand::new(address, size, self.context, self.device.place)
    }

    fn submit(&self, ring: Ring, command: Command, recorded: Option<&List>) {
        let submitted = Submitted {
            command,
            number: 0,
            in_order: recorded.unwrap_or(self).in_order,
            list: self.progress.clone(),
            recording: recorded.map(|list| list.progress.clone()),
        };
        engine::submit(ring, submitted);
    }

    fn append(&self, work: Work, signal: Option<&Event>, waits: &[&Event]) -> Status {
        let mut recording = self.exclusive();
        waits.iter().chain(&signal).for_each(|event| self.context.require(event.context, "an event"));
        let waits = waits.iter().map(|event| event.flag()).collect();
        let command = Command { work, waits, signal: signal.map(Event::next_flag) };
        match self.ring {
            Some(ring) => self.submit(ring, command, None),
            None if recording.closed => misuse!("a command was appended to a closed list"),
            None => recording.commands.push(command),
        }
        if self.synchronous { synchronize(self, u64::MAX) } else { SUCCESS }
    }
}

pub extern "C" fn create(
    context: &Context,
    device: &'static Device,
    desc: &ListDesc,
    out: Out<Box<List>>,
) -> Status {
    give(out, List::new(context, device, desc.ordinal, desc.flags & LIST_IN_ORDER != 0))
}

pub extern "C" fn create_immediate(
    context: &Context,
    device: &'static Device,
    desc: &QueueDesc,
    out: Out<Box<List>>,
) -> Status {
    if QUEUE_GROUPS.get(desc.ordinal as usize).is_none_or(|group| desc.index >= group.1) {
        return INVALID_ARGUMENT;
    }
    let mut list = List::new(context, device, desc.ordinal, desc.flags & QUEUE_IN_ORDER != 0);
    list.synchronous = desc.mode == MODE_SYNCHRONOUS;
    // As in Intel's driver, priorities mean nothing to copy engines, or on a composite card.
    let is_low = desc.ordinal == 0 && device.place.tile.is_some() && desc.priority == PRIORITY_LOW;
    list.ring = Some(match crate::setting_is("ZE_TEST_DRIVER_RINGS", "own") {
        true => Ring::Own(Arc::as_ptr(&list.progress) as usize),
        false => Ring::Shared { place: device.place, ordinal: desc.ordinal, index: desc.index, is_low },
    });
    give(out, list)
}

pub extern "C" fn destroy(list: Box<List>) -> Status {
    list.require_idle("destroyed");
    SUCCESS
}

pub extern "C" fn close(list: &List) -> Status {
    list.exclusive().closed = true;
    SUCCESS
}

pub extern "C" fn reset(list: &List) -> Status {
    list.require_idle("reset");
    *list.exclusive() = Recording::default();
    SUCCESS
}

pub extern "C" fn synchronize(list: &List, nanoseconds: u64) -> Status {
    engine::wait(nanoseconds, || list.progress.unfinished.load(SeqCst) == 0)
}

pub extern "C" fn device(list: &List, out: Out<&Device>) -> Status {
    give(out, list.device)
}

pub extern "C" fn context(list: &List, out: Out<usize>) -> Status {
    give(out, list.context_handle)
}

pub extern "C" fn ordinal(list: &List, out: Out<u32>) -> Status {
    give(out, list.ordinal)
}

pub extern "C" fn is_immediate(list: &List, out: Out<u8>) -> Status {
    give(out, list.ring.is_some().into())
}

pub extern "C" fn barrier(list: &List, signal: Option<&Event>, count: u32, waits: Events) -> Status {
    // A barrier that names events waits for those alone.
    let work = if count == 0 { Work::Barrier } else { Work::Nothing };
    list.append(work, signal, waits.items(count as usize))
}

pub extern "C" fn copy(
    list: &List,
    to: usize,
    from: usize,
    size: usize,
    signal: Option<&Event>,
    count: u32,
    waits: Events,
) -> Status {
    let work = Work::Copy { to: list.operand(to, size), from: list.operand(from, size), size };
    list.append(work, signal, waits.items(count as usize))
}

pub extern "C" fn fill(
    list: &List,
    to: usize,
    pattern: Array<u8>,
    pattern_size: usize,
    size: usize,
    signal: Option<&Event>,
    count: u32,
    waits: Events,
) -> Status {
    let work = Work::Fill { to: list.operand(to, size), pattern: pattern.items(pattern_size).to_vec(), size };
    list.append(work, signal, waits.items(count as usize))
}

pub extern "C" fn timestamp(
    list: &List,
    to: usize,
    signal: Option<&Event>,
    count: u32,
    waits: Events,
) -> Status {
    list.append(Work::Timestamp(list.operand(to, 8)), signal, waits.items(count as usize))
}

pub extern "C" fn signal(list: &List, event: &Event) -> Status {
    list.append(Work::Nothing, Some(event), &[])
}

pub extern "C" fn wait(list: &List, count: u32, waits: Events) -> Status {
    list.append(Work::Nothing, None, waits.items(count as usize))
}

pub extern "C" fn reset_event(list: &List, event: &Event) -> Status {
    list.append(Work::Reset(event.flag()), None, &[])
}

pub extern "C" fn launch(
    list: &List,
    kernel: &Kernel,
    groups: &[u32; 3],
    signal: Option<&Event>,
    count: u32,
    waits: Events,
) -> Status {
    if QUEUE_GROUPS[list.ordinal as usize].0 & GROUP_COMPUTE == 0 {
        misuse!("a kernel was appended to a list of a copy engine");
    }
    let work = Work::Launch(kernel.launch(list.context, list.device.place, *groups));
    list.append(work, signal, waits.items(count as usize))
}

pub extern "C" fn replay(
    list: &List,
    lists: u32,
    recorded: Array<&List>,
    signal: Option<&Event>,
    count: u32,
    waits: Events,
) -> Status {
    let Some(ring) = list.ring else { return INVALID_ARGUMENT };
    wait(list, count, waits);
    for recorded in recorded.items(lists as usize) {
        list.context.require(recorded.context, "a recorded list");
        recorded.require_idle("replayed");
        let recording = recorded.exclusive();
        if !recording.closed || recorded.ordinal != list.ordinal || recorded.device.place != list.device.place
        {
            misuse!("a replayed list is open, or is for another device or queue group");
        }
        recording.commands.iter().for_each(|command| list.submit(ring, command.clone(), Some(recorded)));
    }
    signal.map_or(SUCCESS, |event| list.append(Work::Barrier, Some(event), &[]))
}
