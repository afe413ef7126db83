//! The pending operations of a process, over its NICs.

mod closing;
mod copy;
mod regions;
mod rotation;
mod waiting;

use super::{
    abi,
    objects::{Direction, Domain, Endpoint, Event, Registration, Transfer},
};
use crate::net::{Completion, MAIN_PORT, PORTS, Peer, Port, Posted, Span, Token};
use ccl_core::{Error, ErrorKind, Result, error};
use closing::Retired;
use regions::Regions;
use std::{
    collections::VecDeque,
    ptr::{self, NonNull},
    rc::Rc,
    time::Instant,
};

/// An endpoint with nothing pending is read at one poll in so many, since a read can cost a system call.
const POLLS_PER_IDLE_READ: u32 = 16;

/// The place of an operation in the tables. The first are those of a [`copy`], and the tokens follow.
type Slot = usize;
const COPY_SLOTS: usize = 2;

/// One NIC.
struct Rail {
    /// By port, and then by region. Unless each belongs to an endpoint, those of the main port serve all.
    registrations: [Vec<Option<Rc<Registration>>>; PORTS],
    /// By port.
    endpoints: [Option<Endpoint>; PORTS],
    domain: Domain,
}

impl Rail {
    fn endpoint(&mut self, port: Port) -> Result<&mut Endpoint> {
        self.endpoints[port].as_mut().ok_or_else(closed_port)
    }

    /// Counts an operation as gone from the provider.
    fn release(&mut self, operation: &Operation) {
        if let Some(endpoint) = &mut self.endpoints[operation.port] {
            endpoint.release(operation.transfer.direction);
        }
    }
}

/// An `fi_context2`, which is the provider's while an operation is pending, and the way back to that operation.
#[repr(C)]
struct Context {
    provider: [usize; 8],
    slot: Slot,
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
    port: Port,
    peer: Option<Peer>,
    transfer: Transfer,
    state: OperationState,
    is_awaited: bool,
    /// Since when someone has waited to get its memory back.
    cancelled_at: Option<Instant>,
    registration: Option<Rc<Registration>>,
}

/// Where a message goes or comes from.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub rail: usize,
    /// That of this process.
    pub port: Port,
    /// `None` for the receive of an eager message, and within a copy.
    pub peer: Option<Peer>,
    pub tag: u64,
    /// `None` for a receive.
    pub to: Option<Destination<'a>>,
}

#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// That of the peer's endpoint.
    pub name: &'a [u8],
    /// The flag that says when the send is complete.
    pub completion: u64,
}

pub struct Rails {
    rails: Vec<Rail>,
    regions: Regions,
    /// By slot, as is `operations`.
    contexts: Vec<NonNull<Context>>,
    operations: Vec<Option<Operation>>,
    /// The port of the endpoints that carry the caller's memory, once they are needed.
    zero_copy: Option<Port>,
    retired: Option<Retired>,
    /// How many such ports have been given up.
    generation: u64,
    parked: VecDeque<Slot>,
    /// When the present turn began, if receives are waiting for room.
    rotated_at: Option<Instant>,
    polls_until_idle_read: u32,
    events: Vec<Event>,
    finished: Vec<Completion>,
    copy_failure: Option<Error>,
    failure: Option<Error>,
}

// SAFETY: FI_THREAD_DOMAIN lets any thread call, one at a time, and nothing here is shared.
unsafe impl Send for Rails {}

