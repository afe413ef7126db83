//! Heartbeats. The kernels at both ends exchange them as keepalive probes, so a host answers for a rank that
//! is stopped, swapped out or in a debugger, and only a host that is gone falls silent.

use crate::socket::Address;
use rustix::net::{getpeername, sockopt};
use std::{
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

/// Probes are whole seconds apart, and one lost probe must not end a job.
const MIN_LIMIT: Duration = Duration::from_secs(3);
/// The checks for which a silent host is tried with new connections. They outlast a lost ARP request.
const FINAL_PROBES: u32 = 4;
/// `TCP_ESTABLISHED`
const ESTABLISHED: u8 = 1;

/// How long a host may be silent, if there is a limit.
#[derive(Clone, Copy)]
pub struct Keepalive(Option<Duration>);

impl Keepalive {
    /// How often silences are measured.
    pub const CHECK_EVERY: Duration = Duration::from_millis(500);

    pub fn new(limit: Option<Duration>) -> Self {
        Self(limit.map(|limit| limit.max(MIN_LIMIT)))
    }

    pub fn limit(self) -> Option<Duration> {
        self.0
    }

    fn interval(limit: Duration) -> Duration {
        Duration::from_secs((limit.as_secs() / 10).clamp(1, 3600))
    }

    /// Starts the probes on a connection.
    pub fn start(self, socket: impl AsFd) {
        let Some(interval) = self.0.map(Self::interval) else { return };
        // These fail only on a connection that is already broken, which its next use reports.
        let _ = sockopt::set_tcp_keepidle(&socket, interval)
            .and(sockopt::set_tcp_keepintvl(&socket, interval))
            .and(sockopt::set_tcp_keepcnt(&socket, 100))
            .and(sockopt::set_socket_keepalive(&socket, true));
    }

    /// For how long the other host has sent nothing on a connection, if it is established.
    pub fn silence(socket: impl AsFd) -> Option<Duration> {
        let (info, _) = tcp_info(socket)?;
        Some(Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()))
    }

    /// If a check is due, the time since the last. Time for which this process was stopped is left out, since it is
    /// nobody's silence.
    pub fn tick(last_check: &mut Instant) -> Option<Duration> {
        let passed = last_check.elapsed();
        if passed < Self::CHECK_EVERY {
            return None;
        }
        *last_check = Instant::now();
        Some(passed.min(4 * Self::CHECK_EVERY))
    }
}

/// The state of an established connection, and how many of its bytes this kernel fills in.
pub(super) fn tcp_info(socket: impl AsFd) -> Option<(libc::tcp_info, usize)> {
    // SAFETY: the structure holds only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes no more than `len` bytes.
    let status = unsafe {
        libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
    };
    (status == 0 && info.tcpi_state == ESTABLISHED).then_some((info, len as usize))
}

/// The shortest round trip so far, which neither queues nor a busy peer have lengthened.
pub fn min_round_trip(socket: impl AsFd) -> Option<Duration> {
    let (info, filled) = tcp_info(socket)?;
    let is_known =
        filled > std::mem::offset_of!(libc::tcp_info, tcpi_min_rtt) && info.tcpi_min_rtt != u32::MAX;
    is_known.then(|| Duration::from_micros(info.tcpi_min_rtt.into()))
}

pub fn peer_address(socket: impl AsFd) -> Option<SocketAddr> {
    getpeername(socket).ok()??.try_into().ok()
}

pub enum Verdict {
    Alive,
    /// The host accepts new connections, though the one that was measured is silent.
    Reconnect,
    Silent(String),
}

/// Decides when the host at the other end of one connection is gone.
///
/// Silence alone does not show that. It may have begun a keepalive interval before an outage did, and TCP's
/// retransmissions back off, so a connection may stay silent for twice as long as the outage. So once an outage
/// within the limit must be over, the host is tried with new connections.
#[derive(Default)]
pub struct SilenceTimer {
    silent: Duration,
    probes: Vec<crate::socket::Uninherited>,
    probe_rounds: u32,
}

impl SilenceTimer {
    /// `measured` is the connection's silence, if it is established, and `passed` comes from [`Keepalive::tick`].
    pub fn check(
        &mut self,
        keepalive: Keepalive,
        measured: Option<Duration>,
        passed: Duration,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Verdict {
        let Some(limit) = keepalive.limit() else { return Verdict::Alive };
        let silent = (self.silent + passed).min(measured.unwrap_or(Duration::MAX));
        if silent < limit + Keepalive::interval(limit) {
            *self = Self { silent, ..Self::default() };
            return Verdict::Alive;
        }
        if self.probes.iter().any(|probe| peer_address(probe).is_some()) {
            *self = Self::default();
            return Verdict::Reconnect;
        }
        if self.probe_rounds == FINAL_PROBES {
            return Verdict::Silent(format!("its host has not answered for {} s", limit.as_secs_f64()));
        }
        self.silent = silent;
        self.probe_rounds += 1;
        self.probes.extend(addresses.into_iter().flat_map(|address| Address::Tcp(address).connect()));
        Verdict::Alive
    }
}
