//! Meetings from every source, and what each rank hears when one goes wrong.

use ccl_core::{Error, ErrorKind, Result, Settings, Store, error};
use ccl_transport::bootstrap::{
    Launcher, Rendezvous, UniqueId, from_launcher, from_store, from_unique_id, launcher, threads,
};
use ccl_transport::socket::{self, Address, Dialer, Frames, JobKey};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::{
    collections::HashMap,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};
use test_support::{DEADLINE, Process, in_loopback_namespace, this_test};

const PORT: &str = "29500";

fn settings(variables: &[(&str, &str)]) -> Settings {
    Settings::new(variables.iter().copied().collect()).unwrap()
}

/// Later entries of `more` replace the usual ones.
fn plain(rank: usize, size: usize, more: &[(&str, &str)]) -> Result<Box<dyn Rendezvous>> {
    let (rank, size) = (rank.to_string(), size.to_string());
    let usual =
        [("RANK", &*rank), ("WORLD_SIZE", &size), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", PORT)];
    from_launcher(&settings(&[&usual, more].concat()))
}

fn patient() -> impl FnMut(&[usize]) -> Result<()> {
    let since = Instant::now();
    move |missing| if since.elapsed() < DEADLINE { Ok(()) } else { panic!("still waiting for {missing:?}") }
}

/// Exchanges twice, and returns the key.
fn meet(seat: Result<Box<dyn Rendezvous>>) -> Result<Option<[u8; 32]>> {
    let mut seat = seat?;
    for round in 0..2 {
        let value = |rank: usize| format!("{round} {rank}").repeat(1 + rank % 3).into_bytes();
        let values = seat.exchange(&value(seat.rank()), &mut patient())?;
        assert!(values.into_iter().eq((0..seat.size()).map(value)));
    }
    assert!(seat.local_address().unwrap().is_loopback());
    Ok(seat.job_key().map(|key| key.0))
}

fn together<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) -> Error {
    let error = result.err().expect("no error");
    assert!(error.kind() == kind && parts.iter().all(|part| error.to_string().contains(part)), "{error:?}");
    error
}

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
                source(rank, 3).unwrap().exchange(&vec![rank as u8; 1 << 20], &mut patient()).unwrap();
            assert!(values.iter().zip(0..).all(|(value, rank)| *value == vec![rank; 1 << 20]));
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
        let seat = || from_store(store.clone(), 0, 2, &settings(&[])).unwrap();
        let mut second = Some(seat());
        let mut overtake = |_: &[usize]| {
            if let Some(mut second) = second.take() {
                second.exchange(&[], &mut |_| Err(error!(Timeout, "enough"))).unwrap_err();
            }
            Ok(())
        };
        assert_error(seat().exchange(&[], &mut overtake), ErrorKind::Mismatch, &["rank 0 joined twice"]);
    });
}

