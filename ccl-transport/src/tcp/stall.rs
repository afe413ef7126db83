//! Finds data connections whose packets vanish while the other host still answers, as in an MTU black hole.
//! Only the sender can see that: its retransmissions go unacknowledged.

use super::keepalive::{Keepalive, peer_address, tcp_info};
use crate::{
    net::NodeId,
    socket::{Stream, local_address},
};
use std::{
    mem::offset_of,
    sync::{Arc, Weak},
    time::Duration,
};

/// Retransmissions that must have been lost while the host answered. The last may have only just left.
const MIN_RETRIES: u32 = 2;

pub enum Flow {
    Closed,
    Moving,
    /// Nothing is acknowledged. The next check needs to know whether the host answers.
    Retrying,
    Stalled(String),
}

pub struct StallDetector {
    pub node: NodeId,
    socket: Weak<Stream>,
    bytes_acked: u64,
    backoff: u8,
    /// Since data was last acknowledged, or the host last failed to answer.
    waited: Duration,
    retries: u32,
}

impl StallDetector {
    pub(super) fn new(node: NodeId, socket: &Arc<Stream>) -> Self {
        let socket = Arc::downgrade(socket);
        Self { node, socket, bytes_acked: 0, backoff: 0, waited: Duration::ZERO, retries: 0 }
    }

    /// `passed` comes from [`Keepalive::tick`], and `host_answers` says whether the host was heard in that time.
    pub fn check(
        &mut self,
        keepalive: Keepalive,
        passed: Duration,
        host_answers: impl FnOnce() -> bool,
    ) -> Flow {
        let (Some(limit), Some(socket)) = (keepalive.limit(), self.socket.upgrade()) else {
            return Flow::Closed;
        };
        let Some((info, filled)) = tcp_info(&socket) else { return Flow::Closed };
        // A receiver that is stopped closes its window, which makes the sender back off too.
        let knows_window = filled > offset_of!(libc::tcp_info, tcpi_snd_wnd);
        let may_send =
            if knows_window { info.tcpi_snd_wnd >= info.tcpi_snd_mss } else { info.tcpi_unacked > 0 };
        let has_data = info.tcpi_unacked > 0 || info.tcpi_notsent_bytes > 0;
        let has_moved = std::mem::replace(&mut self.bytes_acked, info.tcpi_bytes_acked) != self.bytes_acked;
        let has_retried = std::mem::replace(&mut self.backoff, info.tcpi_backoff) != self.backoff;
        let is_retrying = may_send && has_data && !has_moved && info.tcpi_backoff > 0;
        if !is_retrying || !host_answers() {
            self.waited = Duration::ZERO;
            self.retries = 0;
            return if is_retrying { Flow::Retrying } else { Flow::Moving };
        }
        self.waited += passed;
        self.retries += u32::from(has_retried);
        if self.waited < limit || self.retries < MIN_RETRIES {
            return Flow::Retrying;
        }
        let (Some(from), Some(to)) = (local_address(&socket), peer_address(&socket)) else {
            return Flow::Closed;
        };
        Flow::Stalled(format!(
            "the connection from {from} to {to} has delivered nothing for {} s, though small packets get \
             through; most likely the path drops packets of {} bytes, so compare the MTU of the hosts, switches \
             and tunnels",
            limit.as_secs_f64(),
            info.tcpi_pmtu
        ))
    }
}
