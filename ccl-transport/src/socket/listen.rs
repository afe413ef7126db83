//! Non-blocking listeners, which a forked child does not keep open.

use super::{Uninherited, disable_loopback_pacing, family, random, stream_socket};
use ccl_core::{Result, error};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix},
};
use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
};

/// The kernel cuts this to `net.core.somaxconn`.
const BACKLOG: i32 = i32::MAX;

/// Listens on `port` of one address, or with `None` of all this host's, IPv4 and IPv6.
pub fn listen_at(ip: Option<IpAddr>, port: u16) -> io::Result<Uninherited> {
    let address = SocketAddr::new(ip.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), port);
    let socket = match stream_socket(family(address)) {
        Err(cause) if ip.is_none() && Errno::from_io_error(&cause) == Some(Errno::AFNOSUPPORT) => {
            return listen_at(Some(Ipv4Addr::UNSPECIFIED.into()), port);
        }
        socket => socket?,
    };
    if ip.is_none() {
        net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    disable_loopback_pacing(&socket, address);
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Listens on a free port of `ports` (`CCL_TCP_PORT_RANGE`), or without them on any.
pub fn listen_in_range(ip: Option<IpAddr>, ports: Option<&RangeInclusive<usize>>) -> Result<Uninherited> {
    let place = ip.map_or("this host".into(), |ip| ip.to_string());
    let (low, high) = ports.map_or((0, 0), |ports| (*ports.start(), *ports.end()));
    // A host's ranks start together, and would otherwise all race for each port in turn.
    let first = low + usize::from(u16::from_le_bytes(random()?)) % (high - low + 1);
    for port in (first..=high).chain(low..first) {
        match listen_at(ip, port as u16) {
            Ok(listener) => return Ok(listener),
            Err(cause) if ports.is_some() && cause.kind() == io::ErrorKind::AddrInUse => {}
            Err(cause) => return Err(error!(System, "cannot listen on port {port} of {place}: {cause}")),
        }
    }
    Err(error!(
        Startup,
        "every port of CCL_TCP_PORT_RANGE={low}-{high} is taken on {place}; each rank needs one"
    ))
}

/// A free port. While the socket lives the kernel gives the port to nobody else by chance, yet a
/// server that asks for it with `SO_REUSEADDR` gets it.
pub fn reserve_port() -> io::Result<(Uninherited, u16)> {
    let socket = stream_socket(AddressFamily::INET)?;
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)))?;
    let address = SocketAddr::try_from(net::getsockname(&socket)?)?;
    Ok((socket, address.port()))
}

/// Listens on an abstract Unix socket, which leaves no file and uses no interface.
pub fn listen_locally(name: &str) -> io::Result<Uninherited> {
    let socket = stream_socket(AddressFamily::UNIX)?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}
