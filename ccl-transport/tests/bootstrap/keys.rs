//! Who may join at `MASTER_PORT` from the same host.

use crate::{assert_error, meet, plain, together, until_deadline};
use ccl_core::{ErrorKind, error};
use rustix::process::{Uid, geteuid};
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use test_support::in_loopback_namespace;

#[test]
fn one_user_on_one_host_needs_no_file_and_each_job_gets_a_new_key() {
    in_loopback_namespace(|| {
        let home = tempfile::tempdir().unwrap();
        let job = || {
            together(3, |rank| {
                meet(plain(rank, 3, &[("HOME", home.path().to_str().unwrap())])).unwrap().unwrap()
            })
        };
        let [first, second] = [job(), job()];
        assert!(first == [first[0]; 3] && second == [second[0]; 3] && first != second);
        assert_eq!(home.path().read_dir().unwrap().count(), 0);
    });
}

#[test]
fn none_opts_out_however_it_is_typed() {
    in_loopback_namespace(|| {
        let keys =
            together(2, |rank| meet(plain(rank, 2, &[("CCL_JOB_KEY", ["none", " NONE\r"][rank])])).unwrap());
        assert_eq!(keys, [None, None]);
    });
}

#[test]
fn a_rank_without_proof_is_refused_and_rank_0_says_so() {
    in_loopback_namespace(|| {
        let [own, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let refused = AtomicBool::new(false);
        together(2, |rank| {
            if rank == 1 {
                for key in ["none", "guess"] {
                    assert_error(
                        meet(plain(1, 2, &[("CCL_JOB_KEY", key)])),
                        ErrorKind::Startup,
                        &["CCL_JOB_KEY"],
                    );
                }
                // Only root can be another user, here in one thread. In a user namespace there is no other.
                let nobody = Uid::from_raw(65534);
                if rustix::fs::chown(other.path(), Some(nobody), None).is_ok() {
                    rustix::thread::set_thread_res_uid(nobody, nobody, nobody).unwrap();
                    assert_eq!(geteuid(), nobody);
                    let stranger = meet(plain(1, 2, &[("HOME", other.path().to_str().unwrap())]));
                    assert_error(stranger, ErrorKind::Startup, &["different job keys", "CCL_JOB_KEY"]);
                }
                return refused.store(true, Relaxed);
            }
            let mut until_deadline = until_deadline();
            let mut on_wait = |missing: &[usize]| {
                if refused.load(Relaxed) { Err(error!(Timeout, "late")) } else { until_deadline(missing) }
            };
            let outcome =
                plain(0, 2, &[("HOME", own.path().to_str().unwrap())]).unwrap().exchange(&[], &mut on_wait);
            assert_error(outcome, ErrorKind::Timeout, &["refused a caller from 127.0.0.1", "CCL_JOB_KEY"]);
        });
    });
}

/// As when a program joins twice, or a job is started again.
#[test]
fn a_rank_that_is_greeted_by_the_last_jobs_root_makes_no_key_file() {
    in_loopback_namespace(|| {
        let home = tempfile::tempdir().unwrap();
        let join = |rank| meet(plain(rank, 2, &[("HOME", home.path().to_str().unwrap())])).unwrap();
        let last_root = std::net::TcpListener::bind(format!("127.0.0.1:{}", crate::PORT)).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| join(1));
            let (mut caller, _) = last_root.accept().unwrap();
            drop(last_root);
            caller.write_all(b"ccl-rs!\n0123456789abcdef").unwrap();
            let _ = caller.read_to_end(&mut Vec::new());
            drop(caller);
            std::thread::sleep(std::time::Duration::from_millis(100));
            join(0);
        });
        assert_eq!(home.path().read_dir().unwrap().count(), 0);
    });
}
