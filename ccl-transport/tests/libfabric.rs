//! What is particular to the `ofi` network, on real builds of libfabric and on the strict one.

use ccl_core::{Result, Settings};
use ccl_transport::{
    net::{Completion, Network, Posted, Sending, Span, Token, with_port},
    ofi::{self, Ofi, Placement},
};
use std::{ptr::NonNull, time::Instant};
use test_support::{DEADLINE, Libfabric, strict_function};

fn settings_with(variables: &[(&str, &str)]) -> Settings {
    let mut environment = Settings::global().unwrap().environment.clone();
    variables.iter().for_each(|(name, value)| environment.set(name, value));
    Settings::new(environment).unwrap()
}

fn open(rank: usize, variables: &[(&str, &str)]) -> Result<Ofi> {
    ofi::open(
        &settings_with(variables),
        &Placement { number: u64::MAX - rank as u64, local_rank: rank, ..Default::default() },
    )
}

fn sent_by_nic() -> [usize; 3] {
    // SAFETY: that is its type.
    let sent = unsafe { strict_function::<extern "C" fn(usize) -> usize>(c"strict_sent") };
    [0, 1, 2].map(|nic| sent(nic))
}

fn is_registered(bytes: &[u8]) -> bool {
    // SAFETY: that is its type.
    let ask = unsafe { strict_function::<extern "C" fn(*const u8, usize) -> bool>(c"strict_is_registered") };
    ask(bytes.as_ptr(), bytes.len())
}

fn lend(bytes: &mut [u8]) -> Span {
    Span { len: bytes.len(), data: NonNull::from(bytes).cast(), region: None }
}

/// A sender and a receiver, polled by one thread.
struct Pair {
    ends: [Ofi; 2],
    ended: [Vec<Completion>; 2],
    start: Instant,
}

impl Pair {
    fn new() -> Self {
        let mut ends = [0, 1].map(|rank| open(rank, &[]).unwrap());
        for (peer, address) in ends.each_ref().map(Ofi::address).into_iter().enumerate() {
            ends.iter_mut().for_each(|end| end.add_peer(peer, &address).unwrap());
        }
        // Asking for a piece makes an offer due.
        // SAFETY: the main port refuses the caller's memory.
        assert_eq!(unsafe { ends[1].receive(Some(0), 1, lend(&mut [0]), 0) }, Ok(Posted::NeedsStaging));
        Self { ends, ended: Default::default(), start: Instant::now() }
    }

    /// The tag with the receiver's present port.
    fn on_port(&mut self, tag: u32) -> u32 {
        while let Some((_, offer)) = self.ends[1].next_offer() {
            self.ends[0].accept_offer(1, &offer);
        }
        with_port(self.ends[0].port(1), tag)
    }

    /// The caller's memory, or a staging buffer where the provider is lent none.
    fn span(&mut self, end: usize, bytes: &mut [u8]) -> Span {
        let (span, end) = (lend(bytes), &mut self.ends[end]);
        let is_staged = end.limits().direct_from.is_none();
        Span { region: is_staged.then(|| end.register(span.data, span.len).unwrap()), ..span }
    }

