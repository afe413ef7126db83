//! Sessions from every source, and what each rank hears when one goes wrong.

use crate::{assert_error, meet, plain, settings, together, until_deadline};
use ccl_core::{ErrorKind, Result, Store, error};
use ccl_transport::bootstrap::{Rendezvous, UniqueId, from_store, from_unique_id, threads};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};
use test_support::{Process, in_loopback_namespace, this_test};

#[derive(Default)]
struct MapStore(Mutex<HashMap<String, Vec<u8>>>);

impl Store for MapStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

type Source = Box<dyn Fn(usize, usize) -> Result<Box<dyn Rendezvous>> + Sync>;

/// Runs `body` with a unique id, a store and plain variables in turn.
fn with_each_source(body: impl Fn(&Source)) {
    in_loopback_namespace(|| {
        let id = UniqueId::from_bytes(&UniqueId::new().unwrap().to_bytes()).unwrap();
        let store = Arc::new(MapStore::default());
        let sources: [Source; 3] = [
            Box::new(move |rank, size| from_unique_id(&id, rank, size, &settings(&[]))),
            Box::new(move |rank, size| from_store(store.clone(), rank, size, &settings(&[]))),
            Box::new(|rank, size| plain(rank, size, &[("CCL_JOB_KEY", "secret")])),
        ];
        sources.iter().for_each(body);
    });
}

#[test]
fn ranks_meet_and_share_a_key() {
    with_each_source(|source| {
        let keys = together(5, |rank| meet(source(rank, 5)).unwrap().unwrap());
        assert!(keys.iter().all(|key| *key == keys[0]));
    });
}

#[test]
fn the_longest_values_arrive_though_rank_0_leaves_at_once() {
    with_each_source(|source| {
        together(3, |rank| {
            let values =
                source(rank, 3).unwrap().exchange(&vec![rank as u8; 1 << 20], &mut until_deadline()).unwrap();
            assert!(values.iter().zip(0..).all(|(value, rank)| value == vec![rank; 1 << 20]));
        });
    });
}

#[test]
fn a_signal_every_millisecond_changes_nothing() {
    extern "C" fn ignore(_: libc::c_int) {}
    with_each_source(|source| {
        // SAFETY: the handler does nothing.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut());
        }
        // SAFETY: it only names this thread.
        let (target, met) = (unsafe { libc::pthread_self() }, std::sync::OnceLock::new());
        thread::scope(|scope| {
            scope.spawn(|| meet(source(1, 2).inspect(|_| thread::sleep(Duration::from_millis(50)))).unwrap());
            scope.spawn(|| {
                while met.get().is_none() {
                    // SAFETY: the target outlives this scope.
                    unsafe { libc::pthread_kill(target, libc::SIGALRM) };
                    thread::sleep(Duration::from_millis(1));
                }
            });
            met.get_or_init(|| meet(source(0, 2))).as_ref().unwrap();
        });
    });
}

#[test]
fn differing_sizes_are_named() {
    with_each_source(|source| {
        for result in together(2, |rank| meet(source(rank, 2 + rank))) {
            assert_error(result, ErrorKind::Mismatch, &["world size is", "2 on rank 0", "3 on rank 1"]);
        }
    });
}

#[test]
fn a_rank_that_joins_twice_is_named() {
    with_each_source(|source| {
        let results = together(3, |index| meet(source(index.min(1), 3)));
        for result in results {
            assert_eq!(assert_error(result, ErrorKind::Mismatch, &["rank 1 joined twice"]).rank(), Some(1));
        }
    });
}

#[test]
fn a_second_rank_0_is_named_through_a_store() {
    in_loopback_namespace(|| {
        let store = Arc::new(MapStore::default());
        let client = || from_store(store.clone(), 0, 2, &settings(&[])).unwrap();
        let mut second = Some(client());
        let mut overtake = |_: &[usize]| {
            if let Some(mut second) = second.take() {
                second.exchange(&[], &mut |_| Err(error!(Timeout, "enough"))).unwrap_err();
            }
            Ok(())
        };
        assert_error(client().exchange(&[], &mut overtake), ErrorKind::Mismatch, &["rank 0 joined twice"]);
    });
}

#[test]
fn all_hear_who_never_came() {
    with_each_source(|source| {
        let results = together(2, |index| {
            let mut until_deadline = until_deadline();
            source(2 * index, 4).unwrap().exchange(&[], &mut |missing| match (index, missing) {
                (1, [1, 3]) => Err(error!(Timeout, "ranks 1 and 3 never came")),
                _ => until_deadline(missing),
            })
        });
        for result in results {
            assert_error(result, ErrorKind::Timeout, &["ranks 1 and 3 never came"]);
        }
    });
}

#[test]
fn a_rank_that_comes_just_after_a_failure_hears_its_cause() {
    with_each_source(|source| {
        let results = together(2, |index| {
            if index == 1 {
                let mut until_deadline = until_deadline();
                let left = source(1, 3).unwrap().exchange(&[], &mut |missing| match missing {
                    [2] => Err(error!(System, "out of memory")),
                    _ => until_deadline(missing),
                });
                assert!(left.is_err());
                thread::sleep(Duration::from_millis(50));
            }
            meet(source(2 * index, 3))
        });
        for result in results {
            assert_error(result, ErrorKind::System, &["rank 1 gave up", "out of memory"]);
        }
    });
}

#[test]
fn each_killed_rank_is_named_with_host_and_pid() {
    if let Ok(victim) = std::env::var("VICTIM") {
        let mut client = plain(victim.parse().unwrap(), 3, &[]).unwrap();
        client.exchange(&[], &mut until_deadline()).unwrap();
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    }
    in_loopback_namespace(|| {
        for victim in 0..3 {
            let process = Process::spawn(this_test().env("VICTIM", victim.to_string()));
            let results = together(2, |index| {
                let mut client = plain((victim + 1 + index) % 3, 3, &[])?;
                client.exchange(&[], &mut until_deadline()).unwrap();
                client.exchange(&[], &mut until_deadline())
            });
            for result in results {
                let parts = [&*format!("rank {victim} (host "), &format!("pid {})", process.id())];
                assert_eq!(assert_error(result, ErrorKind::RankLost, &parts).rank(), Some(victim));
            }
        }
    });
}

#[test]
fn threads_meet_and_miss_a_dropped_client() {
    let clients = Mutex::new(threads(4));
    let take = || clients.lock().unwrap().pop().unwrap();
    together(4, |_| meet(Ok(take())).unwrap());
    let mut clients = threads(2);
    clients.pop();
    assert_eq!(assert_error(meet(Ok(clients.remove(0))), ErrorKind::RankLost, &["rank 1"]).rank(), Some(1));
}
