use super::*;
use crate::bootstrap::wire::{decode, encode};
use rand::{Rng, SeedableRng, rngs::SmallRng};

fn who(pid: u32) -> ProcessId {
    ProcessId { name: ccl_core::membership::Identity { host: "here".into(), pid }, nonce: pid.into() }
}

fn join(sessions: &mut Sessions, client: ClientId, rank: usize, size: usize, pid: u32) {
    assert!(sessions.handle(client, Request::Hello { protocol: PROTOCOL, session: [0; 16], rank }, None));
    assert!(sessions.handle(client, Request::Join { size, who: who(pid) }, None));
}

fn failure(sessions: &Sessions, client: ClientId) -> Option<String> {
    sessions.outbox.iter().find_map(|(clients, reply)| match reply {
        Reply::Failed(error) if clients.contains(&client) => Some(error.to_string()),
        _ => None,
    })
}

#[test]
fn another_protocol_version_is_named_to_early_and_late_ranks() {
    let mut sessions = Sessions::new(who(0));
    join(&mut sessions, 0, 0, 3, 10);
    sessions.handle(1, Request::Hello { protocol: 99, session: [0; 16], rank: 1 }, None);
    assert!(sessions.has_unnotified());
    join(&mut sessions, 2, 2, 3, 12);
    assert!(!sessions.has_unnotified());
    assert!(sessions.outbox.contains(&(vec![1], Reply::OtherProtocol(PROTOCOL))));
    for client in [0, 2] {
        assert!(
            failure(&sessions, client).unwrap().contains(&format!("version is 99 on rank 1 but {PROTOCOL}"))
        );
    }
}

#[test]
fn a_used_id_serves_the_same_processes_again_and_no_other() {
    let mut sessions = Sessions::new(who(0));
    for (client, rank, size, pid) in
        [(0, 0, 2, 10), (1, 1, 2, 11), (2, 1, 2, 12), (3, 2, 3, 13), (4, 1, 2, 11)]
    {
        join(&mut sessions, client, rank, size, pid);
    }
    assert!(failure(&sessions, 2).unwrap().contains("rank 1 joined twice"));
    assert!(failure(&sessions, 3).unwrap().contains("world size is 3 on rank 2 but 2"));
    assert!([0, 1, 4].into_iter().all(|client| failure(&sessions, client).is_none()));
}

/// Requests in any order, some with damaged bytes, neither mix ranks' values up nor leave anything behind.
#[test]
fn random_requests_keep_the_books_straight() {
    let mut rounds = 0;
    for seed in 0..300 {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut sessions = Sessions { reusable: seed % 2 == 0, ..Sessions::new(who(0)) };
        let closed = "closed";
        let mut clients: Vec<(ClientId, usize)> = (0..5).map(|client| (client, 0)).collect();
        for fresh in 5..300 {
            let (client, step) = &mut clients[random.random_range(0..5)];
            let request = match if random.random_bool(0.05) { random.random_range(0..3) } else { *step } {
                0 => Request::Hello { protocol: PROTOCOL, session: [0; 16], rank: random.random_range(0..2) },
                1 => Request::Join { size: 2, who: who(random.random_range(0..2)) },
                _ => Request::Contribute(client.to_le_bytes().into()),
            };
            *step += 1;
            let mut bytes = encode(&request)[4..].to_vec();
            if *step < 3 && random.random_bool(0.2) {
                let at = random.random_range(0..bytes.len());
                bytes[at] = random.random();
            }
            if *step > 5 || !decode(&bytes).is_ok_and(|request| sessions.handle(*client, request, None)) {
                sessions.leave(*client, closed);
                (*client, *step) = (fresh, 0);
            }
            for (joined, reply) in sessions.outbox.drain(..) {
                if let Reply::Values(values, _) = reply {
                    assert!(joined.iter().map(|client| client.to_le_bytes()).eq(values.iter()));
                    rounds += 1;
                }
            }
        }
        clients.iter().for_each(|(client, _)| sessions.leave(*client, closed));
        assert!(
            sessions.clients.is_empty() && sessions.sessions.is_empty() && sessions.open.is_empty(),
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