    fn cancel(&mut self, end: usize, tag: u32) {
        self.ends[end].cancel(tag as Token);
        while !self.ends[end].reclaim(tag as Token) {
            assert!(self.start.elapsed() < DEADLINE);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    fn poll(&mut self) {
        assert!(self.start.elapsed() < DEADLINE);
        self.ends.iter_mut().zip(&mut self.ended).for_each(|(end, ended)| end.poll(None, ended).unwrap());
    }

    /// Sends from end 0 or receives at end 1. The tag is also the token.
    fn post(&mut self, end: usize, tag: u32, span: Span) {
        let (token, tag) = (tag as Token, self.on_port(tag));
        loop {
            // SAFETY: tests keep their buffers until the operation has ended.
            let posted = unsafe {
                match end {
                    0 => self.ends[0].send(1, tag, span, Sending::Plain, token),
                    _ => self.ends[1].receive(Some(0), tag, span, token),
                }
            };
            match posted.unwrap() {
                Posted::Busy => self.poll(),
                posted => return assert_eq!(posted, Posted::Pending),
            }
        }
    }

    fn wait(&mut self, end: usize, tag: u32) -> Result<usize> {
        loop {
            match self.ended[end].iter().position(|ended| ended.token == tag as Token) {
                Some(at) => return self.ended[end].swap_remove(at).outcome,
                None => self.poll(),
            }
        }
    }

    fn piece(&self, tag: u32) -> Vec<u8> {
        (0..self.ends[0].limits().piece_bytes).map(|at| (at % 251) as u8 ^ tag as u8).collect()
    }

    /// Moves one whole piece between buffers of the caller's.
    fn transfer(&mut self, tag: u32) -> Result<()> {
        let (mut sent, mut received) = (self.piece(tag), self.piece(!tag));
        let spans = [self.span(0, &mut sent), self.span(1, &mut received)];
        self.post(1, tag, spans[1]);
        self.post(0, tag, spans[0]);
        let outcome = self.wait(1, tag);
        self.wait(0, tag).unwrap();
        outcome.map(|len| assert!(len == sent.len() && sent == received))
    }
}

#[test]
#[ignore = "needs libfabric"]
fn cancelled_transfers_give_memory_back_and_leave_the_network_whole() {
    Libfabric::run(&Libfabric::ALL, &[], || {
        let mut pair = Pair::new();
        let is_lent = pair.ends[0].limits().direct_from.is_some();
        // The shm provider cannot give memory back, and over TCP a second endpoint of rxm is too large.
        assert_eq!(is_lent, ["ofi (tcp)", "ofi (strict)"].contains(&&*pair.ends[0].name()));
        for round in (0..2).filter(|_| is_lent) {
            let [warm, unread, unsent, after] = [1, 2, 3, 4].map(|tag| 10 * round + tag);
            pair.transfer(warm).unwrap();
            let [mut sent, mut room, mut late] = [unread, 0, 0].map(|tag| pair.piece(tag));
            pair.post(0, unread, lend(&mut sent));
            pair.cancel(0, unread);
            drop(sent);
            let _ = pair.wait(0, unread);
            // The adapter receives every piece that was announced, though it may never come.
            pair.post(1, unread, lend(&mut late));

            pair.post(1, unsent, lend(&mut room));
            pair.cancel(1, unsent);
            pair.wait(1, unsent).unwrap_err();
            pair.transfer(after).unwrap();
            assert!(room == pair.piece(0));
            pair.cancel(1, unread);
        }
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_receive_whose_send_never_came_yields_when_its_tag_is_used_again() {
    Libfabric::run(&Libfabric::ALL, &[], || {
        let mut pair = Pair::new();
        let (mut room, token) = (pair.piece(0), 9);
        let (tag, span) = (pair.on_port(1), pair.span(1, &mut room));
        // SAFETY: the room outlives the operation.
        assert_eq!(unsafe { pair.ends[1].receive(Some(0), tag, span, token) }, Ok(Posted::Pending));
        pair.transfer(1).unwrap();
        pair.wait(1, token as u32).unwrap_err();
    });
}

#[test]
#[ignore = "needs libfabric"]
fn the_callers_memory_is_registered_only_while_it_is_lent() {
    Libfabric::run(&[Libfabric::Strict], &[], || {
        let mut pair = Pair::new();
        let (mut ours, mut callers) = (pair.piece(1), pair.piece(2));
        let mut staged = lend(&mut ours);
        staged.region = Some(pair.ends[0].register(staged.data, staged.len).unwrap());
        for tag in 1..=3 {
            pair.post(1, tag, lend(&mut callers));
            assert!(is_registered(&callers));
            pair.post(0, tag, staged);
            pair.wait(1, tag).and(pair.wait(0, tag)).unwrap();
            assert!(is_registered(&ours) && !is_registered(&callers) && ours == callers);
        }
        pair.ends[0].deregister(staged.region.unwrap());
        assert!(!is_registered(&ours));
    });
}

#[test]
#[ignore = "needs libfabric"]
fn the_error_queue_fails_one_transfer_with_the_providers_words() {
    Libfabric::run(&[Libfabric::Strict], &[("STRICT_FAIL_RECEIVE", "2")], || {
        let mut pair = Pair::new();
        let [first, second, third] = [1, 2, 3].map(|tag| pair.transfer(tag));
        assert_eq!((first, third), (Ok(()), Ok(())));
        assert!(second.unwrap_err().to_string().ends_with("Input/output error (the cable is loose)"));
    });
}

#[test]
#[ignore = "needs libfabric"]
fn pieces_are_striped_over_the_nics_that_are_up() {
    Libfabric::run(&[Libfabric::StrictStriped], &[], || {
        let mut pair = Pair::new();
        (1..=6).for_each(|tag| pair.transfer(tag).unwrap());
        assert_eq!(sent_by_nic(), [3 * 4096, 3 * 4096, 0]);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_rank_keeps_to_the_nic_that_is_named() {
    Libfabric::run(
        &[Libfabric::Strict, Libfabric::StrictStriped],
        &[("CCL_MNIC_NAME", "NIC, ^nic0")],
        || {
            let mut pair = Pair::new();
            (1..=2).for_each(|tag| pair.transfer(tag).unwrap());
            assert_eq!(sent_by_nic(), [0, 2 * 4096, 0]);
        },
    );
}

#[test]
#[ignore = "needs libfabric"]
fn only_a_real_fabric_is_the_default() {
    Libfabric::run(&Libfabric::ALL, &[], || {
        let settings = settings_with(&[]);
        let is_strict = settings.ofi_library.as_ref().is_some_and(|path| path.contains("strict"));
        assert_eq!(ofi::real_fabric(&settings).ok(), is_strict.then(|| "strict".to_owned()));
    });
}

#[test]
#[ignore = "needs libfabric"]
fn ranks_that_are_set_up_differently_are_refused() {
    Libfabric::run(&[Libfabric::DebianTcp], &[], || {
        let (mut plain, striped) = (open(0, &[]).unwrap(), open(1, &[("CCL_MNIC", "global")]).unwrap());
        assert!(plain.add_peer(0, &striped.address()).unwrap_err().to_string().contains("CCL_MNIC"));
        assert!(plain.add_peer(0, b"junk").is_err());
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_missing_provider_is_named() {
    Libfabric::run(&[Libfabric::DebianTcp], &[("FI_PROVIDER", "cxi")], || {
        assert!(open(0, &[]).err().unwrap().to_string().contains("FI_PROVIDER=cxi: install the provider"));
    });
}

#[test]
#[ignore = "needs libfabric"]
fn the_programs_signal_handlers_stay() {
    Libfabric::run(&[Libfabric::DebianTcp, Libfabric::CondaTcp, Libfabric::IntelTcp], &[], || {
        let caught = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            status.lines().find(|line| line.starts_with("SigCgt")).unwrap().to_owned()
        };
        let before = caught();
        Pair::new().transfer(1).unwrap();
        assert_eq!(caught(), before);
    });
}

#[test]
fn a_missing_libfabric_says_what_to_install() {
    let refusal = open(0, &[("CCL_OFI_LIBRARY_PATH", "/nowhere/libfabric.so.1")]).err().unwrap().to_string();
    assert!(refusal.contains("/nowhere/libfabric.so.1") && refusal.contains("libfabric1"), "{refusal}");
}
