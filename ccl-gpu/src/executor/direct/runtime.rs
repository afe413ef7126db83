//! Loading programs and launching them: what every kind of call on a device needs.

use super::control::{self, Control, Status, Word};
use super::pool::{Block, Pool};
use crate::executor::call::CallerQueue;
use crate::kernel::{Arithmetic, Combine, Format};
use crate::program::{Area, Arguments, Launch, Operand, Program, Step, flags};
use crate::streams::StreamOp;
use crate::{KernelDevice, Memory, MemoryKind, Place, Queue, RawQueue, Streams};
use ccl_core::kernel::Form;
use ccl_core::sync::Mutex;
use ccl_core::{Error, ErrorExt, Result, error};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What the host writes to the device at a time.
const STAGING_BYTES: usize = 64 << 10;

/// More launches than this for one call would cost more than the waiting that they save.
const MAX_LAUNCHES: usize = 128;

/// A program in pinned memory. The device's twin of its block takes a copy of it, and then its cursors.
pub struct Loaded {
    block: Block,
    id: u64,
    words: usize,
    blocks: usize,
    threads: usize,
    flags: u64,
    pub rounds: usize,
}

pub struct Runtime {
    pub control: Arc<Control>,
    pub pool: Pool,
    /// For setting up, and never in a call's way.
    own_queue: Mutex<Box<dyn Queue>>,
    pub staging: Box<dyn Memory>,
    /// It starts at random, so that what fresh device memory holds is no program's id.
    last_id: AtomicU64,
    pub streams: Option<Arc<dyn Streams>>,
    pub device: Arc<dyn KernelDevice>,
}

pub fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    let fill = || rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(fill).map_err(Error::system("get random bytes"))?;
    Ok(u64::from_ne_bytes(bytes))
}

impl Runtime {
    pub fn new(device: Arc<dyn KernelDevice>) -> Result<Self> {
        let runtime = Self {
            control: Control::new(&*device)?,
            pool: Pool::default(),
            own_queue: Mutex::new(device.queue()?),
            staging: device.allocate(MemoryKind::Pinned, STAGING_BYTES)?,
            last_id: AtomicU64::new(random()? >> 1),
            streams: device.clone().streams(),
            device,
        };
        runtime.clear(runtime.control.on_device.place(), control::DEVICE_BYTES)?;
        Ok(runtime)
    }

    /// Writes zeros to device memory of ours, and waits for that.
    pub fn clear(&self, place: Place, bytes: usize) -> Result<()> {
        let (mut queue, zeros) = (self.own_queue.lock(), self.staging.place());
        // SAFETY: the staging memory is ours while the queue is locked, and the caller has that many bytes.
        unsafe {
            (zeros.address() as *mut u8).write_bytes(0, STAGING_BYTES);
            for offset in (0..bytes).step_by(STAGING_BYTES) {
                let (to, bytes) = (place.at(offset), STAGING_BYTES.min(bytes - offset));
                match &self.streams {
                    Some(streams) => streams.upload(queue.raw(), zeros, to, bytes)?,
                    None => queue.copy(zeros, to, bytes)?,
                }
            }
        }
        queue.finish()
    }

    pub fn load(&self, program: &Program) -> Result<Arc<Loaded>> {
        let (words, blocks) = (program.encode()?, program.blocks());
        let block = self.pool.take(&*self.device, words.len() + blocks * program.sequences.len())?;
        block.words().iter().zip(&words).for_each(|(place, &word)| place.store(word, Relaxed));
        Ok(Arc::new(Loaded {
            block,
            id: self.last_id.fetch_add(1, Relaxed) + 1,
            words: words.len(),
            blocks,
            threads: program.threads(words.len()),
            flags: program.flags,
            rounds: program.rounds(),
        }))
    }

    /// A launch that has yet to be given its buffers and flags.
    pub fn launch_of(&self, loaded: &Loaded, arithmetic: Arithmetic, status: &Status, number: u64) -> Launch {
        let arguments = Arguments {
            program: loaded.block.pinned,
            mirror: loaded.block.on_device,
            words: loaded.words as u64,
            id: loaded.id,
            cursors: loaded.block.on_device + 8 * loaded.words as u64,
            arithmetic: arithmetic.word(),
            status: status.address(Word::Finished),
            counter: status.counter(),
            number,
            host: self.control.place().address(),
            poisoned: self.control.on_device.place().address(),
            flags: loaded.flags,
            ..Arguments::default()
        };
        Launch { format: arithmetic.format(), blocks: loaded.blocks, threads: loaded.threads, arguments }
    }

