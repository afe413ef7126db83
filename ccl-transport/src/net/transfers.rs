//! The messages that the network is working on, each cut into operations.

use super::{
    Completion, EAGER_TAG, Limits, Network, Peer, Posted, Sending, Span, Token,
    header::{HEADER, Header, TransportId},
    pool::{Buffer, Pool},
};
use bytemuck::Zeroable;
use ccl_core::{Error, Result, error};
use slab::Slab;
use std::{
    collections::{BTreeMap, VecDeque},
    ptr::NonNull,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TransferKind {
    /// Waits for an eager message from anyone.
    ReceiveEager,
    Send {
        sequence: u32,
    },
    /// Sends credit or an offer.
    Control,
    /// Receives the body of this message, whose first piece has this tag.
    ReceiveBody {
        sequence: u32,
        tag: u32,
    },
    /// A receive that nobody wants any more.
    Abandoned,
}

/// The two ends of a queue.
#[derive(Clone, Copy, Zeroable)]
pub struct Route {
    pub owner: TransportId,
    /// The rank at the other end.
    pub rank: u32,
    /// That rank's process.
    pub peer: Peer,
}

/// One message on its way.
pub struct Transfer {
    pub kind: TransferKind,
    pub route: Route,
    /// The payload's length, or that of an eager message received.
    pub len: usize,
    pub buffer: Option<Buffer>,
    pub failure: Option<Error>,
    /// Into how many pieces its body is cut.
    pub pieces: u32,
    /// For a body that is received before its header has come.
    pub is_preposted: bool,
    /// For a body whose header has come: how many came from that process before it.
    pub earlier_headers: Option<u64>,
    unfinished: u32,
}

impl Transfer {
    pub fn new(kind: TransferKind, route: Route, len: usize) -> Self {
        Self {
            kind,
            route,
            len,
            buffer: None,
            failure: None,
            pieces: 0,
            is_preposted: false,
            earlier_headers: None,
            unfinished: 0,
        }
    }
}

struct Operation {
    transfer: usize,
    tag: u32,
    span: Span,
    how: Sending,
    posted: bool,
    /// It was posted with memory that the caller wants back.
    is_cancelled: bool,
    /// Stands in for memory that the network cannot use, or that the caller took back before the network had seen it.
    substitute: Option<Buffer>,
    /// Where a receive's substitute is to be copied.
    destination: Option<NonNull<u8>>,
}

pub struct Transfers {
    /// First, so that it is dropped before the buffers that it may be using.
    pub network: Box<dyn Network>,
    pub limits: Limits,
    pub open: Slab<Transfer>,
    /// Transfers whose operations are all over.
    pub finished: VecDeque<Transfer>,
    pool: Pool,
    operations: Slab<Operation>,
    /// What the network was too busy for: sends by peer, so that a dead one delays no other, and receives.
    /// Each stays in order, or pieces could fill the network while their eager message waits here.
    pending: BTreeMap<Option<Peer>, VecDeque<Token>>,
    completions: Vec<Completion>,
}

impl Transfers {
    pub fn new(network: Box<dyn Network>) -> Self {
        Self {
            limits: network.limits(),
            network,
            open: Slab::new(),
            finished: VecDeque::new(),
            pool: Pool::default(),
            operations: Slab::new(),
            pending: BTreeMap::new(),
            completions: Vec::new(),
        }
    }

    pub fn take_buffer(&mut self, payload: usize) -> Result<Buffer> {
        self.pool.take(payload, &mut *self.network)
    }

    pub fn recycle(&mut self, buffers: impl IntoIterator<Item = Buffer>) {
        buffers.into_iter().for_each(|buffer| self.pool.give(buffer, &mut *self.network));
    }

    pub fn post_eager_receive(&mut self) -> Result<()> {
        let buffer = self.take_buffer(self.limits.eager_bytes - HEADER)?;
        let span = buffer.span(0, self.limits.eager_bytes);
        let receive = Transfer::new(TransferKind::ReceiveEager, Route::zeroed(), 0);
        let transfer = self.open.insert(Transfer { buffer: Some(buffer), unfinished: 1, ..receive });
        let finished = self.finished.len();
        self.start(transfer, EAGER_TAG, span, Sending::Plain);
        // A network that refuses this at once would refuse it for ever.
        self.finished.get(finished).and_then(|refused| refused.failure.clone()).map_or(Ok(()), Err)
    }

    /// Sends `header`, and a payload that is behind the header's place in `buffer` or else `direct`.
    pub fn send(
        &mut self,
        mut transfer: Transfer,
        header: &Header,
        buffer: Buffer,
        direct: Option<NonNull<u8>>,
        is_ahead: bool,
    ) {
        let inline = header.tag == EAGER_TAG;
        let eager = buffer.span(0, HEADER + if inline { transfer.len } else { 0 });
        // SAFETY: every buffer begins with aligned room for a header.
        unsafe { eager.data.cast().write(*header) };
        let how = match transfer.kind {
            TransferKind::Control => Sending::Credit,
            _ if inline && is_ahead => Sending::Ahead,
            _ if inline => Sending::Plain,
            _ => Sending::More,
        };
        transfer.buffer = Some(buffer);
        transfer.pieces = header.pieces.into();
        transfer.unfinished = 1 + transfer.pieces;
        let transfer = self.open.insert(transfer);
        self.start(transfer, EAGER_TAG, eager, how);
        if !inline {
            self.start_pieces(transfer, header.first_tag(), direct);
        }
    }

    /// Receives a body that was announced, into `direct` or else a new buffer.
    pub fn fetch(&mut self, index: usize, direct: Option<NonNull<u8>>) -> Result<()> {
        let Transfer { kind: TransferKind::ReceiveBody { tag, .. }, len, .. } = self.open[index] else {
            return Ok(());
        };
        let buffer = direct.is_none().then(|| self.take_buffer(len)).transpose()?;
        let transfer = &mut self.open[index];
        transfer.buffer = buffer;
        transfer.unfinished = transfer.pieces;
        self.start_pieces(index, tag, direct);
        Ok(())
    }

    fn start_pieces(&mut self, transfer: usize, first_tag: u32, direct: Option<NonNull<u8>>) {
        let Transfer { len, pieces, ref buffer, .. } = self.open[transfer];
        let lent = direct.map(|data| Span { data, len, region: None });
        let Some(body) = lent.or_else(|| Some(buffer.as_ref()?.span(HEADER, len))) else { return };
        for piece in 0..pieces {
            let [offset, end] = [piece, piece + 1].map(|piece| len * piece as usize / pieces as usize);
            // SAFETY: the offset is inside the body.
            let span = Span { data: unsafe { body.data.add(offset) }, len: end - offset, ..body };
            let how = if piece == 0 { Sending::Plain } else { Sending::Stripe(piece) };
            self.start(transfer, first_tag + piece, span, how);
        }
    }

    fn start(&mut self, transfer: usize, tag: u32, span: Span, how: Sending) {
        let whole = &self.open[transfer];
        let queue = matches!(whole.kind, TransferKind::Send { .. } | TransferKind::Control)
            .then_some(whole.route.peer);
        let token = self.operations.insert(Operation {
            transfer,
            tag,
            span,
            how,
            posted: false,
            is_cancelled: false,
            substitute: None,
            destination: None,
        });
        if self.pending.contains_key(&queue) || !self.post(token) {
            self.pending.entry(queue).or_default().push_back(token);
        }
    }

    /// Whether the network took the operation.
    fn post(&mut self, token: Token) -> bool {
        let Operation { transfer, tag, span, how, .. } = self.operations[token];
        let Transfer { kind, route: Route { peer, .. }, .. } = self.open[transfer];
        // SAFETY: a transfer keeps its buffer until its operations are over, and the caller's memory is lent
        // until then or until `cancel`.
        let posted = unsafe {
            match kind {
                TransferKind::ReceiveEager => self.network.receive(None, tag, span, token),
                TransferKind::ReceiveBody { .. } | TransferKind::Abandoned => {
                    self.network.receive(Some(peer), tag, span, token)
                }
                TransferKind::Send { .. } | TransferKind::Control => {
                    self.network.send(peer, tag, span, how, token)
                }
            }
        };
        match posted {
            Ok(Posted::Busy) => return false,
            Ok(Posted::NeedsStaging) if span.region.is_none() => match self.substitute(token) {
                Ok(()) => return self.post(token),
                Err(cause) => self.complete(token, Err(cause)),
            },
            Ok(Posted::Pending) => self.operations[token].posted = true,
            done => self.complete(token, done.map(|_| span.len)),
        }
        true
    }

    /// Puts a staging buffer in place of the caller's memory, for an operation that is not posted.
    fn substitute(&mut self, token: Token) -> Result<()> {
        let Operation { transfer, span, .. } = self.operations[token];
        let buffer = self.take_buffer(span.len)?;
        let (staged, sends) =
            (buffer.span(HEADER, span.len), matches!(self.open[transfer].kind, TransferKind::Send { .. }));
        // SAFETY: the caller's memory is still lent, and the buffer is as long.
        if sends && let Err(cause) = unsafe { self.copy(span, staged) } {
            self.recycle([buffer]);
            return Err(cause);
        }
        let operation = &mut self.operations[token];
        operation.destination = (!sends).then_some(span.data);
        operation.span = staged;
        operation.substitute = Some(buffer);
        Ok(())
    }

    /// Copies between a staging buffer and the caller's memory, which may be on a device.
    ///
    /// # Safety
    /// The spans are valid, equally long, and apart.
    pub unsafe fn copy(&mut self, from: Span, to: Span) -> Result<()> {
        if [from, to].iter().any(|span| self.network.is_device_memory(span.data.as_ptr())) {
            // SAFETY: by the caller.
            return unsafe { self.network.copy_through_nic(from, to) };
        }
        // SAFETY: by the caller.
        unsafe { to.data.copy_from_nonoverlapping(from.data, from.len) };
        Ok(())
    }

    fn complete(&mut self, token: Token, mut outcome: Result<usize>) {
        let Some(Operation { transfer: index, span, substitute, destination, .. }) =
            self.operations.try_remove(token)
        else {
            return;
        };
        if let Some(data) = destination.filter(|_| outcome.as_ref().is_ok_and(|&len| len == span.len)) {
            // SAFETY: the memory is lent, since `cancel` would have cleared it, and is as long as its substitute.
            outcome = unsafe { self.copy(span, Span { data, len: span.len, region: None }) }.and(outcome);
        }
        self.recycle(substitute);
        let transfer = &mut self.open[index];
        match (outcome, transfer.kind) {
            (Err(cause), _) => transfer.failure = Some(cause),
            (Ok(len), TransferKind::ReceiveEager) => transfer.len = len.min(span.len),
            (Ok(len), TransferKind::ReceiveBody { .. }) if len != span.len => {
                transfer.failure = Some(error!(System, "{len} bytes came where {} were announced", span.len));
            }
            _ => {}
        }
        transfer.unfinished -= 1;
        if transfer.unfinished == 0 {
            // Headers are handled last, so that none finds its queue waiting for a transfer that has ended.
            match self.open.remove(index) {
                eager @ Transfer { kind: TransferKind::ReceiveEager, .. } => self.finished.push_back(eager),
                other => self.finished.push_front(other),
            }
        }
    }

    pub fn poll(&mut self, only: Option<Peer>) -> Result<()> {
        let mut completions = std::mem::take(&mut self.completions);
        let polled = self.network.poll(only, &mut completions);
        completions.drain(..).for_each(|Completion { token, outcome }| self.complete(token, outcome));
        self.completions = completions;
        if !self.pending.is_empty() {
            let mut pending = std::mem::take(&mut self.pending);
            pending.retain(|_, queue| {
                while queue.front().is_some_and(|&token| self.post(token)) {
                    queue.pop_front();
                }
                !queue.is_empty()
            });
            self.pending = pending;
        }
        polled
    }

    /// Begins to take back the caller's memory from the transfers of `owner`. They still run to their end, since
    /// half a message would upset the other communicators on the same connection.
    pub fn cancel(&mut self, owner: TransportId) {
        let preposted = self.open.iter().filter(|(_, it)| it.is_preposted && it.route.owner == owner);
        preposted
            .map(|(index, _)| index)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|index| self.abandon(index));
        let posted =
            self.operations.iter().filter(|(_, it)| it.posted && self.open[it.transfer].route.owner == owner);
        posted.for_each(|(token, _)| self.network.disregard(token));
        let lent = |(token, operation): (Token, &Operation)| {
            ((operation.span.region.is_none() || operation.destination.is_some())
                && !operation.is_cancelled
                && self.open[operation.transfer].route.owner == owner)
                .then_some(token)
        };
        for token in self.operations.iter().filter_map(lent).collect::<Vec<_>>() {
            let Operation { transfer, span, posted, .. } = self.operations[token];
            self.open[transfer].failure = Some(error!(Aborted, "the call was given up"));
            if span.region.is_none() && posted {
                self.network.cancel(token);
                self.operations[token].is_cancelled = true;
            } else if span.region.is_none() && self.substitute(token).is_err() {
                self.drop_unposted(token);
                continue;
            }
            self.operations[token].destination = None;
        }
    }

    /// Whether the network has given back all that was cancelled for `owner`.
    pub fn reclaim(&mut self, owner: TransportId) -> bool {
        let is_owed = |it: &Operation| it.is_cancelled && self.open[it.transfer].route.owner == owner;
        self.operations.iter().filter(|(_, it)| is_owed(it)).all(|(token, _)| self.network.reclaim(token))
    }

    /// Gives up a receive that was posted for a body which may never come.
    pub fn abandon(&mut self, transfer: usize) {
        self.open[transfer].kind = TransferKind::Abandoned;
        self.open[transfer].is_preposted = false;
        let own = self.operations.iter().filter(|(_, operation)| operation.transfer == transfer);
        for token in own.map(|(token, _)| token).collect::<Vec<_>>() {
            if self.operations[token].posted {
                self.network.cancel(token);
                self.operations[token].is_cancelled = true;
                self.operations[token].destination = None;
            } else {
                self.drop_unposted(token);
            }
        }
    }

    /// The open transfers to and from a process.
    pub fn of_peer(&self, peer: Peer) -> Vec<usize> {
        let is_its = |it: &Transfer| it.kind != TransferKind::ReceiveEager && it.route.peer == peer;
        self.open.iter().filter(|(_, transfer)| is_its(transfer)).map(|(index, _)| index).collect()
    }

    /// Gives up the operations of a process that has ended.
    pub fn remove_peer(&mut self, peer: Peer) {
        let transfers = self.of_peer(peer);
        let unposted =
            self.operations.iter().filter(|(_, it)| !it.posted && transfers.contains(&it.transfer));
        for token in unposted.map(|(token, _)| token).collect::<Vec<_>>() {
            self.drop_unposted(token);
        }
        self.network.remove_peer(peer);
    }

    fn drop_unposted(&mut self, token: Token) {
        self.pending.values_mut().for_each(|queue| queue.retain(|&waiting| waiting != token));
        self.complete(token, Err(error!(Aborted, "the call was given up")));
    }

    /// How many pieces are being received before their headers.
    pub fn preposted_pieces(&self) -> usize {
        self.open.iter().filter(|(_, it)| it.is_preposted).map(|(_, it)| it.pieces as usize).sum()
    }
}
