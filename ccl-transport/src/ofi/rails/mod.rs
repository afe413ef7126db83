//! The pending operations of a process, over its NICs.

mod closing;
mod rotation;

use super::{
    abi,
    objects::{Direction, Domain, Endpoint, Event, Registration, Transfer},
};
use crate::net::{Completion, Peer, Posted, Region, Span, Token};
use ccl_core::{Error, ErrorKind, Result};
use std::{
    collections::VecDeque,
    ptr::{self, NonNull},
    time::Instant,
};

/// A rail's endpoints, as indices. Sends from memory with no region have their own: see [`closing`].
const MAIN: usize = 0;
const ZERO_COPY: usize = 1;

struct Rail {
    /// The main endpoint, and the zero-copy one once it is needed.
    endpoints: [Option<Endpoint>; 2],
    /// By [`Region`].
    regions: Vec<Option<Registration>>,
    pending_zero_copy: usize,
    domain: Domain,
}

impl Rail {
    /// Counts an operation as gone from the provider.
    fn retire(&mut self, operation: &Operation) {
        self.endpoints[operation.endpoint].iter_mut().for_each(|it| it.retire(operation.transfer.direction));
        self.pending_zero_copy -= usize::from(operation.endpoint == ZERO_COPY);
    }
}

/// An `fi_context2`, which is the provider's while an operation is pending, and the way back to that operation.
#[repr(C)]
struct Context {
    provider: [usize; 8],
    token: Token,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OperationState {
    /// It stays with the provider until it ends.
    Fixed,
    /// A staged receive of a piece, which can be asked to make room.
    Movable,
    /// It has been asked to.
    Leaving,
    /// It waits outside the provider's queue for its next turn.
    Parked,
}

struct Operation {
    rail: usize,
    endpoint: usize,
    transfer: Transfer,
    state: OperationState,
    /// Of the caller's memory.
    registration: Option<Registration>,
}

/// Where a message goes or comes from.
pub struct Route<'a> {
    pub rail: usize,
    pub tag: u64,
    pub is_piece: bool,
    /// `None` for a receive.
    pub to: Option<Destination<'a>>,
}

pub struct Destination<'a> {
    pub peer: Peer,
    /// That of the peer's endpoint.
    pub name: &'a [u8],
    /// The flag that says when the send is complete.
    pub completion: u64,
}

pub struct Rails {
    rails: Vec<Rail>,
    /// By token, as is `operations`.
    contexts: Vec<NonNull<Context>>,
    operations: Vec<Option<Operation>>,
    region_count: usize,
    free_regions: Vec<Region>,
    parked: VecDeque<Token>,
    /// When the present turn began, if receives are waiting for room.
    rotated_at: Option<Instant>,
    events: Vec<Event>,
    finished: Vec<Completion>,
    failure: Option<Error>,
}

// SAFETY: FI_THREAD_DOMAIN lets any thread call, one at a time, and nothing here is shared.
unsafe impl Send for Rails {}

