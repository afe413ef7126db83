//! The `ofi` network: libfabric's tagged messages on reliable, unconnected endpoints.
//!
//! A tag holds a process's number above the adapter's tag: the receiver's for an eager message, the sender's for a
//! piece. So no provider needs to match by source or keep any order.

mod abi;
mod fork;
mod library;
mod nic;
mod objects;
mod provider;
mod quirks;
mod rails;
mod retry;

pub use nic::rdma_devices;

use crate::net::{
    Completion, EAGER_TAG, Fabric, HEADER, Limits, Network, Peer, Posted, Region, Sending, Span, Token,
    set_entry,
};
use ccl_core::{Result, Settings, error, log, settings::Multirail};
use objects::Domain;
use provider::ProviderInfo;
use quirks::Quirks;
use rails::{Destination, Rails, Route};
use retry::Retry;
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, mem::ManuallyDrop, net::IpAddr, ptr::NonNull};

/// What most providers send without a rendezvous.
const EAGER_BYTES: usize = 16 << 10;
/// On the `tcp` provider each further message costs system calls.
const TCP_EAGER_BYTES: usize = HEADER + (64 << 10);
const STRIPE_BYTES: usize = 128 << 10;
/// The size from which skipping a copy pays, and from which it also pays for a registration.
const DIRECT_FROM: usize = 128 << 10;
const REGISTERED_DIRECT_FROM: usize = 256 << 10;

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
        let piece = if settings.multirail == Multirail::None {
            providers[0].quirks().message_bytes
        } else {
            STRIPE_BYTES
        };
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
    names: Vec<Vec<u8>>,
    retry: Retry,
}

pub struct Ofi {
    rails: ManuallyDrop<Rails>,
    own: Address,
    peers: Vec<Remote>,
    peer_by_number: HashMap<u64, Peer>,
    direct_from: Option<usize>,
    preposted_receives: usize,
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
    // Software copies anyway, and the shm provider's receivers read the sender's memory even after its endpoint has
    // closed. PSM3 keeps what comes before its receive in a copy of its own, even over Ethernet.
    let lends = (quirks.is_real_fabric() || protocol.provider == "psm3") && library.is_fork_safe;
    let direct_from =
        lends.then(|| if domains[0].needs_registration() { REGISTERED_DIRECT_FROM } else { DIRECT_FROM });
    // They must leave room for the receives that their senders may be waiting for.
    let receive_queue = domains.iter().map(|domain| domain.provider.queue_sizes()[1]).min().unwrap_or(0);
    let preposted_receives = if lends { receive_queue / 4 } else { 0 };
    let is_routed =
        ["PSM3_ALLOW_ROUTERS", "PSM3_SUBNETS"].iter().any(|name| settings.environment.get(name).is_some());
    let (rails, names) = Rails::open(domains)?;
    let number = placement.number & ((1 << protocol.number_bits) - 1);
    Ok(Ofi {
        rails: ManuallyDrop::new(rails),
        own: Address { protocol, number, names, nics: nics.join(", "), network },
        peers: Vec::new(),
        peer_by_number: HashMap::new(),
        direct_from,
        preposted_receives,
        quirks,
        needs_one_network: quirks.connects_in_send && !is_routed,
        keeps_credit_apart,
    })
}

impl Ofi {
    fn tag(&self, number: u64, tag: u32) -> u64 {
        number << self.own.protocol.tag_bits | u64::from(tag)
    }

    /// Both ends take the same place in their lists of NICs.
    fn rail(&self, peer: Peer, tag: u32) -> usize {
        tag as usize % self.own.names.len().min(self.peers[peer].names.len())
    }
}

// SAFETY: it uses each buffer within its length, and only until it reports the end.
unsafe impl Network for Ofi {
    fn name(&self) -> String {
        format!("ofi ({})", self.own.protocol.provider)
    }

    fn limits(&self) -> Limits {
        let Protocol { eager_bytes, piece_bytes, tag_bits, .. } = self.own.protocol;
        let direct_from = self.direct_from;
        Limits {
            message_bytes: self.quirks.message_bytes,
            eager_bytes,
            piece_bytes,
            max_tag: (1 << tag_bits) - 1,
            direct_from,
            preposted_receives: self.preposted_receives,
            callers_only: false,
        }
    }

    fn fabric(&self) -> Option<Fabric> {
        let (nics, is_striped) = (self.own.nics.clone(), self.own.protocol.is_striped);
        Some(Fabric { nics, is_striped, needs_all_connections: self.quirks.connects_in_send })
    }

