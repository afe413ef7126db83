//! A host and a port that a launcher or a user has named.

use crate::bootstrap::connect::Waiter;
use ccl_core::{Result, membership::Identity};
use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    time::Duration,
};

pub const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

#[derive(Clone)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

impl Endpoint {
    pub fn is_localhost(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
    }

    pub fn on_loopback(&self) -> Vec<SocketAddr> {
        LOOPBACK.map(|ip| SocketAddr::new(ip, self.port)).to_vec()
    }

    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if self.is_localhost() {
            return Ok(self.on_loopback());
        }
        match (&*self.host, self.port).to_socket_addrs() {
            Ok(addresses) => Ok(addresses.collect()),
            // Hosts often cannot resolve their own name.
            Err(_) if self.host.eq_ignore_ascii_case(&Identity::own().host) => Ok(self.on_loopback()),
            Err(cause) => Err(cause),
        }
    }

    /// Kubernetes registers a pod's name only once it runs, so a name that does not resolve counts as a late rank.
    pub fn await_addresses(&self, waiter: &mut Waiter) -> Result<Vec<SocketAddr>> {
        loop {
            match self.resolve() {
                Ok(addresses) => return Ok(addresses),
                Err(cause) => {
                    waiter.sleep(Duration::from_millis(500), format_args!("to resolve {self}: {cause}"))?
                }
            }
        }
    }
}
