//! A receive and its message come together, whichever is first.

use super::wire::{Body, Envelope, garbled};
use super::{Exchange, PointToPoint};
use crate::{Call, Error, ErrorExt, Result, comm::Comm, error, flight_recorder::Lane};

impl PointToPoint {
    pub(super) fn send_to_self(&mut self, comm: &Comm, send: Exchange) -> Result<()> {
        let data = match send.bytes {
            0 => &[],
            // SAFETY: promised to `post`.
            bytes => unsafe { std::slice::from_raw_parts(send.data, bytes) },
        };
        let result = self.arrive(comm, comm.rank, send.envelope, Body::Whole(data));
        comm.finish(Lane::PointToPoint, &send.outcome, result.clone().map(|()| None));
        result
    }

    pub(super) fn post_receive(&mut self, comm: &Comm, receive: Exchange) -> Result<()> {
        let (tag, peer) = (receive.envelope.tag, receive.peer);
        if let Some((source, (envelope, body))) = self.early.take_message(tag, peer) {
            return self.pair(comm, receive, source, envelope, body);
        }
        *self.posted(peer) += 1;
        self.receives.insert(tag, peer, receive.number, receive);
        Ok(())
    }

    pub(super) fn arrive(
        &mut self,
        comm: &Comm,
        source: usize,
        envelope: Envelope,
        body: Body<&[u8]>,
    ) -> Result<()> {
        if let Some(receive) = self.receives.take_receive(envelope.tag, source) {
            *self.posted(receive.peer) -= 1;
            return self.pair(comm, receive, source, envelope, body);
        }
        let kept = match body {
            Body::Whole(data) => {
                let mut copy = Vec::new();
                copy.try_reserve_exact(data.len())
                    .map_err(Error::system("keep a message until it is received"))?;
                copy.extend_from_slice(data);
                Body::Whole(copy)
            }
            Body::Offer(number) => Body::Offer(number),
        };
        self.early.insert(envelope.tag, source, self.clock, (envelope, kept));
        Ok(())
    }

    /// The count of unmatched receives from `peer`.
    fn posted(&mut self, peer: usize) -> &mut usize {
        if peer == Call::ANY_SOURCE {
            &mut self.open_receives
        } else {
            &mut self.links.entry(peer).or_default().posted
        }
    }

    fn pair(
        &mut self,
        comm: &Comm,
        receive: Exchange,
        source: usize,
        sent: Envelope,
        body: Body<impl AsRef<[u8]>>,
    ) -> Result<()> {
        let result = match (sent.difference(receive.envelope), body) {
            (Some((name, [sent, wanted])), _) => {
                let (tag, rank) = (receive.envelope.tag, comm.rank);
                let text = format!("{name} is {sent} on rank {source} but {wanted} on rank {rank}");
                Err(error!(Mismatch, "recv with tag {tag}: {text}").blaming(source))
            }
            (None, Body::Whole(data)) => fill(&receive, source, data.as_ref()),
            (None, Body::Offer(number)) => {
                let link = self.links.entry(source).or_default();
                link.to_accept.push_back(number);
                link.filling.push_back(Exchange { number, peer: source, ..receive });
                return Ok(());
            }
        };
        let result = result.map_err(|error| comm.fail(error));
        comm.finish(Lane::PointToPoint, &receive.outcome, result.clone().map(|()| Some(source)));
        result
    }
}

/// Gives a receive its whole message.
fn fill(receive: &Exchange, source: usize, data: &[u8]) -> Result<()> {
    if data.len() != receive.bytes {
        return Err(garbled(source));
    }
    if receive.ring.as_ref().is_some_and(|ring| ring.bytes < data.len()) {
        let error = error!(Unsupported, "a large receive on a device from this very rank has to name it");
        return Err(error.blaming(source));
    }
    // SAFETY: promised to `post`. A send to this rank may come from the very buffer.
    unsafe { std::ptr::copy(data.as_ptr(), receive.data, data.len()) };
    Ok(())
}
