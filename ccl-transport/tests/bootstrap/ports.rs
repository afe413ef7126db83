//! `MASTER_PORT`, and whatever else may connect to it or listen on it.

use crate::{PORT, assert_error, meet, plain, together, until_deadline};
use ccl_core::{ErrorKind, error};
use ccl_transport::socket::{self, Address, Dialer, Frames, JobKey};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::{fd::AsFd, unix::net::UnixStream},
    thread,
};
use test_support::{DEADLINE, Process, in_loopback_namespace, this_test};

#[test]
fn loopback_is_one_place_however_it_is_spelt_and_can_be_used_again() {
    in_loopback_namespace(|| {
        let ipv6 = if TcpListener::bind("[::1]:0").is_ok() { "[::1]" } else { "127.0.0.1" };
        let names = ["127.0.0.1", ipv6, " LocalHost\r"];
        together(3, |rank| {
            for round in 0..20 {
                meet(plain(rank, 3, &[("MASTER_ADDR", names[(rank + round) % 3])])).unwrap();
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
                    None => socket::wait(&mut dialer.poll_fds().collect::<Vec<_>>(), Some(dialer.timeout())),
                }
            };
            let mut stream = TcpStream::from(socket.as_fd().try_clone_to_owned().unwrap());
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
                    let mut junk = vec![random.random_range(1..4)];
                    junk.extend((0..random.random_range(0..40)).map(|_| random.random::<u8>()));
                    intrude(&Frames::encode(&junk));
                }
            }
            meet(plain(rank, 2, &[("CCL_JOB_KEY", "none")])).unwrap();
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
                junk[9..17].copy_from_slice(&264_u64.to_ne_bytes());
            }
            junk.truncate(random.random_range(0..600));
            thread::scope(|scope| {
                let rank = scope.spawn(|| meet(plain(1, 2, &[("TORCHELASTIC_USE_AGENT_STORE", "True")])));
                let (mut connection, _) = store.accept().unwrap();
                connection.write_all(&junk).unwrap();
                let _ = connection.shutdown(std::net::Shutdown::Write);
                let error = rank.join().unwrap().unwrap_err().to_string();
                assert!(error.contains("PyTorch's store") || error.contains("what rank 0 posted"), "{error}");
            });
        }
    });
}

#[test]
fn a_taken_port_and_an_absent_rank_0_are_named() {
    in_loopback_namespace(|| {
        let abort = &mut |missing: &[usize]| Err(error!(Timeout, "missing {missing:?}"));
        let absent = plain(1, 2, &[]).unwrap().exchange(&[], abort);
        assert_error(absent, ErrorKind::Timeout, &["missing [0]", "127.0.0.1:29500: Connection refused"]);
        let _taken = TcpListener::bind(format!("127.0.0.1:{PORT}")).unwrap();
        assert_error(meet(plain(0, 2, &[])), ErrorKind::Startup, &["127.0.0.1:29500", "in use"]);
    });
}

#[test]
fn a_child_forked_during_a_session_does_not_keep_the_port() {
    in_loopback_namespace(|| {
        let (mut parent_end, mut child_end) = UnixStream::pair().unwrap();
        let mut fork_and_give_up = |_: &[usize]| {
            // SAFETY: the child only uses its socket, and leaves by `_exit`.
            unsafe {
                if libc::fork() == 0 {
                    let _ = child_end.write_all(&[1]).and_then(|()| child_end.read(&mut [0]));
                    libc::_exit(0);
                }
            }
            Err(error!(Timeout, "enough"))
        };
        plain(0, 2, &[]).unwrap().exchange(&[], &mut fork_and_give_up).unwrap_err();
        parent_end.read_exact(&mut [0]).unwrap();
        drop(TcpListener::bind(format!("127.0.0.1:{PORT}")).expect("the child has the port"));
        parent_end.write_all(&[1]).unwrap();
        rustix::process::wait(rustix::process::WaitOptions::empty()).unwrap();
    });
}

#[test]
fn a_root_that_runs_out_of_descriptors_tells_every_rank_its_limit() {
    if std::env::var_os("TEST_ROOT").is_some() {
        setrlimit(Resource::Nofile, Rlimit { current: Some(24), maximum: Some(24) }).unwrap();
        assert_error(meet(plain(0, 30, &[])), ErrorKind::System, &["the limit is 24"]);
        return;
    }
    in_loopback_namespace(|| {
        let root = Process::spawn(this_test().env("TEST_ROOT", "1"));
        for outcome in together(29, |index| meet(plain(index + 1, 30, &[]))) {
            assert_error(outcome, ErrorKind::System, &["the limit is 24", "ulimit -n"]);
        }
        root.finish().success();
    });
}

#[test]
fn a_root_raises_its_soft_limit_on_descriptors() {
    if std::env::var_os("TEST_ROOT").is_some() {
        setrlimit(Resource::Nofile, Rlimit { current: Some(24), maximum: Some(64) }).unwrap();
        meet(plain(0, 30, &[])).unwrap();
        return;
    }
    in_loopback_namespace(|| {
        let root = Process::spawn(this_test().env("TEST_ROOT", "1"));
        together(29, |index| meet(plain(index + 1, 30, &[])).unwrap());
        root.finish().success();
    });
}

#[test]
#[ignore = "needs the machine to itself"]
fn a_thousand_ranks_get_through_a_short_backlog() {
    in_loopback_namespace(|| {
        std::fs::write("/proc/sys/net/core/somaxconn", "8").unwrap();
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
        together(1000, |rank| {
            assert_eq!(
                plain(rank, 1000, &[]).unwrap().exchange(&[], &mut until_deadline()).unwrap().ranks(),
                1000
            )
        });
    });
}
