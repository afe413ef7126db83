//! Where a body goes, and when its receive begins.
//!
//! A body whose receive the caller has posted goes there as soon as its header has been checked. Once one header
//! has shown that the peer is in the same call, and if the [tags](super::tags) can be predicted, the receive begins
//! before the header. Any other body is left in the network for a moment, in case the caller still posts, and is then
//! staged. One for a device is left longer, since staging it takes a second pass through the NIC.

use super::{
    EAGER_TAG, Loss, Peer,
    header::{CREDIT, Header, OFFER, TransportId},
    queue::{Inbound, Payload, PostedReceive},
    state::{Announced, State},
    transfers::{Route, Transfer, TransferKind},
    with_port,
};
use ccl_core::{Error, ErrorKind, Result};
use std::{
    ptr::NonNull,
    time::{Duration, Instant},
};

/// How long a body waits for a receive into device memory.
const DEVICE_RECEIVE_WAIT: Duration = Duration::from_millis(100);

impl State {
    pub fn post_receive(&mut self, route: Route, ahead: usize, posted: PostedReceive) -> Result<()> {
        let is_on_device =
            posted.data.is_some_and(|data| self.transfers.network.is_device_memory(data.as_ptr()));
        let queue = self.queue(route);
        queue.receives_on_device = is_on_device;
        let sequence = queue.released.wrapping_add(ahead as u32);
        let Some(slot) = queue.slot(sequence).filter(|slot| slot.posted.is_none()) else { return Ok(()) };
        slot.posted = Some(posted);
        self.begin_posted(route)?;
        self.handle_completions()
    }

    /// Begins those of a queue's posted receives that can begin.
    fn begin_posted(&mut self, route: Route) -> Result<()> {
        let limits = self.transfers.limits;
        for ahead in 0..self.queue(route).received.len() {
            let queue = self.queue(route);
            let Some(PostedReceive { data, len, stamp }) = queue.received[ahead].posted else { continue };
            if let Some(message) = &queue.received[ahead].message {
                if let Payload::Coming(transfer) = message.payload
                    && (message.len, message.stamp) == (len, stamp)
                {
                    self.begin(transfer, data)?;
                }
                continue;
            }
            let is_certain = queue.last_stamp == Some(stamp) && !limits.is_eager(len);
            let Some(block) = queue.peer_tags.filter(|_| is_certain) else { continue };
            let sequence = queue.released.wrapping_add(ahead as u32);
            let tag = with_port(queue.last_port, limits.tag_in_block(block, sequence));
            let pieces = limits.pieces(len);
            if self.transfers.preposted_pieces() + pieces as usize > limits.preposted_receives {
                continue;
            }
            let mut transfer = Transfer::new(TransferKind::ReceiveBody { sequence, tag }, route, len);
            transfer.pieces = pieces;
            transfer.is_preposted = true;
            let transfer = self.transfers.open.insert(transfer);
            self.transfers.fetch(transfer, data).inspect_err(|_| _ = self.transfers.open.remove(transfer))?;
            let message =
                Inbound { len, stamp, payload: Payload::Coming(transfer), predicted_tag: Some(tag) };
            self.queue(route).received[ahead].message = Some(message);
        }
        Ok(())
    }

    /// Begins to receive an announced body, into `direct` or else a staging buffer, unless that has been done.
    fn begin(&mut self, transfer: usize, direct: Option<NonNull<u8>>) -> Result<()> {
        let Some(place) = self.announced.iter().position(|it| it.transfer == transfer) else { return Ok(()) };
        self.transfers.fetch(transfer, direct)?;
        self.announced.swap_remove(place);
        Ok(())
    }

    pub fn stage(&mut self, transfer: usize) -> Result<()> {
        self.begin(transfer, None)?;
        self.handle_completions()
    }

    /// Stages the bodies that nobody has asked for since the last full poll.
    pub fn stage_passed_over(&mut self) -> Result<()> {
        while let Some(body) = self.announced.iter().find(|body| body.passed_over && !body.is_kept()) {
            self.stage(body.transfer)?;
        }
        self.announced.iter_mut().for_each(|body| body.passed_over = true);
        Ok(())
    }

    /// Stages the bodies announced by `peer`, which may be in the way of a message that is wanted.
    pub fn stage_from(&mut self, peer: Peer) -> Result<()> {
        while let Some(body) = self
            .announced
            .iter()
            .find(|it| self.transfers.open[it.transfer].route.peer == peer && !it.is_kept())
        {
            self.stage(body.transfer)?;
        }
        Ok(())
    }

    /// Begins to take back all of the caller's memory from a transport.
    pub fn cancel(&mut self, owner: TransportId) {
        let queues = self.queues.get_mut(&owner).into_iter().flat_map(|queues| queues.values_mut());
        for queue in queues {
            queue.expected.clear();
            for slot in &mut queue.received {
                slot.posted = None;
                slot.message
                    .take_if(|it| it.predicted_tag.is_some() && matches!(it.payload, Payload::Coming(_)));
            }
        }
        self.transfers.cancel(owner);
    }

