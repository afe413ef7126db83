//! A receive and its message come together, whichever is first.

use super::protocol::{Body, Header, protocol_error};
use super::{PointToPoint, Transfer};
use crate::{Call, ErrorExt, Result, comm::Comm, error, flight_recorder::Lane};
use std::ptr::NonNull;

impl PointToPoint {
    pub(super) fn send_to_self(&mut self, comm: &Comm, send: Transfer) -> Result<()> {
        let data = match send.bytes {
            0 => &[],
            // SAFETY: promised to `post`.
            bytes => unsafe { std::slice::from_raw_parts(send.data, bytes) },
        };
        let result = self.arrive(comm, comm.rank, send.header, Body::Eager(data));
        comm.finish(Lane::PointToPoint, &send.outcome, result.clone().map(|()| None));
        result
    }

    pub(super) fn post_receive(&mut self, comm: &Comm, receive: Transfer) -> Result<()> {
        let (tag, peer) = (receive.header.tag, receive.peer);
        if let Some((source, header, body)) = self.unexpected.take(tag, peer) {
            return self.deliver(comm, receive, source, header, body);
        }
        *self.posted(peer) += 1;
        self.receives.insert(tag, peer, receive.number, receive);
        Ok(())
    }

    pub(super) fn arrive(
        &mut self,
        comm: &Comm,
        source: usize,
        header: Header,
        body: Body<&[u8]>,
    ) -> Result<()> {
        if let Some(receive) = self.receives.take_receive(header.tag, source) {
            *self.posted(receive.peer) -= 1;
            return self.deliver(comm, receive, source, header, body);
        }
        self.unexpected.insert(source, self.clock, header, body)
    }

    /// The count of unmatched receives from `peer`.
    fn posted(&mut self, peer: usize) -> &mut usize {
        if peer == Call::ANY_SOURCE {
            &mut self.any_source_receives
        } else {
            &mut self.peers.entry(peer).or_default().posted
        }
    }

    fn deliver(
        &mut self,
        comm: &Comm,
        mut receive: Transfer,
        source: usize,
        sent: Header,
        body: Body<impl AsRef<[u8]>>,
    ) -> Result<()> {
        let result = match (sent.difference(receive.header), body) {
            (Some((name, [sent, wanted])), _) => {
                let (tag, rank) = (receive.header.tag, comm.rank);
                let text = format!("{name} is {sent} on rank {source} but {wanted} on rank {rank}");
                Err(error!(Mismatch, "recv with tag {tag}: {text}").blaming(source))
            }
            (None, Body::Eager(data)) => fill(comm, &receive, source, data.as_ref()),
            (None, Body::Rts(number)) => {
                let state = self.peers.entry(source).or_default();
                state.cts_to_send.push_back(number);
                receive.number = number;
                receive.peer = source;
                self.data_path.expect(&receive, super::message_bytes(comm, source));
                state.receiving.push_back(receive);
                return Ok(());
            }
        };
        let result = result.map_err(|error| comm.fail(error));
        comm.finish(Lane::PointToPoint, &receive.outcome, result.clone().map(|()| Some(source)));
        result
    }
}

/// Gives a receive its whole message.
fn fill(comm: &Comm, receive: &Transfer, source: usize, data: &[u8]) -> Result<()> {
    if data.len() != receive.bytes {
        return Err(protocol_error(source));
    }
    if receive.ring.as_ref().is_some_and(|ring| ring.bytes < data.len()) {
        let error = error!(Unsupported, "a large receive on a device from this very rank has to name it");
        return Err(error.blaming(source));
    }
    if receive.is_on_device
        && let Some((network, to)) = comm.device_network.as_ref().zip(NonNull::new(receive.data))
    {
        // SAFETY: the buffer is registered, and has that length.
        return unsafe { network.copy_to_device(data, to) }.map_err(|error| error.blaming(comm.rank));
    }
    // SAFETY: promised to `post`. A send to this rank may come from the very buffer.
    unsafe { std::ptr::copy(data.as_ptr(), receive.data, data.len()) };
    Ok(())
}
