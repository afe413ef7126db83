//! One rank's file, which all its communicators and ranges share.

use super::format::{self, EXTENSION, MAX_RECORD, Record, SHAPES};
use super::{clock, file::TraceFile};
use crate::sync::{Mutex, MutexGuard};
use crate::{fork::PerProcess, log, membership::Identity, signature::Signature, thread};
use rustix::time::ClockId;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::{cell::Cell, fs, io, time::Duration};

/// How often a file that is not mapped is written to.
const FLUSH_EVERY: Duration = Duration::from_millis(20);

static RECORDERS: PerProcess<Mutex<Vec<Arc<Recorder>>>> = PerProcess::new();

static MADE: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The serial number of the recorder of this thread's last call.
    static LAST_USED: Cell<u64> = const { Cell::new(0) };
}

pub struct Recorder {
    serial: u64,
    folder: PathBuf,
    /// Tells apart ranks that are threads of one process.
    thread_rank: usize,
    writer: Mutex<Writer>,
}

pub struct Writer {
    /// `None` once it could not be written.
    file: Option<TraceFile>,
    path: PathBuf,
    time: u64,
    /// The last number that was given to a communicator, and to a range.
    pub comms: u32,
    pub ranges: u64,
    /// The communicator and signature that each slot stands for.
    pub shapes: [(u32, Signature); SHAPES],
    scratch: [u8; MAX_RECORD],
}

impl Writer {
    #[inline(always)]
    fn step_to(&mut self, time: u64) -> i64 {
        time.wrapping_sub(std::mem::replace(&mut self.time, time)) as i64
    }

    /// Writes a record whose fields are all numbers.
    #[inline(always)]
    pub fn write_numbers<const N: usize>(&mut self, time: u64, tag: u8, numbers: [u64; N]) {
        let step = self.step_to(time);
        if let Some(Err(cause)) = self.file.as_mut().map(|file| file.append_numbers(tag, numbers, step)) {
            self.give_up(&cause);
        }
    }

    pub fn write(&mut self, time: u64, record: &Record) {
        let step = self.step_to(time);
        if let (Some(file), Some(bytes)) = (&mut self.file, format::encode(record, step, &mut self.scratch))
            && let Err(cause) = file.append(bytes)
        {
            self.give_up(&cause);
        }
    }

    pub fn flush(&mut self) {
        if let Some(Err(cause)) = self.file.as_mut().map(TraceFile::flush) {
            self.give_up(&cause);
        }
    }

    #[cold]
    fn give_up(&mut self, cause: &io::Error) {
        log!(Warn, "CCL_TRACE: cannot write {}: {cause}; this rank goes on untraced", self.path.display());
        self.file.take().into_iter().for_each(|file| file.give_up(cause));
    }
}

/// The same for all processes whose `CLOCK_MONOTONIC` is the same.
fn clock_name(host: &str) -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host.to_owned());
    format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/time").unwrap_or_default().display())
}

impl Recorder {
    /// The recorder of this thread rank, which is made if there is none. `rank` and `id` then name its file.
    pub fn of(folder: &Path, thread_rank: usize, rank: usize, id: u64) -> Arc<Self> {
        let mut recorders = RECORDERS.get().lock();
        recorders.retain(|recorder| {
            let is_deleted = recorder.writer().file.as_ref().is_some_and(TraceFile::is_deleted);
            !is_deleted && (recorder.folder == folder || Arc::strong_count(recorder) > 1)
        });
        if let Some(found) =
            recorders.iter().find(|it| (&*it.folder, it.thread_rank) == (folder, thread_rank))
        {
            return found.clone();
        }
        let made = Self::new(folder, thread_rank, folder.join(format!("rank-{rank}-{id:016x}.{EXTENSION}")));
        recorders.push(made.clone());
        made
    }

    fn new(folder: &Path, thread_rank: usize, path: PathBuf) -> Arc<Self> {
        let (shapes, scratch) = ([(0, Signature::default()); SHAPES], [0; MAX_RECORD]);
        let mut writer = Writer { file: None, path, time: 0, comms: 0, ranges: 0, shapes, scratch };
        match fs::create_dir_all(folder).and_then(|()| TraceFile::create(&writer.path)) {
            Ok(file) => writer.file = Some(file),
            Err(cause) => crate::warnings::warn_once(format!(
                "CCL_TRACE: cannot write into {}: {cause}; the job goes on untraced wherever that is so",
                folder.display()
            )),
        }
        let Identity { host, pid } = Identity::own();
        let (clock, unix_time) = (&clock_name(&host), clock::read(ClockId::Realtime));
        writer.write(clock::now(), &Record::Process { pid, host: &host, clock, unix_time });
        let needs_flushing = writer.file.as_ref().is_some_and(|file| !file.is_mapped);
        let (serial, writer) = (MADE.fetch_add(1, Relaxed) + 1, Mutex::new(writer));
        let recorder = Arc::new(Self { serial, folder: folder.to_owned(), thread_rank, writer });
        if needs_flushing {
            recorder.keep_flushed();
        }
        recorder
    }

    fn keep_flushed(self: &Arc<Self>) {
        extern "C" fn at_exit() {
            let recorders = RECORDERS.get().try_lock();
            recorders.iter().flat_map(|all| all.iter()).for_each(|recorder| recorder.writer().flush());
        }
        static AT_EXIT: Once = Once::new();
        // SAFETY: the handler only writes files.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        let recorder = Arc::downgrade(self);
        let flush = move || {
            while recorder.upgrade().map(|recorder| recorder.writer().flush()).is_some() {
                std::thread::sleep(FLUSH_EVERY);
            }
        };
        if let Err(error) = thread::spawn("ccl-trace", flush) {
            log!(Warn, "CCL_TRACE: {error}; if this rank is killed, its trace will end early");
        }
    }

    #[inline]
    pub fn writer(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock()
    }

    /// For what is not on the fast path.
    #[inline(never)]
    pub fn write(&self, time: u64, record: &Record) {
        self.writer().write(time, record);
    }

    /// The calling thread's ranges are this rank's from now on.
    #[inline]
    pub fn adopt_thread(&self) {
        LAST_USED.set(self.serial);
    }

    pub fn any_made() -> bool {
        MADE.load(Relaxed) > 0
    }

    /// That of this thread's last call, or else the only one.
    pub fn of_this_thread() -> Option<Arc<Self>> {
        let recorders = RECORDERS.get().lock();
        let last_used = recorders.iter().find(|recorder| recorder.serial == LAST_USED.get());
        last_used.or(recorders.first().filter(|_| recorders.len() == 1)).cloned()
    }
}
