//! One communicator's calls, turned into records.

use crate::comm::{Comm, Parts, Session, Task, extent};
use crate::signature::{Purpose, Signature};
use crate::trace::format::{BEGIN, END, Record, SHAPES, Shape};
use crate::trace::recorder::{Recorder, Writer};
use crate::trace::{meter::Meter, now};
use crate::{Call, Collective::*, Error, Result, executor::Progress};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{ptr, sync::Arc};

/// One order of calls: the collectives, or the sends and receives.
pub struct Order {
    pub meter: Arc<Meter>,
    /// The number of the last call that was started.
    pub started: AtomicU64,
}

pub struct Recording {
    pub recorder: Arc<Recorder>,
    /// The communicator's number in the file.
    pub comm: u32,
    pub collectives: Order,
    pub transfers: Order,
    /// Of the channels after the first. Only their traffic is recorded, since workers do their waiting.
    pub further_channels: Vec<Arc<Meter>>,
    /// Of devices that reach each other's memory.
    pub devices: Meter,
    transports: String,
}

impl Recording {
    pub fn new(recorder: Arc<Recorder>, parts: &Parts) -> Self {
        let (mut writer, size) = (recorder.writer(), parts.topology.size());
        writer.comms += 1;
        let comm = writer.comms;
        writer.write(now(), &Record::Join { comm, id: parts.id, rank: parts.rank as u32, size: size as u32 });
        drop(writer);

        let meter = || Meter::new(recorder.clone(), comm, size);
        let order = || Order { meter: Arc::new(meter()), started: AtomicU64::new(0) };
        let (collectives, transfers, devices) = (order(), order(), meter());
        let further = parts.further_channels.iter().chain(&parts.further_point_to_point);
        let further_channels = further.map(|_| Arc::new(meter())).collect();
        Self {
            recorder,
            comm,
            collectives,
            transfers,
            further_channels,
            devices,
            transports: parts.trace_context.transports.clone(),
        }
    }

    /// Numbers a call that this thread starts.
    #[inline]
    pub fn number(&self, order: &Order) -> u64 {
        self.recorder.adopt_thread();
        order.started.fetch_add(1, Relaxed) + 1
    }

    #[inline]
    pub fn begin(&self, comm: &Comm, signature: Signature, call: Option<&Call>, number: u64) {
        let (time, mut writer) = (now(), self.recorder.writer());
        let slot = self.slot(&mut writer, time, comm, signature, call);
        writer.write_numbers(time, BEGIN, [slot.into(), number]);
    }

    #[inline]
    pub fn end(&self, failed: bool) {
        let time = now();
        let waited = self.collectives.meter.take_waited(time);
        self.recorder.writer().write_numbers(time, END, [self.comm.into(), waited, failed.into()]);
    }

    /// Puts everything into the file, as the process may end next.
    #[cold]
    pub fn settle(&self) {
        [&*self.collectives.meter, &self.transfers.meter, &self.devices]
            .into_iter()
            .chain(self.further_channels.iter().map(|meter| &**meter))
            .for_each(Meter::record_all);
        self.recorder.writer().flush();
    }

    /// The slot of the call's shape, which is defined first if need be.
    #[inline(always)]
    pub fn slot(
        &self,
        writer: &mut Writer,
        time: u64,
        comm: &Comm,
        signature: Signature,
        call: Option<&Call>,
    ) -> u8 {
        // The odd stride keeps like calls of different communicators apart.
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
        let (is_transfer, is_on_host) =
            (collective.is_point_to_point(), extent.is_some() && purpose != Purpose::Device);
        let has_peer =
            extent.is_some() && (collective.has_root() || is_transfer) && call.root != Call::ANY_SOURCE;
        let hosts =
            (has_peer && is_transfer).then(|| [comm.rank, call.root].map(|rank| comm.topology.host_of(rank)));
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
            algorithm: if is_on_host && !is_transfer { comm.algorithm(call) } else { "" },
            transport: match hosts {
                Some([here, there]) if here == there => "shm",
                Some(_) => self.transports.trim_start_matches("shm+"),
                None => &self.transports,
            },
            synchronises: is_on_host && (collective == Barrier || is_all_to_all && has_data),
        });
    }
}

/// A non-blocking collective, whose turn and end are recorded.
pub struct Traced {
    pub recording: Arc<Recording>,
    pub signature: Signature,
    pub number: u64,
    pub has_begun: bool,
    pub task: Box<dyn Task>,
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

    fn match_id(&self) -> &str {
        self.task.match_id()
    }

    fn call(&self) -> Option<Call<'_>> {
        self.task.call()
    }
}
