//! Fuzzes the eager messages that every network hands to the endpoint.

use ccl_core::{Result, transport::Transport};
use ccl_transport::net::{Completion, Endpoint, Limits, Network, Peer, Posted, Sending, Span, Token};
use rand::{Rng, SeedableRng, rngs::SmallRng};

const EAGER_BYTES: usize = 256;
const NODE: u64 = 7;
const COMMUNICATOR: u32 = 9;
const STAMP: u64 = 5;
const FILLING: u8 = 0x5a;

/// Delivers eager messages from rank 1 to rank 0, some of whose words are damaged, and fills any body that is asked for.
struct Babbler {
    random: SmallRng,
    sequence: u32,
    eager_receives: Vec<(Span, Token)>,
    done: Vec<Completion>,
}

// SAFETY: the spans are lent to the network, not to a thread.
unsafe impl Send for Babbler {}

impl Babbler {
    fn eager(&mut self) -> Vec<u8> {
        let (len, has_body) = (self.random.random_range(1..=EAGER_BYTES - 64), self.random.random::<bool>());
        let mut words = [0; 16];
        (words[0], words[2], words[8]) = (NODE as u32, COMMUNICATOR, STAMP as u32);
        words[10..15].copy_from_slice(&[
            1,
            1 | u32::from(has_body) << 16,
            self.sequence,
            len as u32,
            has_body.into(),
        ]);
        if self.random.random() {
            let edges = [0, 1, 2, 63, 64, 512 << 10, (512 << 10) + 1, u32::MAX, self.random.random()];
            words[self.random.random_range(0..16)] = edges[self.random.random_range(0..edges.len())];
        } else {
            self.sequence += 1;
        }
        let mut bytes = words.map(u32::to_le_bytes).concat();
        let whole = 64 + if has_body { 0 } else { len };
        bytes.resize(whole, FILLING);
        if self.random.random_ratio(1, 200) {
            bytes.truncate(self.random.random_range(0..whole));
        }
        bytes
    }
}

// SAFETY: it uses each buffer within its length, and only until it reports the end.
unsafe impl Network for Babbler {
    fn name(&self) -> String {
        "junk".into()
    }

    fn limits(&self) -> Limits {
        let (eager_bytes, piece_bytes) = (EAGER_BYTES, 100_000);
        Limits {
            message_bytes: 512 << 10,
            eager_bytes,
            piece_bytes,
            max_tag: 32_767,
            ports: 1,
            direct_from: None,
            preposted_receives: 0,
            callers_only: false,
        }
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add_peer(&mut self, _: Peer, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn send(&mut self, _: Peer, _: u32, _: Span, _: Sending, _: Token) -> Result<Posted> {
        Ok(Posted::Done)
    }

    unsafe fn receive(&mut self, from: Option<Peer>, _: u32, span: Span, token: Token) -> Result<Posted> {
        if from.is_some() {
            // SAFETY: the span is lent.
            unsafe { span.data.write_bytes(FILLING, span.len) };
            self.done.push(Completion { token, outcome: Ok(span.len) });
        } else {
            self.eager_receives.push((span, token));
        }
        Ok(Posted::Pending)
    }

    fn poll(&mut self, _: Option<Peer>, completions: &mut Vec<Completion>) -> Result<()> {
        let (span, token) = self.eager_receives.pop().expect("junk has used up the receives");
        let bytes = self.eager();
        // SAFETY: the span is lent, and has room for the longest eager message.
        unsafe { span.data.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        completions.extend(self.done.drain(..).chain([Completion { token, outcome: Ok(bytes.len()) }]));
        Ok(())
    }

    fn cancel(&mut self, _: Token) {}
}

#[test]
fn damaged_envelopes_never_give_bytes_that_were_not_sent() {
    let mut delivered = 0;
    for seed in 0..200 {
        let random = SmallRng::seed_from_u64(seed);
        let network = Babbler { random, sequence: 0, eager_receives: Vec::new(), done: Vec::new() };
        let endpoint = Endpoint::new(1, Box::new(network)).unwrap();
        let peers = [1, NODE].map(|node| endpoint.add_peer(node, &[]).unwrap());
        let mut channel = endpoint.transport(COMMUNICATOR.into(), 0, 0, peers.into());
        for _ in 0..60 {
            channel.any_waiting(0).unwrap();
            let Some(message) = channel.peek(1).unwrap() else { continue };
            // SAFETY: the message is lent until it is released.
            let bytes = unsafe { std::slice::from_raw_parts(message.data.as_ptr(), message.len) };
            assert!(bytes == vec![FILLING; bytes.len()], "seed {seed}");
            channel.release(1).unwrap();
            delivered += 1;
        }
    }
    assert!(delivered > 2000, "{delivered}");
}
