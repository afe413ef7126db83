//! A network in memory that takes every liberty the trait allows: it reorders, is often busy, has small limits
//! and few tags, reads a send's memory only when it is received, and insists on registration.

use crate::{World, cases};
use ccl_core::{Result, error};
use ccl_transport::net::{
    Completion, EAGER_TAG, Endpoint, Limits, Network, Peer, Posted, Region, Sending, Span, Token,
};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::{
    ops::Range,
    ptr::NonNull,
    sync::{Arc, Mutex},
};

const LIMITS: Limits = Limits {
    message_bytes: 512 << 10,
    eager_bytes: 256,
    piece_bytes: 100_000,
    max_tag: 61,
    ports: 1,
    direct_from: Some(1000),
    preposted_receives: 0,
    callers_only: false,
};

struct Operation {
    /// The processes that send and receive.
    ends: (Option<usize>, usize),
    tag: u32,
    span: Span,
    token: Option<Token>,
    /// What `span` points to after a cancellation, or for a send that is done already.
    own: Vec<u8>,
}

impl Operation {
    fn detach(&mut self) {
        // SAFETY: the span is still lent.
        self.own = unsafe { std::slice::from_raw_parts(self.span.data.as_ptr(), self.span.len) }.to_vec();
        self.span.data = NonNull::from(&mut self.own[..]).cast();
    }
}

struct Ether {
    random: SmallRng,
    sends: Vec<Operation>,
    receives: Vec<Operation>,
    completions: Vec<Vec<Completion>>,
    /// Whether eager messages from process 0 are damaged.
    noisy: bool,
}

// SAFETY: its pointers are to memory that is lent to the network, not to a thread.
unsafe impl Send for Ether {}

struct Jumble {
    ether: Arc<Mutex<Ether>>,
    limits: Limits,
    own: usize,
    peers: Vec<usize>,
    regions: Vec<Range<usize>>,
}

impl Jumble {
    fn operation(&self, ends: (Option<usize>, usize), tag: u32, span: Span, token: Token) -> Operation {
        let start = span.data.as_ptr() as usize;
        assert!(
            span.region
                .is_none_or(|it| self.regions[it].start <= start && start + span.len <= self.regions[it].end)
        );
        assert!(tag <= self.limits.max_tag);
        // A damaged header may look like that of a peer which cuts longer pieces, as it is allowed to.
        let is_from_noisy = ends.0 == Some(0) && self.own != 0 && self.ether.lock().unwrap().noisy;
        let piece_bytes = if is_from_noisy { LIMITS.message_bytes } else { LIMITS.piece_bytes };
        assert!(span.len <= if tag == EAGER_TAG { LIMITS.eager_bytes } else { piece_bytes });
        Operation { ends, tag, span, token: Some(token), own: Vec::new() }
    }
}

