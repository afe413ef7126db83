//! What a rank does once, before its first send or receive with a peer, and before its first collective. It waits
//! for the peers concerned.

use super::collectives::{Collectives, Summary};
use super::connection::connect;
use super::handshake::{Pending, Setup, join_all, until};
use super::shared_gpu::SharedGpu;
use super::{CollectiveLane, Direct, transfers::linked_peer, uses_links};
use crate::executor::call::DeviceCall;
use crate::executor::task::{Turn, task};
use ccl_core::{Result, error};
use std::sync::{Arc, OnceLock};

impl Direct {
    pub fn is_ready_for(&self, call: &DeviceCall) -> bool {
        match call.collective().is_point_to_point() {
            true => linked_peer(&self.comm, &call.arguments())
                .is_none_or(|peer| self.connections.contains_key(&peer)),
            false => self.collectives.is_some(),
        }
    }

    /// An error is one to fail the communicator with.
    pub async fn set_up(&mut self, calls: &[&DeviceCall]) -> Result<()> {
        let first_collective = calls.iter().find(|call| !call.collective().is_point_to_point());
        if let Some(call) = first_collective.filter(|_| self.collectives.is_none()) {
            return self.set_up_collectives(call).await;
        }
        let peers = calls.iter().filter_map(|call| linked_peer(&self.comm, &call.arguments()));
        let unready = calls.iter().find(|call| !self.is_ready_for(call)).unwrap_or(&calls[0]);
        for peer in self.connect_to(&self.setup_for(unready), peers.collect()).await? {
            if let Some(obstacle) =
                self.connections[&peer].route.as_ref().err().filter(|_| self.comm.rank < peer)
                && !std::mem::replace(&mut self.has_warned, true)
            {
                obstacle.warn(self.comm.rank, peer);
            }
        }
        Ok(())
    }

    fn setup_for(&self, call: &DeviceCall) -> Setup {
        Setup { comm: self.comm.clone(), user_call: call.user_call() }
    }

    /// Gives the peers that are new.
    pub(super) async fn connect_to(&mut self, setup: &Setup, mut peers: Vec<usize>) -> Result<Vec<usize>> {
        peers.sort_unstable();
        peers.dedup();
        peers.retain(|peer| !self.connections.contains_key(peer) && *peer != self.comm.rank);
        let runtime = &self.runtime;
        let one = |&peer: &usize| -> Pending<_> {
            Box::pin(async move { connect(setup, runtime, peer).await.map_err(|error| setup.fail(error)) })
        };
        let connections = join_all(peers.iter().map(one).collect()).await;
        for (&peer, connection) in peers.iter().zip(connections) {
            self.connections.insert(peer, Arc::new(connection?));
        }
        Ok(peers)
    }

    async fn set_up_collectives(&mut self, call: &DeviceCall) -> Result<()> {
        // The task takes its turn first, so that a peer which makes another call, or none, is found as usual.
        let (own, all) = (Arc::new(OnceLock::<Summary>::new()), Arc::new(OnceLock::new()));
        let (given, gathered) = (own.clone(), all.clone());
        let gather = async move |turn: &Turn| {
            turn.gather(0u8).await?;
            let summary = turn.poll_for(|| given.get().copied()).await?;
            let summaries = turn.gather(summary).await?;
            gathered.get_or_init(|| summaries);
            Ok(())
        };
        let request = self.comm.start_task(call.signature(), task(call.arguments().match_id, gather), true);
        let setup = self.setup_for(call);
        if uses_links(&self.comm) {
            self.connect_to(&setup, self.comm.topology.neighbours(self.comm.rank).to_vec()).await?;
        }
        let summary = Summary::new(&self.comm, &self.runtime, &self.connections)?;
        own.get_or_init(|| summary);
        until(|| request.test()).await?;

        let summaries =
            all.get().ok_or_else(|| error!(Device, "the ranks have not described their devices"))?;
        let collectives = Collectives::new(&self.comm, summaries, self.has_warned);
        self.has_warned = true;
        if let Some(streams) = self.runtime.streams.as_ref().filter(|_| collectives.suspensions(0) > 0) {
            self.runtime.control.doorbells(&**streams)?;
        }
        let statuses = [self.take_status()?, self.take_status()?];
        let shared_gpu = match collectives.is_one_shared_gpu {
            true => Some(SharedGpu::set_up(&setup, &self.runtime, &statuses).await?),
            false => None,
        };
        self.collectives = Some(CollectiveLane::new(collectives, statuses, shared_gpu));
        Ok(())
    }
}
