//! This host's addresses, and the choice among them. Listing them sends nothing.

use ccl_core::{Error, ErrorExt, Result, error};
use ipnet::IpNet;
use std::net::IpAddr;

/// One address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
}

/// Bridges for containers and virtual machines, which have the same address on every host.
const HOST_ONLY: [&str; 5] = ["docker", "virbr", "br-", "lxcbr", "podman"];

/// The usable addresses, those most likely to be reachable from other hosts first and loopback last.
pub fn interfaces() -> Result<Vec<Interface>> {
    let all = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
    let mut usable: Vec<_> = all
        .into_iter()
        // An IPv6 link-local address means nothing without a scope, which differs from host to host.
        .filter(|found| found.is_oper_up() && !(found.ip().is_ipv6() && found.is_link_local()))
        .map(|found| Interface { ip: found.ip(), name: found.name })
        .collect();
    usable.sort_by_key(|Interface { name, ip }| {
        (ip.is_loopback(), HOST_ONLY.iter().any(|prefix| name.starts_with(prefix)), ip.is_ipv6())
    });
    Ok(usable)
}

/// The addresses that `choice`, the value of `variable`, selects: at least one, in the order given.
///
/// It lists, with commas between, names (`eth0`), prefixes (`eth`), addresses and subnets (`10.1.0.0/16`).
/// One with `^` in front is excluded, and one with `=` in front is never a prefix.
pub fn choose_interfaces(variable: &str, choice: &str) -> Result<Vec<Interface>> {
    let all = interfaces()?;
    let chosen = select(&all, choice);
    if chosen.is_empty() {
        let all: Vec<_> = all.iter().map(|Interface { name, ip }| format!("{name} ({ip})")).collect();
        return Err(error!(
            Setting,
            "{variable}={choice} matches no interface that is up: it takes names, prefixes or subnets of {}",
            all.join(", ")
        ));
    }
    Ok(chosen)
}

fn select(all: &[Interface], choice: &str) -> Vec<Interface> {
    let patterns = choice.split(',').map(str::trim).filter(|pattern| !pattern.is_empty());
    let (excluded, mut wanted): (Vec<_>, Vec<_>) = patterns.partition(|pattern| pattern.starts_with('^'));
    if wanted.is_empty() {
        wanted.push("");
    }
    let matches = |pattern: &str, interface: &Interface| {
        if let Ok(subnet) = pattern.parse().or_else(|_| pattern.parse::<IpAddr>().map(IpNet::from)) {
            subnet.contains(&interface.ip)
        } else if let Some(name) = pattern.strip_prefix('=') {
            interface.name == name
        } else if all.iter().any(|other| other.name == pattern) {
            // eth1 is not eth10.
            interface.name == pattern
        } else {
            interface.name.to_lowercase().starts_with(&pattern.trim_end_matches('*').to_lowercase())
        }
    };
    let mut chosen = Vec::new();
    for pattern in wanted {
        for interface in all.iter().filter(|interface| matches(pattern, interface)) {
            if !chosen.contains(interface) && !excluded.iter().any(|out| matches(out[1..].trim(), interface))
            {
                chosen.push(interface.clone());
            }
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_prefixes_and_subnets_select() {
        let all =
            [("eth1", "192.0.2.1"), ("eth10", "198.51.100.1"), ("ib0", "2001:db8::1"), ("lo", "127.0.0.1")]
                .map(|(name, ip)| Interface { name: name.into(), ip: ip.parse().unwrap() });
        for (choice, names) in [
            ("eth1", "eth1"),
            ("ETH", "eth1 eth10"),
            ("ib* , eth1,", "ib0 eth1"),
            ("198.51.100.0/24", "eth10"),
            ("2001:db8::/32,127.0.0.1", "ib0 lo"),
            ("^eth,^lo", "ib0"),
            ("eth,^192.0.2.0/24", "eth10"),
            ("=eth,=ib0", "ib0"),
            ("eth1*,^=eth1", "eth10"),
            ("wlan", ""),
        ] {
            let chosen: Vec<_> = select(&all, choice).into_iter().map(|interface| interface.name).collect();
            assert_eq!(chosen.join(" "), names, "{choice}");
        }
    }
}