// SAFETY: it uses each buffer within its length, and only until it reports the end.
unsafe impl Network for Jumble {
    fn name(&self) -> String {
        "jumble".into()
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn address(&self) -> Vec<u8> {
        vec![self.own as u8]
    }

    fn add_peer(&mut self, _: Peer, address: &[u8]) -> Result<()> {
        self.peers.push(address[0].into());
        Ok(())
    }

    fn register(&mut self, data: NonNull<u8>, len: usize) -> Result<Region> {
        self.regions.push(data.as_ptr() as usize..data.as_ptr() as usize + len);
        Ok(self.regions.len() - 1)
    }

    fn deregister(&mut self, region: Region) {
        self.regions[region] = 0..0;
    }

    unsafe fn send(&mut self, to: Peer, tag: u32, span: Span, _how: Sending, token: Token) -> Result<Posted> {
        let mut send = self.operation((Some(self.own), self.peers[to]), tag, span, token);
        let Ether { random, sends, noisy, .. } = &mut *self.ether.lock().unwrap();
        if random.random_ratio(1, 4) {
            return Ok(if span.region.is_none() && random.random() {
                Posted::NeedsStaging
            } else {
                Posted::Busy
            });
        }
        if tag == EAGER_TAG && (*noisy || random.random()) {
            send.detach();
            send.token = None;
            if *noisy && self.own == 0 {
                send.own[random.random_range(0..64)] = random.random();
                send.span.len -= usize::from(random.random_ratio(1, 8)) * random.random_range(0..=span.len);
            }
        }
        let posted = if send.token.is_some() { Posted::Pending } else { Posted::Done };
        sends.push(send);
        Ok(posted)
    }

    unsafe fn receive(&mut self, from: Option<Peer>, tag: u32, span: Span, token: Token) -> Result<Posted> {
        let receive = self.operation((from.map(|peer| self.peers[peer]), self.own), tag, span, token);
        let ether = &mut *self.ether.lock().unwrap();
        if ether.random.random_ratio(1, 4) {
            return Ok(if span.region.is_none() && ether.random.random() {
                Posted::NeedsStaging
            } else {
                Posted::Busy
            });
        }
        ether.receives.push(receive);
        Ok(Posted::Pending)
    }

    fn poll(&mut self, _only: Option<Peer>, done: &mut Vec<Completion>) -> Result<()> {
        let Ether { random, sends, receives, completions, .. } = &mut *self.ether.lock().unwrap();
        for _ in 0..sends.len() {
            let pick = random.random_range(0..sends.len());
            let Operation { ends: (from, to), tag, .. } = sends[pick];
            let fits = |it: &Operation| {
                (it.ends.1, it.tag) == (to, tag) && (it.ends.0.is_none() || it.ends.0 == from)
            };
            let Some(place) = receives.iter().position(fits).filter(|_| to == self.own) else { continue };
            let (send, receive) = (sends.swap_remove(pick), receives.remove(place));
            let len = send.span.len.min(receive.span.len);
            // SAFETY: both spans are lent, and are at least this long.
            unsafe { receive.span.data.copy_from_nonoverlapping(send.span.data, len) };
            for (process, token) in [(from.unwrap(), send.token), (to, receive.token)] {
                completions[process].extend(token.map(|token| Completion { token, outcome: Ok(len) }));
            }
        }
        done.append(&mut completions[self.own]);
        Ok(())
    }

    fn cancel(&mut self, token: Token) {
        let Ether { sends, receives, completions, .. } = &mut *self.ether.lock().unwrap();
        let place = receives.iter().position(|it| (it.ends.1, it.token) == (self.own, Some(token)));
        if let Some(place) = place.filter(|_| self.limits.preposted_receives > 0) {
            receives.remove(place);
            return completions[self.own]
                .push(Completion { token, outcome: Err(error!(Aborted, "cancelled")) });
        }
        let sends = sends.iter_mut().filter(|it| it.ends.0 == Some(self.own));
        let own = sends.chain(receives.iter_mut().filter(|it| it.ends.1 == self.own));
        own.filter(|it| it.token == Some(token)).for_each(Operation::detach);
    }
}

fn with_noise(size: usize, limits: Limits, noise_seed: Option<u64>) -> World {
    let (random, noisy) = (SmallRng::seed_from_u64(noise_seed.unwrap_or(7)), noise_seed.is_some());
    let completions = vec![Vec::new(); size];
    let ether =
        Arc::new(Mutex::new(Ether { random, sends: Vec::new(), receives: Vec::new(), completions, noisy }));
    let open = |own| {
        let network = Jumble { ether: ether.clone(), limits, own, peers: Vec::new(), regions: Vec::new() };
        (own as u64 * 0x0101, Endpoint::new(own as u64 * 0x0101, Box::new(network)).unwrap())
    };
    World::over((0..size).map(open).collect())
}

pub fn world(size: usize) -> World {
    with_noise(size, LIMITS, None)
}

/// The same with enough tags to predict them, for the first few communicators.
pub fn world_with_preposted_receives(size: usize) -> World {
    with_noise(size, Limits { max_tag: 8191, preposted_receives: 20, ..LIMITS }, None)
}

#[test]
fn damaged_headers_harm_no_other_peer() {
    (0..5).for_each(damage_headers);
}

fn damage_headers(seed: u64) {
    let mut world = with_noise(3, LIMITS, Some(seed));
    for round in 0..300 {
        let ranks = &mut (world.communicator)();
        for len in [0, 100, 192, 193, 5000].repeat(4) {
            cases::send(ranks, 0, 1, len, round);
            while let Ok(Some(message)) = ranks[1].peek(0) {
                assert!(message.len <= world.longest);
                ranks[1].release(0).unwrap();
            }
        }
        let ranks = &mut (world.communicator)();
        cases::send(ranks, 1, 2, 5000, round);
        cases::receive(ranks, 2, 1, 5000, round);
        cases::send(ranks, 2, 1, 5000, round);
        cases::receive(ranks, 1, 2, 5000, round);
    }
}
