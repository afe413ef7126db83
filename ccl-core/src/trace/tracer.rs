//! What a communicator tells about its calls, turned into records.

use super::format::{BEGIN, Device, END, Record, SHAPES, Shape, clipped};
use super::meter::{LOOKS_IN_FLIGHT, Meter, Metered};
use super::recorder::{Recorder, Writer};
use super::{Announcement, now};
use crate::comm::{Comm, Parts, Session, Task, extent};
use crate::signature::{Purpose, Signature};
use crate::{Call, Collective::*, DataType, Error, Result, executor::Progress, transport::Transport};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{ops::Range, ptr};

/// The first of these make connections, and the quickest counts.
const CLOCK_ROUNDS: u32 = 24;

/// Where a rank stands in its job.
#[derive(Clone, Default)]
pub struct Seat {
    /// How many of the job's lower ranks are threads of this process.
    pub in_process: usize,
    /// What carries the communicator's data, such as `shm+tcp`.
    pub transports: String,
}

pub struct Tracer {
    announces: bool,
    recording: Option<Arc<Recording>>,
}

struct Recording {
    recorder: Arc<Recorder>,
    comm: u32,
    transports: String,
    /// Of the two lanes, and of devices that reach each other's memory.
    meters: [Arc<Meter>; 3],
    /// The numbers of the last collective, and of the last send or receive, that were started.
    collectives: AtomicU64,
    exchanges: AtomicU64,
}

/// What a device did for a call. Times are nanoseconds of `CLOCK_MONOTONIC`.
pub struct DeviceWork<'a> {
    /// As [`Tracer::last_collective`] gave it; 0 for sends and receives.
    pub number: u64,
    pub name: &'a str,
    pub device: &'a str,
    pub algorithm: &'a str,
    pub bytes: usize,
    /// When the caller's queue came to the call.
    pub reached: u64,
    pub span: Option<Range<u64>>,
}

impl Tracer {
    /// `None` unless a setting asks for one. It puts its meters in front of the transports.
    pub(crate) fn new(mut parts: Parts) -> (Option<Self>, Parts) {
        let (id, rank, size) = (parts.id, parts.rank, parts.topology.size());
        let announces = parts.settings.itt_level > 0;
        let Some(folder) = &parts.settings.trace else {
            return (announces.then_some(Self { announces, recording: None }), parts);
        };
        let recorder = Recorder::of(folder.as_ref(), parts.seat.in_process, rank, id);
        let mut writer = recorder.writer();
        writer.comms += 1;
        let comm = writer.comms;
        writer.write(now(), &Record::Join { comm, id, rank: rank as u32, size: size as u32 });
        drop(writer);

        let meters = [(); 3].map(|()| Arc::new(Meter::new(recorder.clone(), comm, size)));
        let looks = if parts.crowded || !parts.topology.is_one_host() { 0 } else { LOOKS_IN_FLIGHT };
        let metered = |inner, lane: usize| {
            Box::new(Metered { inner, meter: meters[lane].clone(), looks, looked: 0 }) as Box<dyn Transport>
        };
        parts.collectives = metered(parts.collectives, 0);
        parts.point_to_point = metered(parts.point_to_point, 1);
        let (transports, (collectives, exchanges)) = (parts.seat.transports.clone(), Default::default());
        let recording = Recording { recorder, comm, transports, meters, collectives, exchanges };
        (Some(Self { announces, recording: Some(Arc::new(recording)) }), parts)
    }

    /// Tells an ITT collector that this thread is inside `call`, until the result is dropped.
    #[cold]
    pub fn announce(&self, comm: &Comm, call: &Call) -> Option<Announcement> {
        let extent = self.announces.then(|| extent(call, comm.rank, comm.size()))?.ok()?;
        Announcement::begin(call.collective, extent, comm.id)
    }

    /// Traces a blocking collective, which `run` makes.
    #[cold]
    #[inline(never)]
    pub(crate) fn around(
        &self,
        comm: &Comm,
        call: &Call,
        purpose: Purpose,
        run: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _announcement =
            if self.announces && purpose == Purpose::Plain { self.announce(comm, call) } else { None };
        let Some(recording) = &self.recording else { return run() };
        recording.begin(
            comm,
            Signature::new(call, purpose),
            Some(call),
            recording.number(&recording.collectives),
        );
        let result = run();
        recording.end(result.is_err());
        if purpose == Purpose::Close {
            recording.settle();
        }
        result
    }

