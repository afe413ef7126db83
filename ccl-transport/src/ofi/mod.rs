//! The `ofi` network: libfabric's tagged messages on reliable, unconnected endpoints.
//!
//! A tag holds a process's number above the adapter's tag: the receiver's for an eager message, the sender's for a
//! piece. So no provider needs to match by source or keep any order.

mod abi;
mod fork;
mod library;
mod network;
mod nic;
mod objects;
mod pci;
mod ports;
mod provider;
mod psm3;
mod quirks;
mod rails;
mod retry;
mod wakeup;

pub(crate) use nic::MAX_RAILS;
pub use nic::rdma_devices;
pub use pci::set_gpu_finder;

use crate::net::{HEADER, MAIN_PORT, Peer};
use crate::socket::Uninherited;
use ccl_core::{Error, Result, Settings, error, log, settings::Multirail};
use objects::Domain;
use ports::PeerPorts;
use provider::ProviderInfo;
use quirks::Quirks;
use rails::Rails;
use retry::Retry;
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, mem::ManuallyDrop, net::IpAddr, sync::Arc, time::Instant};
use wakeup::Wakeup;

/// What most providers send without a rendezvous.
const EAGER_BYTES: usize = 16 << 10;
/// On the `tcp` provider each further message costs system calls.
const TCP_EAGER_BYTES: usize = HEADER + (64 << 10);
/// The size from which skipping a copy pays, and from which it also pays for a registration.
const DIRECT_FROM: usize = 128 << 10;
const REGISTERED_DIRECT_FROM: usize = 256 << 10;

/// The most that an offer takes beside its names.
const OFFER_OVERHEAD: usize = 16;

/// What the adapter needs at least: see [`Limits`].
const MIN_MESSAGE: usize = 128;
const MIN_TAG_BITS: u32 = 15;
/// The adapter's tags get so many bits where that leaves a process's number its least.
const WANTED_TAG_BITS: u32 = 20;
/// A process's number gets so many bits of a tag where that leaves the adapter what it wants.
const NUMBER_BITS: u32 = 34;
/// The narrowest tag of a provider, in which the numbers of the largest job's ranks still differ.
const MIN_BITS: u32 = 36;

/// Where a process stands in the job that opens the network.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// A random number of the job plus the rank, so that its low bits differ between the job's ranks.
    pub number: u64,
    pub local_rank: usize,
    pub ranks: usize,
    /// The address that TCP advertises.
    pub advertised: Option<IpAddr>,
}

/// What has to be the same at both ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Protocol {
    provider: String,
    address_format: u32,
    eager_bytes: usize,
    piece_bytes: usize,
    is_striped: bool,
    /// The bits of a tag that hold the adapter's tag, and those above that hold a process's number.
    tag_bits: u32,
    number_bits: u32,
}