    pub fn finish_body(&mut self, transfer: &mut Transfer, sequence: u32, failure: Option<Error>) {
        let Some(queue) = self.open_queue(transfer.route) else { return };
        // Its port was closed before any header had come, so the peer will use another.
        if transfer.is_preposted && failure.as_ref().is_some_and(|cause| cause.kind() == ErrorKind::Aborted) {
            queue.peer_tags = None;
            return queue.slot(sequence).into_iter().for_each(|slot| slot.message = None);
        }
        if let Some(message) = queue.slot(sequence).and_then(|slot| slot.message.as_mut()) {
            message.payload = match failure {
                None => transfer.buffer.take().map_or(Payload::Delivered, Payload::Staged),
                Some(_) => Payload::Lost,
            };
        }
        queue.loss = queue.loss.take().or(failure.map(Loss::now));
    }

    /// Puts an eager message in its queue. One that makes no sense is dropped.
    pub fn dispatch(&mut self, eager: &mut Transfer) -> Result<()> {
        let Some(span) = eager.buffer.as_ref().map(|buffer| buffer.span(0, eager.len)) else { return Ok(()) };
        // SAFETY: the network has written this much, and is done with the buffer.
        let bytes = unsafe { std::slice::from_raw_parts(span.data.as_ptr(), span.len) };
        let limits = self.transfers.limits;
        let Some(header) = Header::parse(bytes, &limits) else { return Ok(()) };
        let Some(&peer) = self.numbers.get(&header.sender) else { return Ok(()) };
        if header.kind == OFFER {
            self.transfers.network.accept_offer(peer, &bytes[size_of::<Header>()..]);
            return Ok(());
        }
        let route = Route { owner: header.to, rank: header.from, peer };
        if header.kind == CREDIT {
            self.open_queue(route).into_iter().for_each(|queue| queue.refund(header.credit));
            return Ok(());
        }
        if !self.queues.contains_key(&header.to) && self.closed.contains(&header.to) {
            // Its body is still received, so that it holds up nothing else.
            self.announce(route, &header);
            return Ok(());
        }
        let queue = self.queue(route);
        if queue.peer != peer {
            return Ok(());
        }
        queue.refund(header.credit);
        queue.last_stamp = Some(header.stamp);
        if header.tag != EAGER_TAG {
            queue.last_port = header.port.into();
        }
        queue.peer_tags = queue.peer_tags.or_else(|| limits.block_of(header.tag, header.sequence));
        let Some(slot) = queue.slot(header.sequence) else { return Ok(()) };
        if slot.message.as_ref().is_some_and(|message| message.predicted_tag.is_none()) {
            return Ok(());
        }
        let predicted = slot.message.take();
        let payload = match predicted.and_then(|predicted| self.confirm(route, &header, predicted)) {
            Some(payload) => Some(payload),
            None => self.announce(route, &header).or_else(|| eager.buffer.take().map(Payload::Staged)),
        };
        let queue = self.queue(route);
        let expected = queue.expected.iter().position(|it| it.stamp == header.stamp);
        let expected = expected.map(|place| queue.expected.swap_remove(place));
        if let Some((slot, payload)) = queue.slot(header.sequence).zip(payload) {
            slot.posted = expected.or(slot.posted);
            slot.message =
                Some(Inbound { len: header.len as usize, stamp: header.stamp, payload, predicted_tag: None });
        }
        if queue.received.iter().any(|slot| slot.posted.is_some()) {
            self.begin_posted(route)
        } else {
            Ok(())
        }
    }

    /// Gives how many came before.
    fn count_header(&mut self, peer: Peer) -> u64 {
        self.peers[peer].headers += 1;
        self.peers[peer].headers - 1
    }

    /// Notes that a message has come, and gives the state of its body if it has one.
    fn announce(&mut self, route: Route, header: &Header) -> Option<Payload> {
        let earlier_headers = self.count_header(route.peer);
        if header.tag == EAGER_TAG {
            return None;
        }
        let kind = TransferKind::ReceiveBody { sequence: header.sequence, tag: header.first_tag() };
        let mut transfer = Transfer::new(kind, route, header.len as usize);
        transfer.pieces = header.pieces.into();
        transfer.earlier_headers = Some(earlier_headers);
        let transfer = self.transfers.open.insert(transfer);
        let is_for_device = self.open_queue(route).is_some_and(|queue| queue.receives_on_device);
        let kept_until = is_for_device.then(|| Instant::now() + DEVICE_RECEIVE_WAIT);
        self.announced.push(Announced { transfer, passed_over: false, kept_until });
        Some(Payload::Coming(transfer))
    }

    /// The state of a body whose receive was preposted, if its header is as predicted.
    fn confirm(&mut self, route: Route, header: &Header, predicted: Inbound) -> Option<Payload> {
        let Inbound { len, stamp, payload, predicted_tag } = predicted;
        let is_right =
            (len, stamp, predicted_tag) == (header.len as usize, header.stamp, Some(header.first_tag()));
        let Payload::Coming(index) = payload else {
            self.count_header(route.peer);
            return Some(if is_right { payload } else { Payload::Lost });
        };
        if !is_right {
            self.transfers.abandon(index);
            return None;
        }
        self.transfers.open[index].is_preposted = false;
        self.transfers.open[index].earlier_headers = Some(self.count_header(route.peer));
        Some(payload)
    }
}
