//! What is particular to the `ofi` network, on real builds of libfabric and on the strict one.

use ccl_core::{Result, Settings};
use ccl_transport::{
    net::{Completion, Network, Posted, Sending, Span, Token},
    ofi::{self, Ofi, Placement},
};
use std::{ptr::NonNull, time::Instant};
use test_support::{DEADLINE, Libfabric};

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

/// A function of the strict libfabric.
fn strict<T: Copy>(name: &str) -> T {
    // SAFETY: the library is loaded for good, and callers give the function's type.
    unsafe { *libloading::Library::new(Libfabric::Strict.path()).unwrap().get(name.as_bytes()).unwrap() }
}

fn sent_by_nic() -> [usize; 3] {
    [0, 1, 2].map(|nic| strict::<extern "C" fn(usize) -> usize>("strict_sent")(nic))
}

fn is_registered(bytes: &[u8]) -> bool {
    strict::<extern "C" fn(*const u8, usize) -> bool>("strict_is_registered")(bytes.as_ptr(), bytes.len())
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
        Self { ends, ended: Default::default(), start: Instant::now() }
    }

    fn poll(&mut self) {
        assert!(self.start.elapsed() < DEADLINE);
        self.ends.iter_mut().zip(&mut self.ended).for_each(|(end, ended)| end.poll(None, ended).unwrap());
    }

    /// Sends from end 0 or receives at end 1. The tag is also the token.
    fn post(&mut self, end: usize, tag: u32, span: Span) {
        loop {
            // SAFETY: tests keep their buffers until the operation has ended.
            let posted = unsafe {
                match end {
                    0 => self.ends[0].send(1, tag, span, Sending::Plain, tag as Token),
                    _ => self.ends[1].receive(Some(0), tag, span, tag as Token),
                }
            };
            match posted.unwrap() {
                Posted::Busy => self.poll(),
                _ => return,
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
        self.post(0, tag, lend(&mut sent));
        self.post(1, tag, lend(&mut received));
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
        let is_shm = pair.ends[0].name() == "ofi (shm)";
        // That provider cannot give memory back, so it must never be lent the caller's.
        assert!(!is_shm || pair.ends[0].limits().direct_from.is_none());
        for round in (0..2).filter(|_| !is_shm) {
            let [warm, unread, unsent, after] = [1, 2, 3, 4].map(|tag| 10 * round + tag);
            pair.transfer(warm).unwrap();
            let (mut sent, mut room) = (pair.piece(unread), pair.piece(0));
            pair.post(0, unread, lend(&mut sent));
            pair.ends[0].cancel(unread as Token);
            drop(sent);
            let _ = pair.wait(0, unread);

            pair.post(1, unsent, lend(&mut room));
            pair.ends[1].cancel(unsent as Token);
            pair.wait(1, unsent).unwrap_err();
            pair.transfer(after).unwrap();
            assert!(room == pair.piece(0));
        }
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_receive_whose_send_never_came_yields_when_its_tag_is_used_again() {
    Libfabric::run(&Libfabric::ALL, &[], || {
        let mut pair = Pair::new();
        let (mut room, token) = (pair.piece(0), 9);
        // SAFETY: the room outlives the operation.
        assert_eq!(unsafe { pair.ends[1].receive(Some(0), 1, lend(&mut room), token) }, Ok(Posted::Pending));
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
