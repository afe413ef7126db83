//! This process as the others see it, and the thread that speaks for it.

use super::{links::Links, monitors::Monitors, plane::Plane};
use crate::{
    net::{Endpoint, NodeId, Traffic},
    tcp::{ConnectionManager, Connector, Flow, Keepalive, Purpose, StallDetector},
};
use ccl_core::sync::{Mutex, MutexGuard};
use ccl_core::{Result, thread};
use std::{
    collections::BTreeSet,
    os::fd::{AsRawFd, RawFd},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

/// How often a network that no rank polls is polled for them: while nothing comes, and while something does.
const DRIVE_IDLE: Duration = Duration::from_millis(40);
const DRIVE_BUSY: Duration = Duration::from_millis(1);
/// While a rank sleeps on every network, whatever comes wakes the thread.
const DRIVE_ARMED: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Shared {
    pub plane: Plane,
    pub links: Links,
    pub monitors: Monitors,
}

/// It lives as long as the process, so that its connections close only when the process ends.
pub struct Node {
    pub manager: Arc<ConnectionManager>,
    pub(super) keepalive: Keepalive,
    shared: Mutex<Shared>,
    endpoints: Mutex<Vec<Weak<Endpoint>>>,
}

impl Node {
    pub fn start(heartbeat_timeout: Option<Duration>, encrypts: bool) -> Result<Arc<Self>> {
        let manager = Arc::new(ConnectionManager::new(encrypts)?);
        let keepalive = Keepalive::new(heartbeat_timeout);
        let node =
            Arc::new(Self { manager, keepalive, shared: Mutex::default(), endpoints: Mutex::default() });
        let own = node.clone();
        let connector = Connector::new(node.manager.clone(), keepalive)?;
        thread::spawn("ccl-control", move || own.run(connector))?;
        Ok(node)
    }

    /// Has the thread keep an endpoint's messages moving while the program is busy with something else.
    pub fn drive(&self, endpoint: &Arc<Endpoint>) {
        let mut endpoints = self.endpoints.lock();
        endpoints.retain(|endpoint| endpoint.strong_count() > 0);
        endpoints.push(Arc::downgrade(endpoint));
    }

    fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        self.endpoints.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// The messages between this process and `node`, on all channels of the network with this name.
    pub(super) fn traffic(&self, network: &str, node: NodeId) -> Traffic {
        let endpoints = self.endpoints().into_iter().filter(|endpoint| endpoint.name() == network);
        endpoints.filter_map(|endpoint| endpoint.traffic(node)).fold(Traffic::default(), |sum, one| Traffic {
            sent: sum.sent + one.sent,
            arrived: sum.arrived + one.arrived,
            may_deliver: sum.may_deliver.max(one.may_deliver),
        })
    }

    /// The processes whose end this one has seen, and has not forgotten.
    pub fn exited(&self) -> Vec<NodeId> {
        self.lock().monitors.exited()
    }

    /// Drops what an earlier outage has left on record of processes that have just been heard from.
    pub fn forgive(&self, nodes: impl Iterator<Item = NodeId>) {
        self.update(|shared| nodes.for_each(|node| shared.plane.forgive(node)));
    }

    /// Frees all that is kept of a process that has ended, and that no communicator has a rank in.
    pub fn forget(&self, node: NodeId) {
        self.update(|shared| shared.monitors.forget(node));
        self.endpoints().iter().for_each(|endpoint| endpoint.remove_peer(node));
        self.manager.remove_contact(node);
    }

    /// Works on the shared state, then sends what that left to say.
    pub(super) fn update<T>(&self, work: impl FnOnce(&mut Shared) -> T) -> T {
        let shared = &mut *self.lock();
        let result = work(shared);
        shared.links.send(&mut shared.plane, &self.manager);
        result
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock()
    }

    fn run(&self, mut connector: Connector) {
        let mut detectors = Vec::new();
        let mut checked = Instant::now();
        let mut driven = Instant::now();
        let mut drive_after = DRIVE_IDLE;
        loop {
            let outcome = connector.poll(drive_after.saturating_sub(driven.elapsed()));
            self.update(|shared| {
                self.serve(shared, &outcome.ready);
                let new = outcome.control.iter().flat_map(|it| &it.socket).map(AsRawFd::as_raw_fd).collect();
                for connection in outcome.control {
                    match connection.purpose {
                        Purpose::Monitor => shared.monitors.add(connection),
                        _ => shared.links.add(connection, &mut shared.plane),
                    }
                }
                // Their events may have come while they were being made.
                self.serve(shared, &new);
                for &(node, shortage) in &outcome.shortages {
                    shared.plane.fail_for_shortage(node, shortage, Instant::now());
                }
                if let Some(passed) = Keepalive::tick(&mut checked) {
                    self.check(shared, &mut detectors, passed);
                }
            });
            if outcome.delivered || driven.elapsed() >= drive_after {
                let since = if outcome.delivered { Instant::now() } else { driven };
                let endpoints = self.endpoints();
                endpoints.iter().filter(|_| outcome.delivered).for_each(|endpoint| endpoint.wake_sleepers());
                let busy = endpoints.iter().filter(|endpoint| endpoint.drive(since)).count() > 0;
                let is_armed = !endpoints.is_empty() && endpoints.iter().all(|endpoint| endpoint.is_armed());
                let longest = if is_armed { DRIVE_ARMED } else { DRIVE_IDLE };
                drive_after = if busy { DRIVE_BUSY } else { longest.min(2 * drive_after) };
                driven = Instant::now();
            }
        }
    }

    fn serve(&self, shared: &mut Shared, ready: &BTreeSet<RawFd>) {
        if !ready.is_empty() {
            shared.monitors.serve_ready(ready, &shared.plane, &self.manager);
            shared.links.serve_ready(ready, &mut shared.plane);
        }
    }

    /// What is done every [`Keepalive::CHECK_EVERY`].
    fn check(&self, shared: &mut Shared, detectors: &mut Vec<StallDetector>, passed: Duration) {
        let Shared { plane, links, monitors } = shared;
        let now = Instant::now();
        plane.forget_idle(now);
        links.check(plane, self.keepalive, passed);
        monitors.check(&self.manager);
        detectors.extend(self.manager.new_stall_detectors());
        detectors.retain_mut(|detector| {
            let node = detector.node;
            // The last check sent a ping, which the host's kernel acknowledges.
            let is_recent = |silence| silence < passed + Keepalive::CHECK_EVERY / 2;
            match detector.check(self.keepalive, passed, || links.silence(node).is_some_and(is_recent)) {
                Flow::Closed => return false,
                Flow::Moving => {}
                Flow::Retrying => plane.ping(node, now),
                Flow::Stalled(why) => plane.report_stall(node, why, now),
            }
            true
        });
    }
}