impl Rails {
    pub fn open(domains: Vec<Domain>) -> Result<Self> {
        let new_rail =
            |domain| Rail { registrations: Default::default(), endpoints: Default::default(), domain };
        let mut rails = Self {
            rails: domains.into_iter().map(new_rail).collect(),
            regions: Regions::default(),
            contexts: Vec::new(),
            operations: Vec::new(),
            zero_copy: None,
            retired: None,
            generation: 0,
            parked: VecDeque::new(),
            rotated_at: None,
            polls_until_idle_read: 0,
            events: Vec::new(),
            finished: Vec::new(),
            copy_failure: None,
            failure: None,
        };
        rails.open_port(MAIN_PORT)?;
        Ok(rails)
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Opens an endpoint on every NIC, or on none.
    fn open_port(&mut self, port: Port) -> Result<()> {
        let endpoints = self.rails.iter().map(|rail| rail.domain.endpoint()).collect::<Result<Vec<_>>>()?;
        for (rail, endpoint) in self.rails.iter_mut().zip(endpoints) {
            rail.endpoints[port] = Some(endpoint);
        }
        Ok(())
    }

    /// The port for the caller's memory, which is opened if need be.
    pub fn zero_copy_port(&mut self) -> Result<Port> {
        if let Some(port) = self.zero_copy {
            return Ok(port);
        }
        self.check()?;
        let port = 1 + self.generation as usize % (PORTS - 1);
        self.open_port(port)?;
        Ok(*self.zero_copy.insert(port))
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn is_open(&self, port: Port) -> bool {
        self.rails[0].endpoints[port].is_some()
    }

    fn endpoints_of(&self, port: Port) -> impl Iterator<Item = &Endpoint> {
        self.rails.iter().flat_map(move |rail| &rail.endpoints[port])
    }

    /// The name of a port's endpoint on each NIC.
    pub fn names(&self, port: Port) -> Result<Vec<Vec<u8>>> {
        self.endpoints_of(port).map(Endpoint::name).collect()
    }

    /// Whether the provider has promised to move CUDA's memory without calling CUDA.
    pub fn avoids_cuda_calls(&self) -> bool {
        self.endpoints_of(MAIN_PORT).all(|endpoint| endpoint.avoids_cuda_calls)
    }

    pub fn add_peer(&mut self, peer: Peer, names: &[Vec<u8>]) -> Result<()> {
        self.check()?;
        let mains = self.rails.iter_mut().flat_map(|rail| &mut rail.endpoints[MAIN_PORT]);
        mains.zip(names).try_for_each(|(main, name)| main.resolve(Some(peer), name).map(drop))
    }

    /// # Safety
    /// The span stays valid until the operation completes or is reclaimed.
    pub unsafe fn post(&mut self, route: Route, span: Span, token: Token) -> Result<Posted> {
        // SAFETY: by the caller.
        unsafe { self.post_in(COPY_SLOTS + token, route, span) }
    }

    unsafe fn post_in(&mut self, slot: Slot, route: Route, span: Span) -> Result<Posted> {
        self.check()?;
        let Route { port, peer, tag, .. } = route;
        // The main endpoint is never closed, so it could not be made to give the caller's memory back.
        if port == MAIN_PORT && span.region.is_none() {
            return Ok(Posted::NeedsStaging);
        }
        while self.contexts.len() <= slot {
            let context = Box::new(Context { provider: [0; 8], slot: self.contexts.len() });
            self.contexts.push(Box::leak(context).into());
            self.operations.push(None);
        }
        let direction = if route.to.is_some() { Direction::Send } else { Direction::Receive };
        let receives_piece = direction == Direction::Receive && peer.is_some();
        if receives_piece {
            self.forget(tag);
        }
        let rail = &mut self.rails[route.rail];
        if rail.endpoint(port)?.room(direction) == 0 {
            if direction == Direction::Receive {
                self.rotated_at.get_or_insert_with(Instant::now);
            }
            return Ok(Posted::Busy);
        }
        let registration = match span.region.or_else(|| self.regions.on_device(span.data.as_ptr())) {
            Some(region) => rail.registration(port, region, &self.regions)?,
            None => match rail.register_for_transfer(port, span, direction) {
                Ok(registration) => registration,
                // `ulimit -l` may be small, or the memory of a kind that cannot be pinned.
                Err(_) => return Ok(Posted::NeedsStaging),
            },
        };
        let endpoint = rail.endpoint(port)?;
        let (address, flags) = match route.to {
            Some(Destination { name, completion }) => (endpoint.resolve(peer, name)?, completion),
            None => (abi::FI_ADDR_UNSPEC, 0),
        };
        let descriptor = registration.as_deref().map_or(ptr::null_mut(), Registration::descriptor);
        let context = self.contexts[slot].as_ptr().cast();
        let transfer = Transfer { direction, span, descriptor, address, tag, flags, context };
        // SAFETY: the span by the caller; the registration and the context are kept until the operation ends.
        if !unsafe { endpoint.post(transfer) }? {
            // It may be connecting, which needs progress though nothing is pending.
            self.polls_until_idle_read = 0;
            return Ok(Posted::Busy);
        }
        let is_movable = receives_piece && span.region.is_some();
        let state = if is_movable { OperationState::Movable } else { OperationState::Fixed };
        self.operations[slot] = Some(Operation {
            rail: route.rail,
            port,
            peer,
            transfer,
            state,
            is_awaited: true,
            cancelled_at: None,
            registration,
        });
        Ok(Posted::Pending)
    }

    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let result = self.progress();
        completions.append(&mut self.finished);
        result
    }

    fn progress(&mut self) -> Result<()> {
        self.check()?;
        let reads_idle = self.polls_until_idle_read == 0;
        self.polls_until_idle_read =
            if reads_idle { POLLS_PER_IDLE_READ } else { self.polls_until_idle_read - 1 };
        let endpoints = self.rails.iter_mut().flat_map(|rail| rail.endpoints.iter_mut().enumerate());
        let polled = endpoints
            .filter_map(|(port, endpoint)| {
                endpoint.as_mut().filter(|it| port == MAIN_PORT || reads_idle || !it.is_idle())
            })
            .try_for_each(|endpoint| endpoint.poll(&mut self.events));
        let mut events = std::mem::take(&mut self.events);
        events.drain(..).for_each(|event| self.handle(event));
        self.events = events;
        self.rotate();
        self.close_retired();
        polled.inspect_err(|cause| self.close_all(cause.clone()))
    }

    fn handle(&mut self, (context, outcome): Event) {
        let slot = match outcome {
            // SAFETY: a success carries the context of one of our operations. The slot is not the provider's.
            Ok(_) => Some(unsafe { (*(context as *const Context)).slot }),
            // Providers also report on connections and buffers of their own, when a peer goes away.
            Err(_) => self.contexts.iter().position(|ours| ours.as_ptr() as usize == context),
        };
        let Some(slot) = slot else { return };
        let was_cancelled = outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Aborted);
        match &mut self.operations[slot] {
            Some(operation) if was_cancelled && operation.state == OperationState::Leaving => {
                self.rails[operation.rail].release(operation);
                operation.state = OperationState::Parked;
                self.parked.push_back(slot);
            }
            _ => self.finish(slot, outcome),
        }
    }

    fn finish(&mut self, slot: Slot, outcome: Result<usize>) {
        let Some(operation) = self.operations[slot].take() else { return };
        match operation.state {
            OperationState::Parked => self.parked.retain(|&parked| parked != slot),
            _ => self.rails[operation.rail].release(&operation),
        }
        match slot.checked_sub(COPY_SLOTS) {
            Some(token) => self.finished.push(Completion { token, outcome }),
            None => self.copy_failure = self.copy_failure.take().or(outcome.err()),
        }
    }
}

fn closed_port() -> Error {
    error!(
        Aborted,
        "the transfer's libfabric endpoint was closed, to take memory back from another that was stuck"
    )
}