    fn pins_memory(&self) -> bool {
        self.quirks.is_real_fabric()
    }

    fn address(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.own).unwrap_or_default()
    }

    fn add_peer(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let Address { protocol, number, names, nics, network } = postcard::from_bytes(address)
            .ok()
            .filter(|address: &Address| !address.names.is_empty())
            .ok_or_else(|| error!(Mismatch, "its address is not one of libfabric"))?;
        if protocol != self.own.protocol {
            return Err(error!(
                Mismatch,
                "libfabric is set up differently there, {protocol:?}, and here, {:?}: \
                 give all ranks the same FI_PROVIDER and CCL_MNIC",
                self.own.protocol
            ));
        }
        if self.needs_one_network && network != self.own.network {
            let (provider, own) = (&protocol.provider, &self.own.nics);
            return Err(error!(
                Startup,
                "{provider} cannot connect its NIC {nics} with {own} here, which is on another network: choose \
                 others with CCL_MNIC_NAME, or set PSM3_ALLOW_ROUTERS=1"
            ));
        }
        if self.peer_by_number.get(&number).is_some_and(|&other| self.peers[other].names != names) {
            return Err(error!(
                Startup,
                "two processes drew the same number for libfabric's tags: start again"
            ));
        }
        library::enter().and_then(|_inside| self.rails.add_peer(peer, &names))?;
        self.peer_by_number.insert(number, peer);
        set_entry(&mut self.peers, peer, Remote { number, names, retry: Retry::default() });
        Ok(())
    }

    fn remove_peer(&mut self, peer: Peer) {
        let number = self.peers[peer].number;
        self.peer_by_number.remove(&number);
        let tags = self.tag(number, 0)..=self.tag(number, self.limits().max_tag);
        if let Ok(_inside) = library::enter() {
            self.rails.remove_peer(peer, tags);
        }
    }

    fn register(&mut self, data: NonNull<u8>, len: usize) -> Result<Region> {
        library::enter().and_then(|_inside| self.rails.register(data, len))
    }

    fn deregister(&mut self, region: Region) {
        if let Ok(_inside) = library::enter() {
            self.rails.deregister(region);
        }
    }

    unsafe fn send(&mut self, to: Peer, tag: u32, span: Span, how: Sending, token: Token) -> Result<Posted> {
        let number = if tag == EAGER_TAG { self.peers[to].number } else { self.own.number };
        // A NIC acknowledges for nothing, but software would double a small message's cost. The kernel has it by
        // then, and sends it even after an exit, unless something comes back that resets the connection.
        let is_safe_unconfirmed = !self.quirks.is_real_fabric() && tag == EAGER_TAG && how != Sending::Ahead;
        let completion =
            if is_safe_unconfirmed { abi::FI_INJECT_COMPLETE } else { abi::FI_TRANSMIT_COMPLETE };
        // What has no region leaves through the second endpoint.
        let is_apart = how == Sending::Credit && self.keeps_credit_apart;
        let span = Span { region: span.region.filter(|_| !is_apart), ..span };
        let (rail, is_piece, tag) = (self.rail(to, tag), tag != EAGER_TAG, self.tag(number, tag));
        let Remote { names, retry, .. } = &mut self.peers[to];
        let route =
            Route { rail, tag, is_piece, to: Some(Destination { peer: to, name: &names[rail], completion }) };
        // SAFETY: by the caller.
        retry.attempt(|| library::enter().and_then(|_inside| unsafe { self.rails.post(route, span, token) }))
    }

    unsafe fn receive(&mut self, from: Option<Peer>, tag: u32, span: Span, token: Token) -> Result<Posted> {
        let (rail, number) =
            from.map_or((0, self.own.number), |peer| (self.rail(peer, tag), self.peers[peer].number));
        let route = Route { rail, tag: self.tag(number, tag), is_piece: from.is_some(), to: None };
        // SAFETY: by the caller.
        library::enter().and_then(|_inside| unsafe { self.rails.post(route, span, token) })
    }

    fn poll(&mut self, _: Option<Peer>, completions: &mut Vec<Completion>) -> Result<()> {
        library::enter().and_then(|_inside| self.rails.poll(completions))
    }

    fn cancel(&mut self, token: Token) {
        if let Ok(_inside) = library::enter() {
            self.rails.cancel(token);
        }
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
