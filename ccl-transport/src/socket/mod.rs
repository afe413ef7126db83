//! Non-blocking stream sockets that prove the job's key, for start-up and for TCP alike.
//!
//! A [`Dialer`] at one end and an [`Acceptor`] at the other each yield a connection that has proved the key, and of
//! which not a byte beyond the proof has been read. Nothing here blocks except [`wait`].

mod acceptor;
mod cipher;
mod credential;
mod dial;
mod frames;
mod handshake;
mod interface;
mod key;
mod key_file;
mod listen;
mod passing;
mod poller;
mod reserve;
mod stream;
mod uninherited;

pub use acceptor::{Accepted, Acceptor};
pub use credential::Credential;
pub(crate) use credential::{is_local, is_same_user};
pub(crate) use dial::pause;
pub use dial::{Address, Dialer, Shortage};
pub use frames::{FileFrame, Frames};
pub use handshake::OverLimit;
pub use interface::{Interface, choose_interfaces, interfaces};
pub use key::{JobKey, random};
pub(crate) use listen::listen_locally;
pub use listen::{listen_at, listen_in_range, reserve_port};
pub use poller::Poller;
pub(crate) use poller::RETRY;
pub(crate) use reserve::Reserve;
pub use stream::Stream;
pub use uninherited::Uninherited;

use rustix::{
    event::{PollFd, Timespec, poll},
    io::{Errno, retry_on_intr},
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType},
};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

fn stream_socket(family: AddressFamily) -> io::Result<Uninherited> {
    let socket = Uninherited::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
    if family != AddressFamily::UNIX {
        // On clients too: one that is given a job's port by chance must not keep its listener out.
        net::sockopt::set_socket_reuseaddr(&socket, true)?;
        // Accepted sockets inherit this.
        net::sockopt::set_tcp_nodelay(&socket, true)?;
    }
    Ok(socket)
}

/// Loopback has no congestion, yet the system's algorithm may pace its packets and model the path, as BBR does.
/// Other connections keep the administrator's choice. Accepted sockets inherit this.
fn disable_loopback_pacing(socket: impl AsFd, address: SocketAddr) {
    if address.ip().is_loopback() {
        // Where this one is not allowed, the default works too.
        let _ = net::sockopt::set_tcp_congestion(socket, "reno");
    }
}

fn family(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

/// Sends what fits and returns its length. It never raises `SIGPIPE`.
pub(crate) fn send_some(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    match retry_on_intr(|| net::send(&socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)) {
        Err(Errno::AGAIN) => Ok(0),
        sent => Ok(sent?),
    }
}

/// Reads what has arrived and returns its length. The end of the stream is an error.
pub fn receive_some(socket: impl AsFd, room: &mut [u8]) -> io::Result<usize> {
    match retry_on_intr(|| net::recv(&socket, &mut *room, RecvFlags::DONTWAIT)) {
        Ok((0, _)) if !room.is_empty() => Err(closed()),
        Ok((length, _)) => Ok(length),
        Err(Errno::AGAIN) => Ok(0),
        Err(cause) => Err(cause.into()),
    }
}

/// The end of a stream, as an error.
pub(crate) fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")
}

/// Sleeps until one of `sockets` is ready, a signal comes or `limit` has passed.
pub fn wait(sockets: &mut [PollFd], limit: Option<Duration>) {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    // Callers try their sockets next, which reports whatever is wrong with them.
    let _ = poll(sockets, limit.as_ref());
}

/// This end of a TCP socket, with an IPv4 address in its plain form.
pub fn local_address(socket: impl AsFd) -> Option<SocketAddr> {
    let mut address = SocketAddr::try_from(net::getsockname(socket).ok()?).ok()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

/// The other end's address, in the same form.
pub(crate) fn peer_ip(socket: impl AsFd) -> Option<IpAddr> {
    Some(SocketAddr::try_from(net::getpeername(socket).ok()??).ok()?.ip().to_canonical())
}

fn has_unacknowledged(socket: impl AsFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes > 0
}

/// Waits briefly until the other hosts have all that was sent. A TCP socket that is closed with unread bytes is
/// reset, and drops its last words.
pub(crate) fn linger(sockets: impl IntoIterator<Item = impl AsFd>) {
    let end = Instant::now() + Duration::from_millis(500);
    for socket in sockets {
        while peer_ip(&socket).is_some() && has_unacknowledged(&socket) && Instant::now() < end {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Has the kernel end a TCP connection whose other host is gone, but not in an outage shorter than `limit`.
pub(crate) fn set_keepalive(socket: impl AsFd, limit: Option<Duration>) {
    let Some(limit) = limit else { return };
    let interval = (limit / 4).clamp(Duration::from_secs(1), Duration::from_secs(60));
    // Retransmissions back off, so the first one after an outage may come as long after it as it lasted.
    let limit = 2 * limit + 2 * interval;
    // A Unix socket refuses these, and has no other host.
    let _ = net::sockopt::set_tcp_keepidle(&socket, interval)
        .and_then(|()| net::sockopt::set_tcp_keepintvl(&socket, interval))
        .and_then(|()| net::sockopt::set_tcp_user_timeout(&socket, limit.as_millis().min(1 << 30) as u32))
        .and_then(|()| net::sockopt::set_socket_keepalive(&socket, true));
}

/// Makes closing a connection reset it.
pub(crate) fn reset_on_close(socket: &Stream) {
    // It fails only on a connection that is broken already.
    let _ = net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}