    /// Traces a non-blocking collective.
    #[cold]
    pub(crate) fn wrap(&self, signature: Signature, task: Box<dyn Task>) -> Box<dyn Task> {
        let Some(recording) = self.recording.clone() else { return task };
        let number = recording.number(&recording.collectives);
        Box::new(Traced { recording, signature, number, has_begun: false, task })
    }

    /// A send or receive starts. Gives the number for [`done`](Self::done), or 0 if it is not recorded.
    #[cold]
    pub(crate) fn post(&self, comm: &Comm, call: &Call) -> u64 {
        let Some(recording) = self.recording.as_ref().filter(|it| !it.meters[1].is_muted.load(Relaxed))
        else {
            return 0;
        };
        let (number, time, mut writer) =
            (recording.number(&recording.exchanges), now(), recording.recorder.writer());
        let slot = recording.slot(&mut writer, time, comm, Signature::new(call, Purpose::Plain), Some(call));
        writer.write(time, &Record::Post { slot, number, tag: call.tag });
        number
    }

    #[cold]
    pub(crate) fn done(&self, number: u64, result: &Result<Option<usize>>) {
        if let Some(Recording { recorder, comm, .. }) = self.recording.as_deref().filter(|_| number > 0) {
            let source = result.as_ref().ok().and_then(|source| source.map(|rank| rank as u32));
            recorder.write(now(), &Record::Done { comm: *comm, number, source, failed: result.is_err() });
        }
    }

    pub(crate) fn failure(&self, error: &Error) {
        if let Some(recording) = &self.recording {
            let (comm, blamed, message) =
                (recording.comm, error.rank().map(|rank| rank as u32), error.to_string());
            recording.recorder.write(now(), &Record::Failure { comm, blamed, message: clipped(&message) });
            recording.settle();
        }
    }

    pub(crate) fn leave(&self) {
        if let Some(recording) = &self.recording {
            recording.recorder.write(now(), &Record::Leave { comm: recording.comm });
            recording.settle();
        }
    }

    /// The number of the collective that was started last, if calls are recorded.
    pub fn last_collective(&self) -> Option<u64> {
        self.recording.as_ref().map(|recording| recording.collectives.load(Relaxed))
    }

    pub fn device_work(&self, work: DeviceWork) {
        let Some(recording) = &self.recording else { return };
        let DeviceWork { number, name, device, algorithm, bytes, reached, span } = work;
        let work = span.map(|span| [span.start, span.end].map(|time| time.wrapping_sub(reached) as i64));
        let (comm, device, bytes) = (recording.comm, clipped(device), bytes as u64);
        recording
            .recorder
            .write(reached, &Record::Device(Device { comm, number, name, device, algorithm, bytes, work }));
    }

    /// Counts bytes that reach `peer` by no transport. One thread at a time calls this.
    pub fn device_traffic(&self, peer: usize, bytes: usize) {
        self.recording.iter().for_each(|recording| recording.meters[2].count(peer, bytes));
    }
}

impl Recording {
    #[inline]
    fn number(&self, counter: &AtomicU64) -> u64 {
        self.recorder.adopt_thread();
        counter.fetch_add(1, Relaxed) + 1
    }

    #[inline]
    fn begin(&self, comm: &Comm, signature: Signature, call: Option<&Call>, number: u64) {
        let (time, mut writer) = (now(), self.recorder.writer());
        let slot = self.slot(&mut writer, time, comm, signature, call);
        writer.write_numbers(time, BEGIN, [slot.into(), number]);
    }

    #[inline]
    fn end(&self, failed: bool) {
        let time = now();
        let waited = self.meters[0].take_waited(time);
        self.recorder.writer().write_numbers(time, END, [self.comm.into(), waited, failed.into()]);
    }

    /// Puts everything into the file, as the process may end next.
    #[cold]
    fn settle(&self) {
        self.meters.iter().for_each(|meter| meter.record_all());
        self.recorder.writer().flush();
    }

    /// The slot of the call's shape, which is defined first if need be.
    #[inline(always)]
    fn slot(
        &self,
        writer: &mut Writer,
        time: u64,
        comm: &Comm,
        signature: Signature,
        call: Option<&Call>,
    ) -> u8 {
        let slot = (signature.quick_hash() + 37 * self.comm as usize) % SHAPES;
        // The signature of an alltoallv holds no counts.
        if writer.shapes[slot] != (self.comm, signature) || signature.collective() == Alltoallv {
            writer.shapes[slot] = (self.comm, signature);
            self.describe(comm, signature, call, &mut |shape| {
                writer.write(time, &Record::Shape { slot: slot as u8, shape })
            });
        }
        slot as u8
    }

