//! A rank that runs out of file descriptors, and to which its peers then connect.

use ccl::{Communicator, ErrorKind, Op};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::fs::File;
use test_support::in_ranks;

fn use_up_descriptors() -> Vec<File> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(77), maximum: Some(77) }).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

#[track_caller]
fn assert_names_the_limit(error: ccl::Error, culprit: usize) {
    let names_limit =
        error.to_string().contains("the limit is 77") && error.to_string().contains("ulimit -n");
    assert!(error.kind() == ErrorKind::System && error.rank() == Some(culprit) && names_limit, "{error:?}");
}

#[test]
fn on_one_host_all_ranks_learn_the_limit() {
    in_ranks(3, &[], |rank| {
        let worlds: Vec<Communicator> = (0..3).map(|_| ccl::init().unwrap()).collect();
        // Rank 0 makes the memory and hands it out, and the others fetch it.
        for culprit in [0, 2] {
            let held = (rank == culprit).then(use_up_descriptors);
            assert_names_the_limit(worlds[culprit].duplicate().unwrap_err(), culprit);
            drop(held);
            worlds[1].barrier().unwrap();
        }
    });
}

#[test]
fn over_tcp_all_ranks_learn_the_limit() {
    in_ranks(4, &[("CCL_ATL_SHM", "0"), ("CCL_ATL_TRANSPORT", "tcp")], |rank| {
        let comm = ccl::init().unwrap();
        let bystander = ccl::Options::new().set("CCL_ATL_SHM", "1").init().unwrap();
        let _held = (rank == 2).then(use_up_descriptors);
        bystander.barrier().unwrap();
        assert_names_the_limit(comm.allreduce(&mut [1u32; 100], Op::Sum).unwrap_err(), 2);
        bystander.barrier().unwrap();
    });
}
