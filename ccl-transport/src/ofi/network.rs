//! What the adapter asks of libfabric.

use super::{
    Address, Ofi, Protocol, Remote, abi, library,
    ports::{Offer, PeerPorts},
    rails::{Destination, Route},
    retry::{EAGER_TIME, Retry},
};
use crate::net::{
    Completion, EAGER_TAG, Fabric, Limits, MAIN_PORT, Network, PORTS, Peer, Port, Posted, Region, Sending,
    Span, Token, set_entry, split_port,
};
use ccl_core::transport::{DeviceInterface, DeviceMemory};
use ccl_core::{Result, error};
use std::{ptr::NonNull, time::Instant};

impl Ofi {
    fn tag(&self, number: u64, tag: u32) -> u64 {
        number << self.own.protocol.tag_bits | u64::from(tag)
    }

    /// Both ends take the same place in their lists of NICs.
    fn rail(&self, peer: Peer, tag: u32) -> usize {
        tag as usize % self.own.names.len().min(self.peers[peer].ports.names[MAIN_PORT].len())
    }

    /// The flag that says when a send is complete.
    ///
    /// A NIC acknowledges for nothing, but in software that would double a small message's cost. The kernel sends
    /// what it has even after an exit, unless credit or an offer comes back, which resets the connection.
    fn completion(&self, to: Peer, tag: u32, how: Sending) -> u64 {
        let Remote { ports, has_got_piece, .. } = &self.peers[to];
        let expects_offer = self.offers_port && *has_got_piece && !ports.has_offered();
        if self.quirks.is_real_fabric() || tag != EAGER_TAG || how == Sending::Ahead || expects_offer {
            abi::FI_TRANSMIT_COMPLETE
        } else {
            abi::FI_INJECT_COMPLETE
        }
    }

    /// The present offer. Without a zero-copy port it sends pieces back to the main one.
    fn offer(&mut self) -> Result<Vec<u8>> {
        let _inside = library::enter()?;
        let port = self.rails.zero_copy_port().unwrap_or(MAIN_PORT);
        let offer = Offer { generation: self.rails.generation(), port, names: self.rails.names(port)? };
        Ok(postcard::to_stdvec(&offer).unwrap_or_default())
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
            ports: PORTS,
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
        if self
            .peer_by_number
            .get(&number)
            .is_some_and(|&other| self.peers[other].ports.names[MAIN_PORT] != names)
        {
            return Err(error!(
                Startup,
                "two processes drew the same number for libfabric's tags: start again"
            ));
        }
        library::enter().and_then(|_inside| self.rails.add_peer(peer, &names))?;
        self.peer_by_number.insert(number, peer);
        let (ports, retry) = (PeerPorts::new(names), Retry::default());
        set_entry(
            &mut self.peers,
            peer,
            Remote { number, ports, retry, failure: None, has_got_piece: false, wants_offers: false },
        );
        Ok(())
    }

    fn remove_peer(&mut self, peer: Peer) {
        self.peer_by_number.remove(&self.peers[peer].number);
        self.peers[peer].wants_offers = false;
        self.due_offers.retain(|&due| due != peer);
        if let Ok(_inside) = library::enter() {
            self.rails.remove_peer(peer);
        }
    }

    fn port(&mut self, to: Peer) -> Port {
        let port = self.peers[to].ports.current;
        // The pieces leave through our own zero-copy port.
        let is_usable = port != MAIN_PORT
            && self.offers_port
            && library::enter().and_then(|_inside| self.rails.zero_copy_port()).is_ok();
        if is_usable { port } else { MAIN_PORT }
    }

    fn next_offer(&mut self) -> Option<(Peer, Vec<u8>)> {
        if self.offered_generation != self.rails.generation() {
            self.offered_generation = self.rails.generation();
            self.due_offers = (0..self.peers.len()).filter(|&peer| self.peers[peer].wants_offers).collect();
        }
        let peer = self.due_offers.pop()?;
        Some((peer, self.offer().ok()?))
    }

    fn accept_offer(&mut self, from: Peer, offer: &[u8]) {
        self.peers[from].ports.accept(offer);
    }

    fn register(&mut self, data: NonNull<u8>, len: usize) -> Result<Region> {
        library::enter().and_then(|_inside| self.rails.register(Span { data, len, region: None }))
    }

    fn deregister(&mut self, region: Region) {
        if let Ok(_inside) = library::enter() {
            self.rails.deregister(region);
        }
    }

    fn takes_device_memory(&self, interface: DeviceInterface) -> bool {
        // A call of CUDA's, even a copy, can wait for the kernel that waits for the message.
        self.has_hmem && (interface != DeviceInterface::Cuda || self.rails.avoids_cuda_calls())
    }

