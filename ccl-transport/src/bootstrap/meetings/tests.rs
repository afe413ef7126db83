use super::*;
use crate::bootstrap::wire::{decode, encode};
use rand::{Rng, SeedableRng, rngs::SmallRng};

fn who(pid: u32) -> ProcessId {
    ProcessId { name: ccl_core::membership::Identity { host: "here".into(), pid }, nonce: pid.into() }
}

fn join(meetings: &mut Meetings, guest: Guest, rank: usize, size: usize, pid: u32) {
    assert!(meetings.handle(guest, Request::Hello { protocol: PROTOCOL, meeting: [0; 16], rank }, None));
    assert!(meetings.handle(guest, Request::Join { size, who: who(pid) }, None));
}

fn failure(meetings: &Meetings, guest: Guest) -> Option<String> {
    meetings.outbox.iter().find_map(|(guests, reply)| match reply {
        Reply::Failed(error) if guests.contains(&guest) => Some(error.to_string()),
        _ => None,
    })
}

#[test]
fn another_protocol_version_is_named_to_early_and_late_ranks() {
    let mut meetings = Meetings::new(who(0));
    join(&mut meetings, 0, 0, 3, 10);
    meetings.handle(1, Request::Hello { protocol: 99, meeting: [0; 16], rank: 1 }, None);
    assert!(meetings.has_untold());
    join(&mut meetings, 2, 2, 3, 12);
    assert!(!meetings.has_untold());
    assert!(meetings.outbox.contains(&(vec![1], Reply::OtherProtocol(PROTOCOL))));
    for guest in [0, 2] {
        assert!(failure(&meetings, guest).unwrap().contains("protocol version is 99 on rank 1 but 1"));
    }
}

#[test]
fn a_used_id_serves_the_same_processes_again_and_no_other() {
    let mut meetings = Meetings::new(who(0));
    for (guest, rank, size, pid) in
        [(0, 0, 2, 10), (1, 1, 2, 11), (2, 1, 2, 12), (3, 2, 3, 13), (4, 1, 2, 11)]
    {
        join(&mut meetings, guest, rank, size, pid);
    }
    assert!(failure(&meetings, 2).unwrap().contains("rank 1 joined twice"));
    assert!(failure(&meetings, 3).unwrap().contains("world size is 3 on rank 2 but 2"));
    assert!([0, 1, 4].into_iter().all(|guest| failure(&meetings, guest).is_none()));
}

/// Requests in any order, some with damaged bytes, neither mix ranks' values up nor leave anything behind.
#[test]
fn random_requests_keep_the_books_straight() {
    let mut rounds = 0;
    for seed in 0..300 {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut meetings = Meetings { reusable: seed % 2 == 0, ..Meetings::new(who(0)) };
        let closed = std::io::Error::other("closed");
        let mut guests: Vec<(Guest, usize)> = (0..5).map(|guest| (guest, 0)).collect();
        for fresh in 5..300 {
            let (guest, step) = &mut guests[random.random_range(0..5)];
            let request = match if random.random_bool(0.05) { random.random_range(0..3) } else { *step } {
                0 => Request::Hello { protocol: PROTOCOL, meeting: [0; 16], rank: random.random_range(0..2) },
                1 => Request::Join { size: 2, who: who(random.random_range(0..2)) },
                _ => Request::Give(guest.to_le_bytes().into()),
            };
            *step += 1;
            let mut bytes = encode(&request)[4..].to_vec();
            if *step < 3 && random.random_bool(0.2) {
                let at = random.random_range(0..bytes.len());
                bytes[at] = random.random();
            }
            if *step > 5 || !decode(&bytes).is_ok_and(|request| meetings.handle(*guest, request, None)) {
                meetings.leave(*guest, &closed);
                (*guest, *step) = (fresh, 0);
            }
            for (seated, reply) in meetings.outbox.drain(..) {
                if let Reply::Values(values, _) = reply {
                    assert!(
                        seated
                            .iter()
                            .map(|guest| guest.to_le_bytes())
                            .eq(values.iter().map(|value| &value[..]))
                    );
                    rounds += 1;
                }
            }
        }
        guests.iter().for_each(|(guest, _)| meetings.leave(*guest, &closed));
        assert!(
            meetings.places.is_empty() && meetings.meetings.is_empty() && meetings.open.is_empty(),
            "{seed}"
        );
    }
    assert!(rounds > 100, "{rounds}");
}

#[test]
fn random_bytes_decode_or_are_refused() {
    let mut random = SmallRng::seed_from_u64(0);
    let mut decoded = 0;
    for _ in 0..20_000 {
        let length = random.random_range(0..40);
        let bytes: Vec<u8> = (0..length)
            .map(|_| if random.random_bool(0.8) { random.random_range(0..5) } else { random.random() })
            .collect();
        if let Ok(reply) = decode::<Reply>(&bytes) {
            assert_eq!(decode::<Reply>(&encode(&reply)[4..]).unwrap(), reply);
            decoded += 1;
        }
    }
    assert!((1000..19_000).contains(&decoded), "{decoded}");
}
