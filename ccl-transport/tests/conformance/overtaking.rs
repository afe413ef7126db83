//! A rank that has left is reported once all its messages are here, so their count must not run ahead of a body.

use ccl_core::{Result, transport::Transport};
use ccl_transport::net::{
    Completion, EAGER_TAG, Endpoint, Limits, Network, Peer, Posted, Sending, Span, Token,
};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const NODE: u64 = 1;

/// Delivers what a process sends to itself, but holds pieces back until told.
#[derive(Default)]
struct Loopback {
    delivers_pieces: Arc<AtomicBool>,
    sent: Vec<(u32, Vec<u8>)>,
    receives: Vec<(u32, Span, Token)>,
}

// SAFETY: the spans are lent to the network, not to a thread.
unsafe impl Send for Loopback {}

// SAFETY: it uses each buffer within its length, and only until it reports the end.
unsafe impl Network for Loopback {
    fn name(&self) -> String {
        "loopback".into()
    }

    fn limits(&self) -> Limits {
        Limits {
            message_bytes: 512 << 10,
            eager_bytes: 128,
            piece_bytes: 512 << 10,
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

    unsafe fn send(&mut self, _: Peer, tag: u32, span: Span, _: Sending, _: Token) -> Result<Posted> {
        // SAFETY: the span is lent.
        self.sent.push((tag, unsafe { std::slice::from_raw_parts(span.data.as_ptr(), span.len) }.to_vec()));
        Ok(Posted::Done)
    }

    unsafe fn receive(&mut self, _: Option<Peer>, tag: u32, span: Span, token: Token) -> Result<Posted> {
        self.receives.push((tag, span, token));
        Ok(Posted::Pending)
    }

    fn poll(&mut self, _: Option<Peer>, completions: &mut Vec<Completion>) -> Result<()> {
        self.sent.retain(|(tag, bytes)| {
            let is_due = *tag == EAGER_TAG || self.delivers_pieces.load(Relaxed);
            let Some(place) = self.receives.iter().position(|it| is_due && it.0 == *tag) else { return true };
            let (_, span, token) = self.receives.remove(place);
            // SAFETY: the span is lent, and has room for any message with its tag.
            unsafe { span.data.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            completions.push(Completion { token, outcome: Ok(bytes.len()) });
            false
        });
        Ok(())
    }

    fn cancel(&mut self, _: Token) {}
}

#[test]
fn later_messages_do_not_make_up_for_a_missing_body() {
    let network = Loopback::default();
    let delivers_pieces = network.delivers_pieces.clone();
    let endpoint = Endpoint::new(NODE, Box::new(network)).unwrap();
    let peer = endpoint.add_peer(NODE, &[]).unwrap();
    let [mut sender, mut receiver] = [0, 1].map(|rank| endpoint.transport(7, 0, rank, [peer; 2].into()));
    for len in [8, 1000, 8, 8] {
        // SAFETY: the room has that length.
        unsafe { sender.reserve(1, len).unwrap().unwrap().write_bytes(0, len) };
        sender.commit(1, len, 0).unwrap();
    }
    let mut arrived = || {
        (0..4).for_each(|_| _ = receiver.any_waiting(0).unwrap());
        endpoint.traffic(NODE).unwrap().arrived
    };
    assert_eq!(arrived(), 1);
    delivers_pieces.store(true, Relaxed);
    assert_eq!(arrived(), 4);
}