#[test]
fn all_hear_who_never_came() {
    with_each_source(|source| {
        let results = together(2, |index| {
            let mut patient = patient();
            source(2 * index, 4).unwrap().exchange(&[], &mut |missing| match (index, missing) {
                (1, [1, 3]) => Err(error!(Timeout, "ranks 1 and 3 never came")),
                _ => patient(missing),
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
                let mut patient = patient();
                let left = source(1, 3).unwrap().exchange(&[], &mut |missing| match missing {
                    [2] => Err(error!(System, "out of memory")),
                    _ => patient(missing),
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
        let mut seat = plain(victim.parse().unwrap(), 3, &[]).unwrap();
        seat.exchange(&[], &mut patient()).unwrap();
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    }
    in_loopback_namespace(|| {
        for victim in 0..3 {
            let process = Process::spawn(this_test().env("VICTIM", victim.to_string()));
            let results = together(2, |index| {
                let mut seat = plain((victim + 1 + index) % 3, 3, &[])?;
                seat.exchange(&[], &mut patient()).unwrap();
                seat.exchange(&[], &mut patient())
            });
            for result in results {
                let parts = [&*format!("rank {victim} (host "), &format!("pid {})", process.id())];
                assert_eq!(assert_error(result, ErrorKind::RankLost, &parts).rank(), Some(victim));
            }
        }
    });
}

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
        let limit = rustix::process::Rlimit { current: Some(32), maximum: Some(32) };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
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
        assert_eq!(names.filter(|name| name.starts_with("ccl-hub")).count(), 1);
    });
}

#[test]
fn a_process_that_can_start_no_thread_says_so() {
    in_loopback_namespace(|| {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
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

#[test]
fn loopback_is_one_place_however_it_is_spelt_and_can_be_used_again() {
    in_loopback_namespace(|| {
        let ipv6 = if TcpListener::bind("[::1]:0").is_ok() { "[::1]" } else { "127.0.0.1" };
        let names = ["127.0.0.1", ipv6, " LocalHost\r"];
        together(3, |rank| {
            for round in 0..20 {
                assert_eq!(
                    meet(plain(rank, 3, &[("MASTER_ADDR", names[(rank + round) % 3])])).unwrap(),
                    None
                );
            }
        });
    });
}

#[test]
fn strays_and_wrong_keys_cost_the_job_nothing() {
    in_loopback_namespace(|| {
        let keyed = |rank, key| meet(plain(rank, 2, &[("CCL_JOB_KEY", key)]));
        together(2, |rank| {
            let mut strays = Vec::new();
            if rank == 1 {
                assert_error(keyed(1, "wrong"), ErrorKind::Startup, &["127.0.0.1:29500", "CCL_JOB_KEY"]);
                strays.extend((0..200).map(|_| TcpStream::connect(format!("127.0.0.1:{PORT}")).unwrap()));
                for (stray, junk) in
                    strays.iter_mut().rev().zip([&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 4096], b"ccl-rs?\n"])
                {
                    let _ = stray.write_all(junk);
                }
            }
            keyed(rank, "right").unwrap();
        });
    });
}

#[test]
fn junk_and_oversized_frames_behind_the_proof_cost_only_their_connection() {
    in_loopback_namespace(|| {
        let intrude = |bytes: &[u8]| {
            let address = Address::Tcp(format!("127.0.0.1:{PORT}").parse().unwrap());
            let mut dialer = Dialer::new([address], JobKey::NONE.derive(b""));
            let socket = loop {
                match dialer.advance() {
                    Some(socket) => break socket,
                    None => socket::wait(&mut dialer.poll_fds().collect::<Vec<_>>(), Some(dialer.patience())),
                }
            };
            let mut stream = TcpStream::from(socket);
            stream.set_nonblocking(false).unwrap();
            stream.set_read_timeout(Some(DEADLINE)).unwrap();
            stream.write_all(bytes).unwrap();
            assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        };
        together(2, |rank| {
            if rank == 1 {
                intrude(&u32::MAX.to_le_bytes());
                let mut random = SmallRng::seed_from_u64(4);
                for _ in 0..100 {
                    // Anything but a greeting, which from a holder of the key is a rank's.
                    let mut junk = vec![random.random_range(1..8)];
                    junk.extend((0..random.random_range(0..40)).map(|_| random.random::<u8>()));
                    intrude(&Frames::encode(&junk));
                }
            }
            meet(plain(rank, 2, &[])).unwrap();
        });
    });
}

#[test]
fn junk_from_torchruns_store_is_an_error() {
    in_loopback_namespace(|| {
        let store = TcpListener::bind(format!("127.0.0.1:{PORT}")).unwrap();
        let mut random = SmallRng::seed_from_u64(5);
        for round in 0..50 {
            let mut junk: Vec<u8> = (0..300).map(|_| random.random()).collect();
            if round % 2 == 0 {
                junk[9..17].copy_from_slice(&256_u64.to_ne_bytes());
            }
            junk.truncate(random.random_range(0..600));
            thread::scope(|scope| {
                let rank = scope.spawn(|| meet(plain(1, 2, &[("TORCHELASTIC_USE_AGENT_STORE", "True")])));
                let (mut connection, _) = store.accept().unwrap();
                connection.write_all(&junk).unwrap();
                let _ = connection.shutdown(std::net::Shutdown::Write);
                let error = rank.join().unwrap().unwrap_err().to_string();
                assert!(
                    error.contains("torchrun's store") || error.contains("what rank 0 posted"),
                    "{error}"
                );
            });
        }
    });
}

#[test]
fn a_taken_port_and_an_absent_rank_0_are_named() {
    in_loopback_namespace(|| {
        let give_up = &mut |missing: &[usize]| Err(error!(Timeout, "missing {missing:?}"));
        let absent = plain(1, 2, &[]).unwrap().exchange(&[], give_up);
        assert_error(absent, ErrorKind::Timeout, &["missing [0]", "127.0.0.1:29500: Connection refused"]);
        let _taken = TcpListener::bind(format!("127.0.0.1:{PORT}")).unwrap();
        assert_error(meet(plain(0, 2, &[])), ErrorKind::Startup, &["127.0.0.1:29500", "in use"]);
    });
}

#[test]
#[ignore = "needs the machine to itself"]
fn a_thousand_ranks_get_through_a_short_backlog() {
    in_loopback_namespace(|| {
        std::fs::write("/proc/sys/net/core/somaxconn", "8").unwrap();
        let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        rustix::process::setrlimit(
            rustix::process::Resource::Nofile,
            rustix::process::Rlimit { current: files.maximum, ..files },
        )
        .unwrap();
        together(1000, |rank| {
            assert_eq!(plain(rank, 1000, &[]).unwrap().exchange(&[], &mut patient()).unwrap().len(), 1000)
        });
    });
}

#[test]
fn threads_meet_and_miss_a_dropped_seat() {
    let seats = Mutex::new(threads(4));
    let take = || seats.lock().unwrap().pop().unwrap();
    together(4, |_| meet(Ok(take())).unwrap());
    let mut seats = threads(2);
    seats.pop();
    assert_eq!(assert_error(meet(Ok(seats.remove(0))), ErrorKind::RankLost, &["rank 1"]).rank(), Some(1));
}

fn from_text(variables: &str) -> Settings {
    settings(&variables.split_whitespace().filter_map(|pair| pair.split_once('=')).collect::<Vec<_>>())
}

#[test]
fn signs_of_a_launcher_never_make_a_job_of_one() {
    for (variables, missing) in [
        ("SLURM_NTASKS=2", "SLURM_NTASKS=2, but SLURM_PROCID is not set"),
        ("SLURM_NTASKS=2 SLURM_PROCID=0", "SLURM_STEP_NODELIST"),
        ("WORLD_SIZE=2", "RANK is not set"),
        ("RANK=1", "WORLD_SIZE is not set"),
        ("RANK=1 WORLD_SIZE=2", "MASTER_ADDR and MASTER_PORT are not set"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 is not allowed"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost:1 MASTER_PORT=1", "without a port"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=65536", "MASTER_PORT=65536"),
        ("PMI_RANK=0 PMI_SIZE=2", "PMI_FD is not set"),
        ("PMI_RANK=0 PMI_SIZE=2 PMI_FD=100000", "PMI_FD=100000 is not"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "PMIX_RANK is not set"),
        ("RANK=0 WORLD_SIZE=2 CCLRUN_ID=x", "CCLRUN_ID"),
    ] {
        let error = meet(from_launcher(&from_text(variables))).unwrap_err().to_string();
        assert!(error.contains(missing), "{variables}: {error}");
    }
    for variables in ["", "SLURM_NTASKS=1", "WORLD_SIZE=1", "MASTER_ADDR=localhost"] {
        let seat = from_launcher(&from_text(variables)).unwrap();
        assert_eq!((seat.rank(), seat.size()), (0, 1));
        meet(Ok(seat)).unwrap();
    }
}

#[test]
fn the_innermost_launcher_counts() {
    let step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2";
    for (variables, expected) in [
        ("", Launcher::Slurm),
        ("WORLD_SIZE=2", Launcher::Slurm),
        ("RANK=0 WORLD_SIZE=2", Launcher::Variables),
        ("PMIX_RANK=0", Launcher::Pmix),
        ("PMIX_RANK=0 RANK=0 WORLD_SIZE=1", Launcher::Pmix),
        ("PMIX_RANK=0 RANK=0 WORLD_SIZE=16", Launcher::Variables),
        ("PMIX_RANK=0 PMI_FD=5", Launcher::Pmi),
        ("PMI_FD=5 OMPI_COMM_WORLD_SIZE=4", Launcher::OpenMpi),
        ("PMI_FD=5 TORCHELASTIC_USE_AGENT_STORE=True", Launcher::Torchrun),
        ("CCLRUN_ID=x RANK=0 WORLD_SIZE=2", Launcher::CclRun),
        ("CCLRUN_ID=x RANK=0 WORLD_SIZE=2 MASTER_ADDR=192.0.2.1", Launcher::Variables),
    ] {
        assert_eq!(launcher(&from_text(&format!("{step} {variables}"))), Some(expected), "{variables}");
    }
}