    /// The queue as a stream, if it is one.
    pub fn stream(&self, queue: &CallerQueue) -> Option<(&dyn Streams, RawQueue)> {
        match queue {
            CallerQueue::Raw(queue) => Some((self.streams.as_deref()?, *queue)),
            CallerQueue::Foreign(_) => None,
        }
    }

    /// # Safety
    /// Here and below, the device owns the queue, and the launch's memory is valid until it has run.
    pub unsafe fn is_capturing(&self, queue: &CallerQueue) -> Result<bool> {
        match queue {
            CallerQueue::Foreign(queue) => Ok(queue.is_recording()),
            // SAFETY: by the caller's promise.
            _ => self
                .stream(queue)
                .map_or(Ok(false), |(streams, queue)| unsafe { streams.is_capturing(queue) }),
        }
    }

    pub unsafe fn submit(&self, queue: &CallerQueue, launch: &Launch) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe {
            match queue {
                CallerQueue::Raw(queue) => self.device.launch(*queue, launch),
                CallerQueue::Foreign(queue) => {
                    queue.launch(self.device.native_kernel(launch.format)?, launch)
                }
            }
        }
    }

    /// Submits a call whose kernel leaves wherever it would wait, `suspensions` times at most. The stream then
    /// waits for the doorbell, and launches it again. The last launch does wait, so any count is right.
    pub unsafe fn submit_suspending(
        &self,
        queue: &CallerQueue,
        mut launch: Launch,
        suspensions: usize,
        doorbell: u64,
    ) -> Result<()> {
        let (launches, given) = (MAX_LAUNCHES.min(suspensions + 1), launch.arguments.flags);
        let wait_and_clear =
            [StreamOp::Wait { word: doorbell, value: 1 }, StreamOp::WriteLow { word: doorbell, value: 0 }];
        launch.arguments.doorbell = doorbell;
        for index in 0..launches {
            launch.arguments.flags =
                if index == 0 { given } else { given & !flags::ANNOUNCES | flags::RESUMES };
            if index + 1 < launches {
                launch.arguments.flags |= flags::SUSPENDS;
            }
            // SAFETY: by the caller's promise, and the doorbell is ours.
            unsafe {
                if let Some((streams, stream)) = self.stream(queue) {
                    streams.enqueue(stream, &wait_and_clear[usize::from(index == 0)..])?;
                }
                self.submit(queue, &launch)?;
            }
        }
        Ok(())
    }

    /// Has the queue wait until the call of this number has left the device.
    pub unsafe fn await_call(&self, queue: &CallerQueue, status: &Status, number: u64) -> Result<()> {
        let word = status.address(Word::Finished);
        if let Some((streams, stream)) = self.stream(queue) {
            // SAFETY: by the caller's promise.
            return unsafe { streams.enqueue(stream, &[StreamOp::Wait { word, value: number }]) };
        }
        let arguments = Arguments {
            after: word,
            number,
            host: self.control.place().address(),
            poisoned: self.control.on_device.place().address(),
            ..Arguments::default()
        };
        // SAFETY: by the caller's promise.
        unsafe { self.submit(queue, &Launch { format: Format::Bytes, blocks: 1, threads: 1, arguments }) }
    }

    /// Runs one step on our own queue, and waits for it.
    ///
    /// # Safety
    /// Its operands are valid.
    pub unsafe fn combine(&self, combine: &Combine) -> Result<()> {
        let operand = |place: Place, form| Operand {
            is_partial: form == Form::Partial,
            ..Operand::new(Area::Buffer(place.address()), 0)
        };
        let sources = combine.sources.iter().map(|source| operand(source.place, source.form)).collect();
        let targets = combine.targets.iter().map(|&target| operand(target, combine.result)).collect();
        let step = Step {
            is_copy: combine.arithmetic == Arithmetic::COPY,
            is_final: combine.result != Form::Partial,
            ..Step::copy(sources, targets, combine.bytes())
        };
        let loaded = self.load(&Program { sequences: vec![vec![step]], ..Program::default() })?;
        let status = self.control.take_status().ok_or_else(|| error!(Device, "too many calls are queued"))?;
        let mut launch = self.launch_of(&loaded, combine.arithmetic, &status, self.control.next_number());
        launch.arguments.factor = combine.factor;
        let mut queue = self.own_queue.lock();
        // SAFETY: the queue is ours, and the wait outlasts the launch.
        let launched = unsafe { self.device.launch(queue.raw(), &launch) };
        queue.finish().and(launched)
    }
}