    #[cold]
    fn describe(&self, comm: &Comm, signature: Signature, call: Option<&Call>, write: &mut dyn FnMut(Shape)) {
        let (collective, purpose, dtype) = (signature.collective(), signature.purpose(), signature.dtype());
        let rebuilt = Call::new(collective, ptr::null(), ptr::null_mut(), signature.count as usize, dtype);
        let rebuilt = rebuilt.with_root(signature.detail as usize);
        let call = call.unwrap_or(&rebuilt);
        let extent = extent(call, comm.rank, comm.size()).ok().filter(|_| purpose != Purpose::Refused);
        let [input_bytes, output_bytes] = extent.map_or([0; 2], |it| [it.input as u64, it.output as u64]);
        let (is_exchange, is_on_host) =
            (collective.is_point_to_point(), extent.is_some() && purpose != Purpose::Device);
        let has_peer =
            extent.is_some() && (collective.has_root() || is_exchange) && call.root != Call::ANY_SOURCE;
        let hosts =
            (has_peer && is_exchange).then(|| [comm.rank, call.root].map(|rank| comm.topology.host_of(rank)));
        let has_data = input_bytes.max(output_bytes) > 0;
        let is_all_to_all = matches!(collective, Allreduce | Allgather | ReduceScatter | Alltoall);
        write(Shape {
            comm: self.comm,
            name: signature.name(),
            dtype: &if collective == Barrier || purpose == Purpose::Refused {
                String::new()
            } else {
                dtype.to_string()
            },
            op: if collective.reduces() && extent.is_some() { signature.op() } else { "" },
            peer: has_peer.then_some(call.root as u32),
            input_bytes,
            output_bytes,
            algorithm: if is_on_host && !is_exchange { comm.algorithm(call) } else { "" },
            transport: match hosts {
                Some([here, there]) if here == there => "shm",
                Some(_) => self.transports.trim_start_matches("shm+"),
                None => &self.transports,
            },
            synchronises: is_on_host && (collective == Barrier || is_all_to_all && has_data),
        });
    }
}

struct Traced {
    recording: Arc<Recording>,
    signature: Signature,
    number: u64,
    has_begun: bool,
    task: Box<dyn Task>,
}

#[warn(clippy::missing_trait_methods)]
impl Task for Traced {
    fn advance(&mut self, session: &mut Session) -> Result<Progress> {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.recording.begin(session.comm, self.signature, self.task.call().as_ref(), self.number);
        }
        let progress = self.task.advance(session)?;
        if progress == Progress::Done {
            self.recording.end(self.signature.purpose() == Purpose::Refused);
        }
        Ok(progress)
    }

    fn cancel(&mut self, error: &Error) {
        if self.has_begun {
            self.recording.end(true);
        }
        self.task.cancel(error);
    }

    fn call(&self) -> Option<Call<'_>> {
        self.task.call()
    }
}

/// Has the ranks of a new communicator pass some barriers, from whose times a reader can align their clocks.
/// All ranks call this, traced or not. The barriers are sends and receives, which leave call numbers alone.
pub fn compare_clocks(comm: &Arc<Comm>) -> Result<()> {
    let recording = comm.tracer.as_ref().and_then(|tracer| tracer.recording.as_deref());
    let mute = |is_muted| recording.iter().for_each(|it| it.meters[1].is_muted.store(is_muted, Relaxed));
    let (rank, size) = (comm.rank, comm.size());
    mute(true);
    for round in 0..CLOCK_ROUNDS {
        let start = now();
        for distance in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
            let send = Call::send(ptr::null(), 0, DataType::U8, (rank + distance) % size, 0);
            let receive = Call::recv(ptr::null_mut(), 0, DataType::U8, (rank + size - distance) % size, 0);
            for call in [send, receive] {
                // SAFETY: it has no buffer.
                unsafe { comm.run(&call, Purpose::Plain) }?;
            }
        }
        if let (Some(Recording { recorder, comm, .. }), end) = (recording, now()) {
            recorder.write(end, &Record::Meeting { comm: *comm, round, duration: end.saturating_sub(start) });
        }
    }
    mute(false);
    Ok(())
}
