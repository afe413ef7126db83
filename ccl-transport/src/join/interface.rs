//! The fastest interface that all hosts share. The rendezvous is often on a slow network for management.

use super::startup::Startup;
use crate::socket::{self, Address, Credential, Dialer, JobKey, wait};
use crate::tcp::Contact;
use ccl_core::{Deadline, Result, Settings, Topology};
use if_addrs::IfAddr;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::{net::IpAddr, ops::Range, path::Path, time::Duration};

/// How long the faster network has to show that it works.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(3);

const SYSFS: &str = "/sys/class/net";

/// One address of an interface whose speed is known.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Candidate {
    ip: IpAddr,
    subnet: IpAddr,
    /// Only for hardware. In a routed network each host's NIC has its own subnet, but they have one name.
    name: Option<String>,
    megabits: u32,
}

impl Candidate {
    fn matches(&self, other: &Self) -> bool {
        let has_same_name = self.name.is_some() && self.name == other.name;
        self.subnet == other.subnet || has_same_name && self.ip.is_ipv4() == other.ip.is_ipv4()
    }
}

/// A rank's candidates, and the speed of the interface by which it reached the rendezvous.
type Survey = (Vec<Candidate>, Option<u32>);

/// An interface's speed in Mbit/s. Virtual machines' NICs often have none.
fn megabits(name: &str) -> Option<u32> {
    std::fs::read_to_string(Path::new(SYSFS).join(name).join("speed")).ok()?.trim().parse().ok()
}

/// The speed of the interface that has this address.
pub fn megabits_at(ip: IpAddr) -> Option<u32> {
    megabits(&if_addrs::get_if_addrs().ok()?.into_iter().find(|found| found.ip() == ip)?.name)
}

fn survey(reached_by: Option<IpAddr>) -> Survey {
    let usable = socket::interfaces().unwrap_or_default();
    let candidate = |found: if_addrs::Interface| {
        let megabits = megabits(&found.name)?;
        let prefix = match &found.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let (ip, subnet) = (found.ip(), IpNet::new(found.ip(), prefix).ok()?.network());
        let name = Path::new(SYSFS).join(&found.name).join("device").exists().then_some(found.name);
        usable.iter().any(|it| it.ip == ip).then_some(Candidate { ip, subnet, name, megabits })
    };
    let candidates: Vec<_> = if_addrs::get_if_addrs().into_iter().flatten().filter_map(candidate).collect();
    let current = candidates.iter().find(|it| Some(it.ip) == reached_by).map(|it| it.megabits);
    (candidates, current)
}

/// Each survey's address on the fastest shared network, if that is faster than the rendezvous's. `surveys` are
/// those of runs of ranks, the first with rank 0, and each says whether it is only for that rank's host.
fn fastest(surveys: &[(&Survey, bool)]) -> Option<Vec<IpAddr>> {
    let current = surveys.iter().map(|((_, current), _)| *current).min()??;
    let shared = |first: &Candidate| {
        let ends = surveys.iter().map(|((candidates, _), _)| candidates.iter().find(|it| it.matches(first)));
        let ends: Vec<_> = ends.collect::<Option<_>>()?;
        // A bridge for containers has the same address on every host.
        let is_own = |run: usize| !surveys[run].1 && ends[run].ip == first.ip;
        let megabits = ends.iter().map(|end| end.megabits).min()?;
        let ips: Vec<_> = ends.iter().map(|end| end.ip).collect();
        (megabits > current && !(0..ends.len()).any(is_own)).then_some((megabits, first.ip.is_ipv4(), ips))
    };
    surveys[0].0.0.iter().filter_map(shared).max().map(|(.., ips)| ips)
}

/// All ranks call this. It gives this rank's address on a faster network than the rendezvous's, if all have one.
/// A rank whose interface is set has no `reached_by`, which keeps all ranks where they are.
pub fn find_faster(
    startup: &mut Startup,
    reached_by: Option<IpAddr>,
    topology: &Topology,
) -> Result<Option<IpAddr>> {
    let is_remote = reached_by.is_some_and(|ip| !ip.is_loopback());
    let surveys = startup.share(Ok(if is_remote { survey(reached_by) } else { Survey::default() }))?;
    let is_on_first_host = |mut ranks: Range<usize>| ranks.all(|rank| topology.host_of(rank) == 0);
    let runs: Vec<_> = surveys.runs().map(|(ranks, survey)| (survey, is_on_first_host(ranks))).collect();
    let own = surveys.runs().position(|(ranks, _)| ranks.contains(&startup.rendezvous.rank()));
    Ok(fastest(&runs).zip(own).map(|(ips, own)| ips[own]))
}

/// Whether a process answers at its contact.
pub fn is_reachable(contact: &Contact, key: &JobKey, settings: &Settings) -> bool {
    let Ok(secret) = contact.open(key) else { return false };
    let mut dialer = Dialer::new(
        contact.addresses.iter().copied().map(Address::Tcp),
        Credential::for_key(secret, settings),
    );
    let mut deadline = Deadline::new(Some(TRIAL_TIMEOUT), None);
    while dialer.advance().is_none() {
        if deadline.has_expired() {
            return false;
        }
        let limit = dialer.timeout().min(Duration::from_millis(50));
        wait(&mut dialer.poll_fds().collect::<Vec<_>>(), Some(limit));
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_network_that_is_faster_on_every_host_is_chosen() {
        let nic = |ip: &str, name: Option<&str>, megabits| {
            let ip: IpAddr = ip.parse().unwrap();
            Candidate {
                ip,
                subnet: IpNet::new(ip, 24).unwrap().network(),
                name: name.map(Into::into),
                megabits,
            }
        };
        let chosen = |hosts: [Vec<Candidate>; 2], current| {
            let [first, second] = hosts.map(|nics| (nics, current));
            let ips = fastest(&[(&first, true), (&second, false)]);
            ips.map(|ips| ips[1].to_string())
        };
        let pair =
            |a, b, name, speeds: [u32; 2]| [vec![nic(a, name, speeds[0])], vec![nic(b, name, speeds[1])]];
        assert_eq!(chosen(pair("10.0.0.1", "10.0.0.2", None, [25_000; 2]), Some(1000)).unwrap(), "10.0.0.2");
        assert_eq!(
            chosen(pair("10.0.1.1", "10.0.2.1", Some("ib0"), [25_000; 2]), Some(1000)).unwrap(),
            "10.0.2.1"
        );
        assert_eq!(chosen(pair("10.0.1.1", "10.0.2.1", None, [25_000; 2]), Some(1000)), None);
        assert_eq!(chosen(pair("10.0.0.1", "10.0.0.2", None, [25_000, 1000]), Some(1000)), None);
        assert_eq!(chosen(pair("172.17.0.1", "172.17.0.1", None, [10_000; 2]), Some(1000)), None);
        assert_eq!(chosen(pair("10.0.0.1", "10.0.0.2", None, [25_000; 2]), None), None);
        let host = |last| {
            vec![nic(&format!("10.0.0.{last}"), None, 10_000), nic(&format!("10.1.0.{last}"), None, 100_000)]
        };
        assert_eq!(chosen([host(1), host(2)], Some(1000)).unwrap(), "10.1.0.2");
    }
}
