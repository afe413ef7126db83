//! The proxy carries a kernel's messages to and from ranks whose memory the device cannot reach, as the host's own
//! sends and receives. It calls no driver, and touches a message only to narrow it, so other slots may be device memory.

mod channel;
mod flow;
mod host_end;
mod slots;
mod transfer;

pub use slots::SlotMemory;
pub use transfer::ProxiedTransfer;

use super::control::Control;
use crate::program::compile::Edge;
use crate::program::{Area, Fifo, Operand, Step};
use ccl_core::Result;
use ccl_core::comm::Comm;
use ccl_core::signature::UserCall;
use channel::Channel;
use flow::Flow;
use host_end::HostEnd;
use std::sync::{Arc, atomic::Ordering::AcqRel};
use transfer::RunningTransfer;

/// The step by which a kernel waits until the proxy has sent everything, so that its memory is free for the next call.
pub fn await_proxy(fifo: usize, stage: usize, block: usize) -> Step {
    let token = Operand::new(Area::Message { fifo, salt: 0, length: 0 }, 0);
    Step { stage, channels: block..block + 1, ..Step::copy(vec![token], Vec::new(), 0) }
}

/// What the proxy does for one call, each time that it runs.
pub enum Proxy {
    Collective(ProxiedCollective),
    /// Each with its place in its group.
    Transfers(Vec<(usize, ProxiedTransfer)>),
}

pub struct ProxiedCollective {
    pub comm: Arc<Comm>,
    pub user_call: UserCall,
    pub edges: Vec<(Edge, Fifo)>,
    /// The kernel's.
    pub channels: usize,
    pub rounds: usize,
    /// What [`await_proxy`] waits at.
    pub token: Fifo,
}

/// One pass of a call through the proxy.
#[derive(Default)]
pub struct ProxyRun {
    channels: Vec<Arc<Channel>>,
    /// Told once all channels have ended.
    token: Option<(HostEnd, u32)>,
    transfers: Vec<RunningTransfer>,
}

impl ProxyRun {
    /// # Safety
    /// The call's kernel has begun. Its FIFOs outlive this, and the host's calls that it posts.
    pub unsafe fn new(proxy: &Proxy, digest: u64) -> Self {
        let mut run = Self::default();
        match proxy {
            Proxy::Collective(call) => {
                let mut by_host_channel = Vec::<Vec<Flow>>::new();
                for (edge, fifo) in &call.edges {
                    for channel in 0..call.channels {
                        // SAFETY: by the caller's promise.
                        let flow = unsafe { Flow::new(call, edge, fifo, channel, digest) };
                        if !flow.has_ended() {
                            let index = flow.host_channel;
                            by_host_channel.resize_with(by_host_channel.len().max(index + 1), Vec::new);
                            by_host_channel[index].push(flow);
                        }
                    }
                }
                let is_alone = by_host_channel.len() == 1;
                let channel = |(index, flows)| Channel::new(&call.comm, index, flows, is_alone);
                run.channels.extend(by_host_channel.into_iter().enumerate().map(channel));
                // SAFETY: by the caller's promise.
                run.token = Some((unsafe { HostEnd::new(&call.token, 0) }, digest as u32));
            }
            Proxy::Transfers(transfers) => {
                // SAFETY: by the caller's promise.
                let start =
                    |(place, transfer): &(usize, _)| unsafe { RunningTransfer::new(*place, transfer) };
                run.transfers.extend(transfers.iter().map(start));
            }
        }
        run
    }

    /// Says whether anything moved. It wakes a kernel that has suspended, if that can now go on.
    pub fn advance(&mut self, control: &Control) -> Result<bool> {
        let mut has_moved = false;
        for channel in self.channels.iter().filter(|channel| channel.is_open()) {
            has_moved |= channel.advance()?;
        }
        let have_ended = !self.channels.iter().any(|channel| channel.is_open());
        let returned: usize =
            self.channels.iter().map(|channel| channel.returned_slots.swap(0, AcqRel)).sum();
        let mut has_news = returned > 0;
        if let Some((end, stamp)) = self.token.take_if(|_| have_ended) {
            end.publish(stamp);
            has_news = true;
        }
        // Messages with one tag are matched in the order in which they are posted.
        let mut may_post = true;
        for transfer in &mut self.transfers {
            has_news |= transfer.advance(may_post)?;
            may_post &= transfer.request.is_some();
        }
        if has_news {
            control.ring();
        }
        Ok(has_moved || has_news)
    }

    /// A rank with which a collective has a message under way.
    pub fn awaited(&self) -> Option<usize> {
        self.channels.iter().find_map(|channel| channel.awaited())
    }

    /// For the receive at this place of its group, the rank that sent.
    pub fn source(&self, place: usize) -> Option<usize> {
        self.transfers.iter().find(|transfer| transfer.place == place)?.request.as_ref()?.result()?.ok()?
    }
}

impl Drop for ProxyRun {
    fn drop(&mut self) {
        self.channels.iter().for_each(|channel| channel.close());
    }
}
