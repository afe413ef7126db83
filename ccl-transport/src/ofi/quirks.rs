//! What libfabric's attributes do not say about a provider.

use super::psm3;
use ccl_core::transport::NETWORK_MESSAGE_BYTES;

/// Providers that need no special hardware, best first.
const SOFTWARE: [&str; 7] = ["tcp", "net", "psm3", "sockets", "udp", "shm", "sm2"];

/// Lower is better. libfabric lists psm3, ucx and rxd before `verbs;ofi_rxm`, which uses the same NICs directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Preference {
    Native,
    /// Another library's protocol on an RDMA NIC.
    Layered,
    /// Reliability in software, on datagrams.
    Datagrams,
    Software(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    pub preference: Preference,
    /// The longest message of the layers above. EFA uses RDMA only from 1 MiB.
    pub message_bytes: usize,
    /// The piece of a message that is striped over several NICs. `ofi_rxm` copies up to 128 KiB, and only then uses RDMA.
    pub stripe_bytes: usize,
    /// Whether long messages are best moved without staging, and their receives posted early. The shm provider's
    /// receivers read the sender's memory even after its endpoint has closed, and a second endpoint of `ofi_rxm` over
    /// TCP takes 85 MiB. PSM3 keeps what comes before its receive in a copy of its own, even over Ethernet.
    pub takes_callers_memory: bool,
    /// PSM3 and `ofi_rxd` hand out a descriptor to sleep on, but need polling to take in or repeat a packet.
    pub wakes_sleepers: bool,
    /// EFA caches registrations, and sees when their memory is unmapped, only if it is not offered `FI_MR_LOCAL`.
    pub caches_registrations: bool,
    /// CXI's own size is far above ours, can be set by the user, and must not overflow.
    pub keeps_queue_size: bool,
    /// PSM3 connects inside the first send, and aborts the process if the peer is dead or stopped.
    pub connects_in_send: bool,
    /// PSM3 completes a send while the data is still in the process, whatever the flags ask.
    pub completes_early: bool,
    /// PSM3 over TCP needs [`psm3`](super::psm3), and keeps every send that it has refused in its queue.
    pub mishandles_dead_peers: bool,
}

impl Quirks {
    /// `provider` has its layers, and `network` is the name of its fabric.
    pub fn of(provider: &str, network: &str) -> Self {
        let core = provider.split(';').next().unwrap_or_default();
        let is_psm3_on_rdma = core == "psm3" && !network.contains("TCP-") && !network.contains("UDP-");
        let preference = match SOFTWARE.iter().position(|&name| name == core) {
            _ if is_psm3_on_rdma || ["ucx", "mlx"].contains(&core) => Preference::Layered,
            Some(place) => Preference::Software(place),
            None if provider.ends_with(";ofi_rxd") => Preference::Datagrams,
            None => Preference::Native,
        };
        let message_bytes = if core == "efa" { 1 << 20 } else { NETWORK_MESSAGE_BYTES };
        Self {
            preference,
            message_bytes,
            stripe_bytes: match core {
                "efa" => message_bytes,
                "verbs" => 256 << 10,
                _ => 128 << 10,
            },
            takes_callers_memory: !matches!(preference, Preference::Software(_))
                || ["psm3", "tcp"].contains(&provider),
            wakes_sleepers: core != "psm3" && !provider.ends_with(";ofi_rxd"),
            caches_registrations: core == "efa",
            keeps_queue_size: core == "cxi",
            connects_in_send: core == "psm3",
            completes_early: core == "psm3",
            mishandles_dead_peers: core == "psm3" && network.contains("TCP-"),
        }
    }

    /// Runs a call of the provider's that may write to a connection, or start a thread that does.
    pub fn guard<T>(&self, call: impl FnOnce() -> T) -> T {
        if self.mishandles_dead_peers { psm3::without_sigpipe(call) } else { call() }
    }

    pub fn is_real_fabric(&self) -> bool {
        !matches!(self.preference, Preference::Software(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn providers_that_drive_the_nic_directly_come_first() {
        let best_first = [
            ("verbs;ofi_rxm", "IB-0xfe80000000000000"),
            ("psm3", "RoCE-192.0.2.0/24"),
            ("verbs;ofi_rxd", "IB-0xfe80000000000000"),
            ("tcp;ofi_rxm", "192.0.2.0/24"),
            ("psm3", "TCP-192.0.2.0/24"),
            ("udp;ofi_rxd", "192.0.2.0/24"),
        ];
        let quirks = best_first.map(|(provider, network)| Quirks::of(provider, network));
        assert!(quirks.is_sorted_by(|better, worse| better.preference < worse.preference));
        assert_eq!(quirks.map(|it| it.is_real_fabric()), [true, true, true, false, false, false]);
        assert!(Quirks::of("verbs;ofi_rxm", "").preference < Quirks::of("ucx", "").preference);
    }
}
