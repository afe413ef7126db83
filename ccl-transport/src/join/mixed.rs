//! The transport of a rank that has neighbours in shared memory and others across a network.

use crate::{net::NetTransport, shm::Shm};
use ccl_core::transport::{Delivery, DeviceNetwork, Message, Token, Transport};
use ccl_core::{Result, Topology};
use std::{ptr::NonNull, sync::Arc};

pub struct Mixed {
    pub near: Shm,
    pub far: NetTransport,
    pub topology: Arc<Topology>,
    pub host: usize,
}

impl Mixed {
    #[inline]
    fn is_near(&self, peer: usize) -> bool {
        self.topology.host_of(peer) == self.host
    }

    #[inline]
    fn way(&mut self, peer: usize) -> &mut dyn Transport {
        if self.is_near(peer) { &mut self.near } else { &mut self.far }
    }
}

// SAFETY: it only passes on what another transport lends.
unsafe impl Transport for Mixed {
    fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.way(peer).reserve(peer, len)
    }

    fn reserve_reply(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.way(peer).reserve_reply(peer, len)
    }

    fn publish(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        self.way(peer).publish(peer, len)
    }

    fn is_lendable(&mut self, data: NonNull<u8>, len: usize) -> bool {
        self.near.is_lendable(data, len)
    }

    fn lend(&mut self, peer: usize, data: NonNull<u8>, len: usize) -> Result<Option<NonNull<u8>>> {
        self.way(peer).lend(peer, data, len)
    }

    fn commit(&mut self, peer: usize, len: usize, stamp: u64) -> Result<()> {
        self.way(peer).commit(peer, len, stamp)
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Message>> {
        self.way(peer).peek(peer)
    }

    fn release(&mut self, peer: usize) -> Result<()> {
        self.way(peer).release(peer)
    }

    fn poll(&mut self) -> Result<Option<usize>> {
        Ok(self.near.poll()?.or(self.far.poll()?))
    }

    fn any_waiting(&mut self, first: usize) -> Result<Option<usize>> {
        let found = self.near.any_waiting(first)?.into_iter().chain(self.far.any_waiting(first)?);
        Ok(found.min_by_key(|peer| peer.wrapping_sub(first)))
    }

    fn cancel(&mut self) {
        self.near.cancel();
        self.far.cancel();
    }

    fn prefers_direct(&self, peer: usize, len: usize) -> bool {
        !self.is_near(peer) && self.far.prefers_direct(peer, len)
    }

    fn device_network(&self) -> Option<Arc<dyn DeviceNetwork>> {
        self.far.device_network()
    }

    unsafe fn post_send(
        &mut self,
        peer: usize,
        data: *const u8,
        len: usize,
        stamp: u64,
    ) -> Result<Option<Token>> {
        // SAFETY: by the caller's promise.
        unsafe { self.way(peer).post_send(peer, data, len, stamp) }
    }

    fn test_send(&mut self, peer: usize, token: Token) -> Result<bool> {
        self.way(peer).test_send(peer, token)
    }

    unsafe fn post_receive(
        &mut self,
        peer: usize,
        ahead: usize,
        data: Option<NonNull<u8>>,
        len: usize,
        stamp: u64,
    ) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.way(peer).post_receive(peer, ahead, data, len, stamp) }
    }

    unsafe fn expect(&mut self, peer: usize, data: NonNull<u8>, len: usize, stamp: u64) {
        // SAFETY: by the caller's promise.
        unsafe { self.way(peer).expect(peer, data, len, stamp) }
    }

    fn test_receive(&mut self, peer: usize) -> Result<Delivery> {
        self.way(peer).test_receive(peer)
    }
}