impl Rails {
    /// Also gives the name of each NIC's endpoint.
    pub fn open(domains: Vec<Domain>) -> Result<(Self, Vec<Vec<u8>>)> {
        let (mut rails, mut names) = (Vec::new(), Vec::new());
        for domain in domains {
            let main = domain.endpoint()?;
            names.push(main.name()?);
            rails.push(Rail {
                endpoints: [Some(main), None],
                regions: Vec::new(),
                pending_zero_copy: 0,
                domain,
            });
        }
        let rails = Self {
            rails,
            contexts: Vec::new(),
            operations: Vec::new(),
            region_count: 0,
            free_regions: Vec::new(),
            parked: VecDeque::new(),
            rotated_at: None,
            events: Vec::new(),
            finished: Vec::new(),
            failure: None,
        };
        Ok((rails, names))
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn add_peer(&mut self, peer: Peer, names: &[Vec<u8>]) -> Result<()> {
        self.check()?;
        let mains = self.rails.iter_mut().flat_map(|rail| &mut rail.endpoints[MAIN]);
        mains.zip(names).try_for_each(|(main, name)| main.resolve(peer, name).map(drop))
    }

    pub fn register(&mut self, data: NonNull<u8>, len: usize) -> Result<Region> {
        self.check()?;
        let span = Span { data, len, region: None };
        let register = |rail: &mut Rail| match &rail.endpoints[MAIN] {
            Some(main) => rail.domain.register(main, span, abi::FI_SEND | abi::FI_RECV),
            None => Ok(None),
        };
        let registrations = self.rails.iter_mut().map(register).collect::<Result<Vec<_>>>()?;
        let region = self.free_regions.pop().unwrap_or(self.region_count);
        self.region_count = self.region_count.max(region + 1);
        for (rail, registration) in self.rails.iter_mut().zip(registrations) {
            rail.regions.resize_with(self.region_count, || None);
            rail.regions[region] = registration;
        }
        Ok(region)
    }

    pub fn deregister(&mut self, region: Region) {
        self.rails.iter_mut().flat_map(|rail| rail.regions.get_mut(region)).for_each(|entry| *entry = None);
        self.free_regions.push(region);
    }

    /// # Safety
    /// The span stays valid until the operation completes or is cancelled.
    pub unsafe fn post(&mut self, route: Route, span: Span, token: Token) -> Result<Posted> {
        self.check()?;
        while self.contexts.len() <= token {
            let context = Box::new(Context { provider: [0; 8], token: self.contexts.len() });
            self.contexts.push(Box::leak(context).into());
            self.operations.push(None);
        }
        let (direction, access) = if route.to.is_some() {
            (Direction::Send, abi::FI_SEND)
        } else {
            (Direction::Receive, abi::FI_RECV)
        };
        if direction == Direction::Receive && route.is_piece {
            self.forget(route.tag);
        }
        let which = if direction == Direction::Send && span.region.is_none() { ZERO_COPY } else { MAIN };
        let rail = &mut self.rails[route.rail];
        // A second endpoint would have connections of its own to make.
        if which == ZERO_COPY && rail.domain.quirks.connects_in_send {
            return Ok(Posted::NeedsStaging);
        }
        let endpoint = match &mut rail.endpoints[which] {
            Some(endpoint) => endpoint,
            closed => closed.insert(rail.domain.endpoint()?),
        };
        if endpoint.room(direction) == 0 {
            if direction == Direction::Receive {
                self.rotated_at.get_or_insert_with(Instant::now);
            }
            return Ok(Posted::Busy);
        }
        let (address, flags) = match route.to {
            Some(Destination { peer, name, completion }) => (endpoint.resolve(peer, name)?, completion),
            None => (abi::FI_ADDR_UNSPEC, 0),
        };
        let mut registration = None;
        let covering = match span.region {
            Some(region) => &rail.regions[region],
            None => {
                // `ulimit -l` may be small, or the memory of a kind that cannot be pinned.
                let Ok(made) = rail.domain.register(endpoint, span, access) else {
                    return Ok(Posted::NeedsStaging);
                };
                registration = made;
                &registration
            }
        };
        let descriptor = covering.as_ref().map_or(ptr::null_mut(), Registration::descriptor);
        let context = self.contexts[token].as_ptr().cast();
        let transfer = Transfer { direction, span, descriptor, address, tag: route.tag, flags, context };
        // SAFETY: the span by the caller; the registration and the context are kept until the operation ends.
        if !unsafe { endpoint.post(transfer) }? {
            if which == ZERO_COPY && rail.pending_zero_copy == 0 {
                // It is connecting, and polls pass over it while it has nothing pending.
                endpoint.poll(&mut self.events)?;
            }
            return Ok(Posted::Busy);
        }
        rail.pending_zero_copy += usize::from(which == ZERO_COPY);
        let is_movable = direction == Direction::Receive && route.is_piece && span.region.is_some();
        let state = if is_movable { OperationState::Movable } else { OperationState::Fixed };
        self.operations[token] =
            Some(Operation { rail: route.rail, endpoint: which, transfer, state, registration });
        Ok(Posted::Pending)
    }

    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let result = self.progress();
        completions.append(&mut self.finished);
        result
    }

    fn progress(&mut self) -> Result<()> {
        self.check()?;
        let polled = self.rails.iter_mut().try_for_each(|rail| {
            let busy = if rail.pending_zero_copy > 0 { ZERO_COPY } else { MAIN };
            rail.endpoints[..=busy]
                .iter_mut()
                .flatten()
                .try_for_each(|endpoint| endpoint.poll(&mut self.events))
        });
        let mut events = std::mem::take(&mut self.events);
        for (context, outcome) in events.drain(..) {
            let token = match outcome {
                // SAFETY: a success carries the context of one of our operations. The token is not the provider's.
                Ok(_) => Some(unsafe { (*(context as *const Context)).token }),
                // Providers also report on connections and buffers of their own, when a peer goes away.
                Err(_) => self.contexts.iter().position(|ours| ours.as_ptr() as usize == context),
            };
            let Some(token) = token else { continue };
            let was_cancelled = outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Aborted);
            match &mut self.operations[token] {
                Some(operation) if was_cancelled && operation.state == OperationState::Leaving => {
                    self.rails[operation.rail].retire(operation);
                    operation.state = OperationState::Parked;
                    self.parked.push_back(token);
                }
                _ => self.finish(token, outcome),
            }
        }
        self.events = events;
        self.rotate();
        polled.inspect_err(|cause| self.close_all(cause.clone()))
    }

    fn finish(&mut self, token: Token, outcome: Result<usize>) {
        let Some(operation) = self.operations[token].take() else { return };
        match operation.state {
            OperationState::Parked => self.parked.retain(|&parked| parked != token),
            _ => self.rails[operation.rail].retire(&operation),
        }
        self.finished.push(Completion { token, outcome });
    }
}
