//! Unique ids, and the process that serves them.

use crate::{assert_error, meet, settings, together};
use ccl_core::ErrorKind;
use ccl_transport::bootstrap::{UniqueId, from_unique_id};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use test_support::{Process, in_loopback_namespace, this_test};

#[test]
fn an_id_whose_maker_has_gone_fails_at_once() {
    if std::env::var("MAKER").is_ok() {
        return println!("id {}.", hex::encode(UniqueId::new().unwrap().to_bytes()));
    }
    in_loopback_namespace(|| {
        let maker = Process::spawn(this_test().env("MAKER", "1"));
        let pid = format!("pid {})", maker.id());
        let printed = maker.finish().success().stdout;
        let text = printed.split_once("id ").unwrap().1.split_once('.').unwrap().0;
        let id = UniqueId::from_bytes(&hex::decode(text).unwrap()).unwrap();
        assert_error(
            meet(from_unique_id(&id, 0, 2, &settings(&[]))),
            ErrorKind::RankLost,
            &[&pid, "tried @ccl-rs/"],
        );
    });
}

#[test]
fn ids_cost_nothing_that_lasts() {
    in_loopback_namespace(|| {
        let limit = Rlimit { current: Some(32), maximum: Some(32) };
        setrlimit(Resource::Nofile, limit).unwrap();
        let ids: Vec<_> = (0..10_000).map(|_| UniqueId::new().unwrap()).collect();
        let none = settings(&[]);
        let keys = together(2, |rank| {
            ids.iter()
                .step_by(40)
                .map(|id| meet(from_unique_id(id, rank, 2, &none)).unwrap())
                .collect::<Vec<_>>()
        });
        assert!(keys[0] == keys[1] && keys[0][0] != keys[0][1]);
        let names = std::fs::read_dir("/proc/self/task")
            .unwrap()
            .flat_map(|task| std::fs::read_to_string(task?.path().join("comm")));
        assert_eq!(names.filter(|name| name.starts_with("ccl-root")).count(), 1);
    });
}

#[test]
fn a_process_that_can_start_no_thread_says_so() {
    in_loopback_namespace(|| {
        // A thread's stack needs new address space, of which this leaves none.
        let usual = getrlimit(Resource::As);
        setrlimit(Resource::As, Rlimit { current: Some(0), ..usual }).unwrap();
        let refused = UniqueId::new();
        setrlimit(Resource::As, usual).unwrap();
        assert_error(refused, ErrorKind::System, &["cannot start a new thread"]);
        meet(from_unique_id(&UniqueId::new().unwrap(), 0, 1, &settings(&[]))).unwrap();
    });
}

#[test]
fn a_forked_child_joins_its_parents_id_and_serves_its_own() {
    in_loopback_namespace(|| {
        let (inherited, none) = (UniqueId::new().unwrap(), settings(&[]));
        // SAFETY: the other threads are idle and hold no lock, and the child leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let own = UniqueId::new().unwrap();
            let met =
                meet(from_unique_id(&inherited, 1, 2, &none)).and(meet(from_unique_id(&own, 0, 1, &none)));
            let served_here = format!("{own:?}").contains(&format!("pid: {}", std::process::id()));
            // SAFETY: it only ends the child.
            unsafe { libc::_exit(i32::from(met.is_err() || !served_here)) };
        }
        meet(from_unique_id(&inherited, 0, 2, &none)).unwrap();
        let (_, status) = rustix::process::wait(rustix::process::WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        meet(from_unique_id(&UniqueId::new().unwrap(), 0, 1, &none)).unwrap();
    });
}

#[test]
fn damaged_ids_are_refused_or_stay_within_bounds() {
    in_loopback_namespace(|| {
        let good = UniqueId::new().unwrap().to_bytes();
        assert_error(UniqueId::from_bytes(&good[..100]), ErrorKind::InvalidArgument, &["100 bytes"]);
        assert_error(UniqueId::from_bytes(&[0; 128]), ErrorKind::InvalidArgument, &["not a unique id"]);
        assert_error(
            UniqueId::from_bytes(&[&good[..4], &[9], &good[5..]].concat()),
            ErrorKind::Mismatch,
            &["version"],
        );
        let mut random = SmallRng::seed_from_u64(3);
        for _ in 0..20_000 {
            let mut bytes = good;
            (0..4).for_each(|_| {
                bytes[random.random_range(0..128)] = random.random::<u8>() >> random.random_range(0..8)
            });
            if let Ok(id) = UniqueId::from_bytes(&bytes) {
                assert_eq!(UniqueId::from_bytes(&id.to_bytes()).unwrap(), id);
            }
        }
    });
}