    fn register_device_memory(&mut self, memory: DeviceMemory) -> Result<()> {
        library::enter().and_then(|_inside| self.rails.register_device_memory(memory))
    }

    fn deregister_device_memory(&mut self, address: u64) {
        if let Ok(_inside) = library::enter() {
            self.rails.deregister_device_memory(address);
        }
    }

    fn is_device_memory(&self, data: *const u8) -> bool {
        self.rails.is_device_memory(data)
    }

    unsafe fn copy_through_nic(&mut self, from: Span, to: Span) -> Result<()> {
        let _inside = library::enter()?;
        let piece_bytes = self.own.protocol.piece_bytes;
        for offset in (0..from.len).step_by(piece_bytes) {
            let len = piece_bytes.min(from.len - offset);
            // SAFETY: the offset is inside both spans.
            let part = |span: Span| Span { data: unsafe { span.data.add(offset) }, len, ..span };
            // No eager message goes to the zero-copy port, and the count keeps a failed copy from the next.
            self.copies = (self.copies + 1) % (1 << self.own.protocol.number_bits);
            let tag = self.tag(self.copies, EAGER_TAG);
            // SAFETY: by the caller.
            unsafe { self.rails.copy(part(from), part(to), tag) }?;
        }
        Ok(())
    }

    unsafe fn send(&mut self, to: Peer, tag: u32, span: Span, how: Sending, token: Token) -> Result<Posted> {
        let _inside = library::enter()?;
        let (their_port, tag) = split_port(tag);
        let is_apart = their_port != MAIN_PORT || how == Sending::Credit && self.keeps_credit_apart;
        let port = if is_apart { self.rails.zero_copy_port()? } else { MAIN_PORT };
        let number = if tag == EAGER_TAG { self.peers[to].number } else { self.own.number };
        let (rail, completion) = (self.rail(to, tag), self.completion(to, tag, how));
        let wire_tag = self.tag(number, tag);
        let Remote { ports, retry, failure, has_got_piece, .. } = &mut self.peers[to];
        if let Some(cause) = failure {
            return Err(cause.clone());
        }
        *has_got_piece |= tag != EAGER_TAG;
        let destination = Destination { name: &ports.names[their_port][rail], completion };
        let route = Route { rail, port, peer: Some(to), tag: wire_tag, to: Some(destination) };
        // SAFETY: by the caller.
        let posted = retry.attempt(|| unsafe { self.rails.post(route, span, token) });
        self.busy_since = self.busy_since.max(retry.busy_since());
        if self.quirks.mishandles_dead_peers {
            *failure = posted.clone().err();
        }
        posted
    }

    unsafe fn receive(&mut self, from: Option<Peer>, tag: u32, span: Span, token: Token) -> Result<Posted> {
        let _inside = library::enter()?;
        let (port, tag) = split_port(tag);
        if let Some(peer) = from.filter(|_| self.offers_port) {
            let is_first = !std::mem::replace(&mut self.peers[peer].wants_offers, true);
            // A peer that uses a closed port may have missed the last offer.
            if is_first || !self.rails.is_open(port) {
                self.due_offers.push(peer);
            }
        }
        let (rail, number) =
            from.map_or((0, self.own.number), |peer| (self.rail(peer, tag), self.peers[peer].number));
        let route = Route { rail, port, peer: from, tag: self.tag(number, tag), to: None };
        // SAFETY: by the caller.
        unsafe { self.rails.post(route, span, token) }
    }

    fn poll(&mut self, _: Option<Peer>, completions: &mut Vec<Completion>) -> Result<()> {
        library::enter().and_then(|_inside| self.rails.poll(completions))
    }

    fn arm(&mut self) -> bool {
        // Nothing says when a provider that is connecting will take a send.
        if self.busy_since.is_some_and(|since| Instant::now() < since + EAGER_TIME) {
            return false;
        }
        let Ok(_inside) = library::enter() else { return false };
        self.rails.prepare_to_sleep().is_some_and(|queues| self.wakeup.arm(queues))
    }

    fn disarm(&mut self) {
        self.wakeup.disarm();
    }

    fn cancel(&mut self, token: Token) {
        if let Ok(_inside) = library::enter() {
            self.rails.cancel(token);
        }
    }

    fn disregard(&mut self, token: Token) {
        self.rails.disregard(token);
    }

    fn reclaim(&mut self, token: Token) -> bool {
        library::enter().map_or(true, |_inside| self.rails.reclaim(token))
    }
}
