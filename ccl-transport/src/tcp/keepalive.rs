//! Heartbeats. The kernels at both ends exchange them as keep-alive probes, so a host answers for a rank that
//! is stopped, swapped out or in a debugger, and only a host that is gone falls silent.

use rustix::net::sockopt;
use std::{
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

/// Probes are whole seconds apart, and one lost probe must not end a job.
const MIN_LIMIT: Duration = Duration::from_secs(3);
const ESTABLISHED: u8 = 1;

/// How long a host may be silent, if there is a limit.
#[derive(Clone, Copy)]
pub struct Keepalive(Option<Duration>);

impl Keepalive {
    /// How often silences should be measured.
    pub const CHECK_EVERY: Duration = Duration::from_millis(500);

    pub fn new(limit: Option<Duration>) -> Self {
        Self(limit.map(|limit| limit.max(MIN_LIMIT)))
    }

    /// Starts the probes on a connection.
    pub fn start(self, socket: impl AsFd) {
        let Some(limit) = self.0 else { return };
        let apart = Duration::from_secs((limit.as_secs() / 10).clamp(1, 3600));
        // These fail only on a connection that is already broken, which its next use reports.
        let _ = sockopt::set_tcp_keepidle(&socket, apart)
            .and(sockopt::set_tcp_keepintvl(&socket, apart))
            .and(sockopt::set_tcp_keepcnt(&socket, 100))
            .and(sockopt::set_socket_keepalive(&socket, true));
    }

    /// For how long the other host has sent nothing on a connection, if it is established.
    pub fn silence(socket: impl AsFd) -> Option<Duration> {
        // SAFETY: the structure holds only integers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (socket, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the kernel writes no more than `len` bytes.
        let status = unsafe {
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
        };
        let silence = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        (status == 0 && info.tcpi_state == ESTABLISHED).then(|| Duration::from_millis(silence.into()))
    }

    /// The words for a silence that has lasted too long.
    pub fn verdict(self, silence: Duration) -> Option<String> {
        let limit = self.0.filter(|&limit| silence >= limit)?;
        Some(format!("its host has not answered for {} s", limit.as_secs_f64()))
    }
}
