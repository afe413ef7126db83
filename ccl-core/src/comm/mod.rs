//! A communicator's engine: it orders calls, drives them, waits, and finds out why a wait does not end.

mod batch;
mod cache;
mod calls;
mod collectives;
mod device_memory;
mod diagnosis;
mod ending;
mod future;
mod group;
mod internal_messages;
mod one_sided;
mod pending;
mod point_to_point;
mod progress;
mod progress_hook;
mod reentry;
mod report;
mod request;
mod sleep;
mod task;
mod tracer;
mod validate;
mod waiter;
mod wire_format;

pub use future::RequestFuture;
pub use group::Group;
pub use one_sided::Window;
pub use point_to_point::Ring;
pub use progress_hook::{ProgressHook, Stall};
pub use report::{CommReport, RankReport, Report, Verdict, live, report};
pub use request::Request;
pub use task::{OwnedCall, Run, Session, Task};
pub use tracer::{Tracer, compare_clocks};
pub use validate::{Extent, extent};
pub use waiter::{check_interrupt, set_interrupt_check};

use crate::executor::{Executor, WorkerPool};
use crate::flight_recorder::{FlightRecorder, Lane};
use crate::sync::Mutex;
use crate::trace::RankContext;
use crate::transport::{DeviceNetwork, Transport};
use crate::{
    Collective, Deadline, Error, Result, Settings, Topology, error, eventcount::EventCount, fork::Generation,
    membership::Membership,
};
use collectives::{Collectives, Queued};
use crossbeam_queue::SegQueue;
use pending::Pending;
use point_to_point::PointToPoint;
use sleep::PollStatus;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

const LANES: [Lane; 2] = [Lane::Collectives, Lane::PointToPoint];

/// What a communicator is made of.
pub struct Parts {
    /// The same on all ranks, and different for each communicator.
    pub id: u64,
    pub rank: usize,
    pub topology: Arc<Topology>,
    pub settings: Arc<Settings>,
    pub membership: Arc<dyn Membership>,
    pub eventcount: &'static EventCount,
    pub collectives: Box<dyn Transport>,
    /// For large collectives. All ranks have equally many.
    pub further_channels: Vec<Box<dyn Transport>>,
    pub point_to_point: Box<dyn Transport>,
    /// For large internal messages, and only to other hosts. All ranks have equally many.
    pub further_point_to_point: Vec<Box<dyn Transport>>,
    /// Shared with the transports, which lend what lies in a window.
    pub windows: Arc<crate::window::WindowTable>,
    pub worker_pool: Option<Arc<WorkerPool>>,
    /// The host has more ranks than cores for them.
    pub oversubscribed: bool,
    /// No thread of ours may use the transports.
    pub callers_only: bool,
    pub trace_context: RankContext,
}

pub struct Comm {
    pub id: u64,
    pub rank: usize,
    pub topology: Arc<Topology>,
    pub settings: Arc<Settings>,
    pub membership: Arc<dyn Membership>,
    flight_recorder: NonNull<FlightRecorder>,
    eventcount: &'static EventCount,
    made_in: Generation,
    pub oversubscribed: bool,
    /// What the membership last said of waking a sleeper.
    is_network_watched: AtomicBool,
    pub callers_only: bool,
    pub tracer: Option<Tracer>,
    /// In milliseconds; 0 is never.
    timeout: AtomicU64,
    wire: AtomicU8,
    refusals: AtomicU64,
    failure: OnceLock<Error>,
    /// What runs in place of selection's choice.
    trial: Mutex<Option<(Collective, crate::selection::Method)>>,
    collectives: Mutex<Collectives>,
    /// Collectives that wait for their turn. It is apart from the lock, which a large call holds for long.
    submitted: SegQueue<Queued>,
    point_to_point: Mutex<PointToPoint>,
    further_point_to_point: Vec<Mutex<PointToPoint>>,
    pub worker_pool: Option<Arc<WorkerPool>>,
    device_network: Option<Arc<dyn DeviceNetwork>>,
    progress_hooks: progress_hook::ProgressHooks,
    pending_queues: [Pending; 2],
    /// Whether the progress thread knows of this communicator.
    registered: AtomicBool,
    has_left: AtomicBool,
    pub windows: Arc<crate::window::WindowTable>,
}

// SAFETY: the only pointer is to the flight recorder, which is all atomics and lives as long as `membership`.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    pub fn new(parts: Parts) -> Result<Arc<Self>> {
        let (tracer, parts) = Tracer::new(parts);
        let Parts {
            id, rank, topology, settings, membership, eventcount, oversubscribed, callers_only, ..
        } = parts;
        let flight_recorder = membership
            .flight_recorder(rank)
            .ok_or_else(|| error!(Startup, "rank {rank} has no flight recorder"))?
            .into();
        let spins = !oversubscribed && topology.is_one_host();
        let executor = Executor::new(parts.collectives, spins)
            .with_channels(parts.further_channels, parts.worker_pool.clone());
        let new_lane = |transport| Mutex::new(PointToPoint::new(transport));
        let comm = Arc::new(Self {
            collectives: Mutex::new(Collectives::new(executor)),
            device_network: parts.point_to_point.device_network(),
            point_to_point: new_lane(parts.point_to_point),
            further_point_to_point: parts.further_point_to_point.into_iter().map(new_lane).collect(),
            worker_pool: parts.worker_pool,
            id,
            rank,
            topology,
            wire: AtomicU8::new(settings.wire as u8),
            settings,
            membership,
            flight_recorder,
            eventcount,
            made_in: Generation::current(),
            oversubscribed,
            is_network_watched: AtomicBool::new(true),
            callers_only,
            tracer,
            timeout: AtomicU64::new(0),
            refusals: AtomicU64::new(0),
            failure: OnceLock::new(),
            trial: Mutex::default(),
            submitted: SegQueue::new(),
            progress_hooks: Default::default(),
            pending_queues: Default::default(),
            registered: AtomicBool::new(false),
            has_left: AtomicBool::new(false),
            windows: parts.windows,
        });
        comm.set_timeout(comm.settings.timeout);
        report::register(&comm);
        Ok(comm)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.topology.size()
    }

    /// Not for an inherited communicator, whose shared memory the child does not have.
    #[inline]
    fn flight_recorder(&self) -> &FlightRecorder {
        // SAFETY: `membership` keeps it alive.
        unsafe { self.flight_recorder.as_ref() }
    }

    #[inline]
    fn pending(&self, lane: Lane) -> &Pending {
        &self.pending_queues[lane as usize]
    }

    pub fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.timeout.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }

    /// For a wait that starts now.
    pub fn deadline(&self) -> Deadline {
        Deadline::new(self.timeout(), self.settings.warn_after)
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let millis = timeout.map_or(0, |timeout| timeout.as_micros().div_ceil(1000));
        self.timeout.store(millis.try_into().unwrap_or(0), Relaxed);
    }
}
