//! This process as the others see it, and the thread that speaks for it.

use super::{links::Links, plane::Plane};
use crate::{
    net::{Endpoint, NodeId},
    socket::{pause, wait},
    tcp::{ConnectionManager, Connector, Keepalive, Unreachable},
};
use ccl_core::{Result, sync::lock, thread};
use rustix::event::PollFd;
use std::{
    sync::{Arc, Mutex, MutexGuard, Weak},
    time::{Duration, Instant},
};

/// How often a network that no rank polls is polled for them: while nothing comes, and while something does.
const DRIVE_IDLE: Duration = Duration::from_millis(40);
const DRIVE_BUSY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Shared {
    pub plane: Plane,
    pub links: Links,
    endpoints: Vec<Weak<Endpoint>>,
}

/// It lives as long as the process, so that a closed port always means a death.
pub struct Node {
    pub manager: Arc<ConnectionManager>,
    shared: Mutex<Shared>,
}

impl Node {
    pub fn start(heartbeat_timeout: Option<Duration>) -> Result<Arc<Self>> {
        let node = Arc::new(Self { manager: Arc::new(ConnectionManager::new()?), shared: Mutex::default() });
        let own = node.clone();
        thread::spawn("ccl-control", move || own.run(Keepalive::new(heartbeat_timeout)))?;
        Ok(node)
    }

    /// Has the thread keep an endpoint's messages moving while the program is busy with something else.
    pub fn drive(&self, endpoint: &Arc<Endpoint>) {
        self.lock().endpoints.push(Arc::downgrade(endpoint));
        self.manager.wake();
    }

    /// Calls a process, and says why if it cannot be reached. `watch` is called while it waits.
    pub(crate) fn check_reachable(
        &self,
        node: NodeId,
        watch: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Option<Unreachable>> {
        let began = Instant::now();
        self.lock().plane.forgive(node);
        loop {
            let mut shared = self.lock();
            let lost = shared.plane.want(node, Instant::now()).cloned();
            if lost.is_some() || node == self.manager.node || shared.links.connect(node, &self.manager) {
                return Ok(lost);
            }
            drop(shared);
            watch()?;
            std::thread::sleep(pause(began.elapsed()));
        }
    }

    /// Works on the plane, then sends what that left to say.
    pub(super) fn with_plane<T>(&self, work: impl FnOnce(&mut Plane) -> T) -> T {
        let Shared { plane, links, .. } = &mut *self.lock();
        let result = work(plane);
        links.send(plane, &self.manager);
        result
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Shared> {
        lock(&self.shared)
    }

    fn run(&self, keepalive: Keepalive) {
        let mut connector = Connector::new(self.manager.clone(), keepalive);
        let (mut checked, mut driven, mut drive_after) = (Instant::now(), Instant::now(), DRIVE_IDLE);
        loop {
            let links = self.lock().links.interests();
            let (mut sockets, timeout) = connector.interests();
            let operators = sockets.len();
            sockets.extend(links.iter().map(|(_, socket, interest)| PollFd::new(socket, *interest)));
            wait(&mut sockets, Some(timeout.min(drive_after.saturating_sub(driven.elapsed()))));
            let polled = links.iter().map(|&(link, ..)| link).zip(&sockets[operators..]);
            let ready: Vec<_> =
                polled.filter_map(|(link, socket)| (!socket.revents().is_empty()).then_some(link)).collect();
            drop(sockets);
            drop(links);

            let outcome = connector.advance();
            let mut shared = self.lock();
            let Shared { plane, links, endpoints } = &mut *shared;
            ready.into_iter().for_each(|link| links.serve(link, plane, &self.manager));
            outcome.control.into_iter().for_each(|link| links.add(link, plane));
            if checked.elapsed() >= Keepalive::CHECK_EVERY {
                checked = Instant::now();
                links.check(plane, keepalive);
                endpoints.retain(|endpoint| endpoint.strong_count() > 0);
            }
            links.send(plane, &self.manager);

            if outcome.delivered || driven.elapsed() >= drive_after {
                let endpoints: Vec<_> = endpoints.iter().filter_map(Weak::upgrade).collect();
                drop(shared);
                let since = if outcome.delivered { Instant::now() } else { driven };
                let busy = endpoints.iter().filter(|endpoint| endpoint.drive(since)).count() > 0;
                drive_after = if busy { DRIVE_BUSY } else { DRIVE_IDLE.min(2 * drive_after) };
                driven = Instant::now();
            }
        }
    }
}
