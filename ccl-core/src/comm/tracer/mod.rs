//! What a communicator tells about its calls. It has a [`Tracer`] only under `CCL_TRACE` or `CCL_ITT_LEVEL`.

mod alignment;
mod recording;

pub use alignment::compare_clocks;

use super::{Comm, Parts, Task, extent};
use crate::signature::{Purpose, Signature};
use crate::trace::format::{Device, Record, clipped};
use crate::trace::meter::{Meter, Metered, SPINS_IN_FLIGHT};
use crate::trace::{Announcement, DeviceWork, now, recorder::Recorder};
use crate::{Call, Error, Result, transport::Transport};
use recording::{Recording, Traced};
use std::sync::{Arc, atomic::Ordering::Relaxed};

pub struct Tracer {
    announces: bool,
    recording: Option<Arc<Recording>>,
}

impl Tracer {
    /// `None` unless a setting asks for one. It puts its meters in front of the transports.
    pub(super) fn new(mut parts: Parts) -> (Option<Self>, Parts) {
        let announces = parts.settings.itt_level > 0;
        let Some(folder) = &parts.settings.trace else {
            return (announces.then_some(Self { announces, recording: None }), parts);
        };
        let recorder = Recorder::of(folder.as_ref(), parts.trace_context.in_process, parts.rank, parts.id);
        let recording = Recording::new(recorder, &parts);
        let spin_count =
            if parts.oversubscribed || !parts.topology.is_one_host() { 0 } else { SPINS_IN_FLIGHT };
        let metered = |inner, meter: &Arc<Meter>| -> Box<dyn Transport> {
            Box::new(Metered { inner, meter: meter.clone(), spin_count, spun: 0 })
        };
        parts.collectives = metered(parts.collectives, &recording.collectives.meter);
        let mut further_meters = recording.further_channels.iter();
        let channels = parts.further_channels.into_iter().zip(&mut further_meters);
        parts.further_channels = channels.map(|(inner, meter)| metered(inner, meter)).collect();
        let channels = parts.further_point_to_point.into_iter().zip(further_meters);
        parts.further_point_to_point = channels.map(|(inner, meter)| metered(inner, meter)).collect();
        parts.point_to_point = metered(parts.point_to_point, &recording.transfers.meter);
        (Some(Self { announces, recording: Some(Arc::new(recording)) }), parts)
    }

    /// Tells an ITT collector that this thread is inside `call`, until the result is dropped.
    #[cold]
    pub fn announce(&self, comm: &Comm, call: &Call) -> Option<Announcement> {
        let extent = self.announces.then(|| extent(call, comm.rank, comm.size()))?.ok()?;
        Announcement::begin(call.collective, extent.input, extent.output, comm.id)
    }

    /// Traces a blocking collective, which `run` makes.
    #[cold]
    #[inline(never)]
    pub(super) fn around(
        &self,
        comm: &Comm,
        call: &Call,
        purpose: Purpose,
        run: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _announcement =
            if self.announces && purpose == Purpose::Plain { self.announce(comm, call) } else { None };
        let Some(recording) = &self.recording else { return run() };
        let number = recording.number(&recording.collectives);
        recording.begin(comm, Signature::new(call, purpose), Some(call), number);
        let result = run();
        recording.end(result.is_err());
        if purpose == Purpose::Close {
            recording.settle();
        }
        result
    }

    /// Traces a non-blocking collective.
    #[cold]
    pub(super) fn wrap(&self, signature: Signature, task: Box<dyn Task>) -> Box<dyn Task> {
        let Some(recording) = self.recording.clone() else { return task };
        let number = recording.number(&recording.collectives);
        Box::new(Traced { recording, signature, number, has_begun: false, task })
    }

    /// A send or receive starts. Gives the number for [`done`](Self::done), or 0 if it is not recorded.
    #[cold]
    pub(super) fn post(&self, comm: &Comm, call: &Call) -> u64 {
        let Some(recording) = self.recording.as_ref().filter(|it| !it.transfers.meter.is_muted.load(Relaxed))
        else {
            return 0;
        };
        let (number, time, mut writer) =
            (recording.number(&recording.transfers), now(), recording.recorder.writer());
        let slot = recording.slot(&mut writer, time, comm, Signature::new(call, Purpose::Plain), Some(call));
        writer.write(time, &Record::Post { slot, number, tag: call.tag });
        number
    }

    #[cold]
    pub(super) fn done(&self, number: u64, result: &Result<Option<usize>>) {
        if let Some(Recording { recorder, comm, .. }) = self.recording.as_deref().filter(|_| number > 0) {
            let source = result.as_ref().ok().and_then(|source| source.map(|rank| rank as u32));
            recorder.write(now(), &Record::Done { comm: *comm, number, source, failed: result.is_err() });
        }
    }

    pub(super) fn failure(&self, error: &Error) {
        if let Some(recording) = &self.recording {
            let (comm, blamed, message) =
                (recording.comm, error.rank().map(|rank| rank as u32), error.to_string());
            recording.recorder.write(now(), &Record::Failure { comm, blamed, message: clipped(&message) });
            recording.settle();
        }
    }

    pub(super) fn leave(&self) {
        if let Some(recording) = &self.recording {
            recording.recorder.write(now(), &Record::Leave { comm: recording.comm });
            recording.settle();
        }
    }

    /// The number of the collective that was started last, if calls are recorded.
    pub fn last_collective(&self) -> Option<u64> {
        self.recording.as_ref().map(|recording| recording.collectives.started.load(Relaxed))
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
        self.recording.iter().for_each(|recording| recording.devices.count(peer, bytes));
    }
}