impl Protocol {
    fn of(settings: &Settings, providers: &[ProviderInfo]) -> Result<Self> {
        let provider = providers[0].provider();
        let max_message_bytes =
            providers.iter().map(|provider| provider.endpoint().max_msg_size).min().unwrap_or(0);
        // A provider that gives no format has all 64 bits.
        let bits = 64 - providers[0].endpoint().mem_tag_format.leading_zeros() % 64;
        if max_message_bytes < MIN_MESSAGE || bits < MIN_BITS {
            return Err(error!(
                Unsupported,
                "libfabric's {provider} provider has messages of {max_message_bytes} bytes and tags of {bits} bits; \
                 {MIN_MESSAGE} bytes and {MIN_BITS} bits are needed"
            ));
        }
        let quirks = providers[0].quirks();
        let piece =
            if settings.multirail == Multirail::None { quirks.message_bytes } else { quirks.stripe_bytes };
        let eager = if provider == "tcp" { TCP_EAGER_BYTES } else { EAGER_BYTES };
        let tag_bits =
            bits.saturating_sub(NUMBER_BITS).max(WANTED_TAG_BITS).min(bits - (MIN_BITS - MIN_TAG_BITS));
        Ok(Self {
            provider,
            address_format: providers[0].info().addr_format,
            eager_bytes: max_message_bytes.min(eager),
            piece_bytes: max_message_bytes.min(piece),
            is_striped: settings.multirail != Multirail::None,
            tag_bits,
            number_bits: bits - tag_bits,
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Address {
    protocol: Protocol,
    number: u64,
    /// An endpoint for each NIC.
    names: Vec<Vec<u8>>,
    /// The NICs in words, and the fabric of the first.
    nics: String,
    network: String,
}

/// What is kept of a peer's [`Address`].
struct Remote {
    number: u64,
    ports: PeerPorts,
    retry: Retry,
    /// Why the provider must be given no more sends to it.
    failure: Option<Error>,
    /// Whether this process has sent it a piece, and whether it has sent one here.
    has_got_piece: bool,
    wants_offers: bool,
}

pub struct Ofi {
    rails: ManuallyDrop<Rails>,
    own: Address,
    peers: Vec<Remote>,
    peer_by_number: HashMap<u64, Peer>,
    direct_from: Option<usize>,
    preposted_receives: usize,
    /// Whether this process has a zero-copy port to offer.
    offers_port: bool,
    due_offers: Vec<Peer>,
    offered_generation: u64,
    /// Whether the provider has `FI_HMEM`, and how many copies it has made to or from a device.
    has_hmem: bool,
    copies: u64,
    wakeup: Wakeup,
    /// When the provider last began to refuse a peer's sends.
    busy_since: Option<Instant>,
    quirks: Quirks,
    /// Whether the provider would end the process on meeting a NIC of another fabric.
    needs_one_network: bool,
    /// `ofi_rxm` confirms no small send, whatever the flags ask. Over TCP, credit for a sender that has exited
    /// would reset the connection that still holds its last messages, so credit gets another.
    keeps_credit_apart: bool,
}

/// The provider and NICs that this process would use, in words.
pub fn survey(settings: &Settings) -> Result<String> {
    let providers = provider::providers(settings)?;
    let mut names: Vec<_> = providers.iter().map(|provider| provider.nic().name).collect();
    names.sort();
    names.dedup();
    Ok(format!("{} offers {} on {}", providers[0].library, providers[0].provider(), names.join(", ")))
}

/// The provider of a real fabric, which makes `ofi` the default, or why there is none.
pub fn real_fabric(settings: &Settings) -> Result<String> {
    // Some builds take a fifth of a second to load.
    if rdma_devices().is_empty() && settings.environment.get("FI_PROVIDER").is_none() {
        return Err(error!(Unsupported, "the host has no RDMA device"));
    }
    let Some(best) = provider::providers(settings)?.into_iter().find(|provider| !provider.nic().down) else {
        return Err(error!(Unsupported, "the links of all NICs are down"));
    };
    if !best.is_real_fabric() {
        return Err(error!(Unsupported, "the best provider of {} is {}", best.library, best.provider()));
    }
    Ok(best.provider())
}

pub fn open(settings: &Settings, placement: &Placement) -> Result<Ofi> {
    let providers = provider::providers(settings)?;
    let _inside = library::enter()?;
    let nics: Vec<_> = providers.iter().map(ProviderInfo::nic).collect();
    let chosen = nic::choose(settings, &nics, placement)?;
    let mut providers: Vec<_> = providers.into_iter().map(Some).collect();
    let providers: Vec<_> = chosen.iter().filter_map(|&at| providers[at].take()).collect();
    let protocol = Protocol::of(settings, &providers)?;
    let library = providers[0].library;
    let names: Vec<_> = chosen.iter().map(|&at| nics[at].name.as_str()).collect();
    log!(Info, "{library}: provider {} on {}", protocol.provider, names.join(", "));
    let nics: Vec<_> =
        names.iter().zip(&providers).map(|(name, it)| format!("{name} ({})", it.network())).collect();
    let (quirks, network) = (providers[0].quirks(), providers[0].network());

    let keeps_credit_apart = !quirks.is_real_fabric() && protocol.provider.ends_with(";ofi_rxm");
    let open = |provider| Domain::open(provider, placement.ranks);
    let domains = providers.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    let lends = quirks.takes_callers_memory && library.is_fork_safe;
    let direct_from =
        lends.then(|| if domains[0].needs_registration() { REGISTERED_DIRECT_FROM } else { DIRECT_FROM });
    // They must leave room for the receives that their senders may be waiting for.
    let receive_queue = domains.iter().map(|domain| domain.provider.queue_sizes()[1]).min().unwrap_or(0);
    let preposted_receives = if lends { receive_queue / 4 } else { 0 };
    let is_routed =
        ["PSM3_ALLOW_ROUTERS", "PSM3_SUBNETS"].iter().any(|name| settings.environment.get(name).is_some());
    let has_hmem = domains.iter().all(|domain| domain.provider.has_hmem());
    let rails = Rails::open(domains)?;
    let names = rails.names(MAIN_PORT)?;
    let offer_bytes = HEADER + OFFER_OVERHEAD + names.iter().map(|name| name.len() + 2).sum::<usize>();
    // A second endpoint would have connections of its own to make.
    let offers_port = lends && !quirks.connects_in_send && offer_bytes <= protocol.eager_bytes;
    let number = placement.number & ((1 << protocol.number_bits) - 1);
    Ok(Ofi {
        rails: ManuallyDrop::new(rails),
        own: Address { protocol, number, names, nics: nics.join(", "), network },
        peers: Vec::new(),
        peer_by_number: HashMap::new(),
        direct_from,
        preposted_receives,
        offers_port,
        due_offers: Vec::new(),
        offered_generation: 0,
        has_hmem: has_hmem && offers_port,
        copies: 0,
        wakeup: Wakeup::new()?,
        busy_since: None,
        quirks,
        needs_one_network: quirks.connects_in_send && !is_routed,
        keeps_credit_apart,
    })
}

impl Ofi {
    /// An epoll set that becomes ready when a rank that has armed this network should wake.
    pub fn wakeup(&self) -> Arc<Uninherited> {
        self.wakeup.set.clone()
    }
}

impl Drop for Ofi {
    fn drop(&mut self) {
        if let Ok(_inside) = library::enter() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.rails) };
        }
    }
}
