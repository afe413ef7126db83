//! What trace.json says of each call, and of a job that failed.

use crate::*;
use serde_json::json;
use test_support::{rank, start_ranks};

#[test]
fn each_kind_of_call_is_described_and_linked() {
    let dir = tempfile::tempdir().unwrap();
    let job = |comm: Communicator| {
        let (range, peer) = (ccl::range("before any call"), 1 - comm.rank());
        comm.allreduce(&mut [0f32; 100], Op::Max)?;
        drop(range);
        comm.start_broadcast(vec![0u16; 7], 1).wait()?;
        comm.alltoallv_into(&[0u8; 6], &mut [0; 6], &[3, 3], &[3, 3])?;
        comm.alltoallv_into(&[0u8; 8], &mut [0; 8], &[4, 4], &[4, 4])?;
        comm.broadcast(&mut [0u8], 9).unwrap_err();
        let (mut one, mut other) = ([0i64; 2], [0i64; 3]);
        comm.group(|group| group.allreduce(&mut one, Op::Sum).and(group.allreduce(&mut other, Op::Sum)))?;
        let receive = comm.start_recv(vec![0u8; 5], peer, 77);
        comm.send(&[0u8; 5], peer, 77).and(receive.wait())?;
        comm.duplicate()?.barrier()?;
        comm.close()
    };
    traced(dir.path()).set("CCL_ALLREDUCE", "ring").local(2, job).unwrap();
    let summary = ccl_trace(dir.path()).success();
    assert!(summary.stderr.is_empty() && !summary.stdout.contains("the job"), "{summary}");

    for rank in 0..2 {
        let calls = events(dir.path(), rank, "collective");
        let seen: Vec<_> =
            calls.iter().map(|it| json!([it["name"], it["args"]["call"], it["args"]["bytes"]])).collect();
        let wanted = json!([
            ["allreduce", 1, 400],
            ["broadcast", 2, 14],
            ["alltoallv", 3, 6],
            ["alltoallv", 4, 8],
            ["broadcast", 5, 0],
            ["allreduce", 6, 40],
            ["split", 7, 48],
            ["split", 8, 0],
            ["barrier", 1, 0],
            ["close", 9, 0]
        ]);
        assert_eq!(json!(seen), wanted);
        let first = &calls[0]["args"];
        assert_eq!(
            ["type", "op", "algorithm", "transport"].map(|key| &first[key]),
            ["f32", "max", "ring", "shm"]
        );
        assert_eq!([&calls[1]["args"]["root"], &calls[4]["args"]["state"]], [&json!(1), &json!("failed")]);
        assert_ne!(calls[8]["args"]["communicator"], first["communicator"]);

        let exchanges = events(dir.path(), rank, "exchange");
        let seen: Vec<_> =
            exchanges.iter().map(|it| json!([it["name"], it["args"]["peer"], it["args"]["tag"]])).collect();
        assert_eq!(json!(seen), json!([["recv", 1 - rank, 77], ["send", 1 - rank, 77]]));
        let ranges = events(dir.path(), rank, "range");
        assert!(ranges.len() == 1 && ranges[0]["name"] == "before any call");
        assert!(number(&ranges[0]["ts"]) < end(&calls[0]) && number(&calls[0]["ts"]) < end(&ranges[0]));
    }
    let links = [0, 1].map(|rank| events(dir.path(), rank, "link"));
    assert_eq!(links[0].len(), 12);
    for link in &links[0] {
        let other = links[1].iter().find(|other| other["id"] == link["id"]).unwrap();
        assert!([["s", "f"], ["f", "s"]].contains(&[link, other].map(|end| end["ph"].as_str().unwrap())));
    }
}

#[test]
fn waiting_is_told_from_moving_and_traffic_is_counted() {
    let dir = record(2, |comm| {
        comm.barrier()?;
        sleep(Duration::from_millis(if comm.rank() == 0 { 1000 } else { 0 }));
        comm.broadcast(&mut vec![0u8; 3 << 20], 0)
    });
    ccl_trace(dir.path()).success();
    let call = &events(dir.path(), 1, "collective")[1];
    let [waiting, moving] = ["waiting_us", "moving_us"].map(|key| number(&call["args"][key]));
    assert!(
        waiting > moving && moving > 0.0 && (waiting + moving - number(&call["dur"])).abs() < 0.01,
        "{call}"
    );
    assert_has(&fs::read_to_string(dir.path().join("report.html")).unwrap(), &["rank 0 to rank 1: 3 MiB"]);
}

#[test]
fn a_killed_rank_s_trace_goes_up_to_its_last_call() {
    if let Some(rank) = rank() {
        let comm = ccl::init().unwrap();
        (0..3000).for_each(|_| comm.allreduce(&mut [0u32], Op::Sum).unwrap());
        if rank == 1 {
            let _range = ccl::range("last words");
            // SAFETY: it takes no memory.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        comm.allgather(&mut [0u8; 3]).unwrap_err();
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    start_ranks(3, |_, command| _ = command.env("CCL_TRACE", dir.path()))
        .into_iter()
        .for_each(|rank| drop(rank.finish()));
    let summary = ccl_trace(dir.path()).success();
    assert_eq!(summary.stderr, "");
    let facts =
        ["the job failed in allgather #3001", "because of rank 1", "rank 1: had finished allreduce #3000"];
    assert_has(&summary.stdout, &facts);
    assert_has(&fs::read_to_string(dir.path().join("report.html")).unwrap(), &facts);
    assert_eq!(events(dir.path(), 1, "collective").len(), 3000);
    assert_eq!(events(dir.path(), 1, "range")[0]["name"], "last words");
}

#[test]
fn a_job_that_hangs_can_be_read_while_it_does() {
    if let Some(rank) = rank() {
        let comm = ccl::init().unwrap();
        let _request = (rank == 0).then(|| comm.start_barrier());
        println!("stuck");
        return sleep(test_support::DEADLINE);
    }
    let dir = tempfile::tempdir().unwrap();
    let mut ranks = start_ranks(2, |_, command| _ = command.env("CCL_TRACE", dir.path()));
    ranks.iter_mut().for_each(|rank| rank.wait_for_output("stuck"));
    let summary = ccl_trace(dir.path()).success().stdout;
    assert_has(
        &summary,
        &["the job stopped in barrier #1", "rank 0: in barrier #1", "rank 1: had made no call"],
    );
}

/// As PyTorch does for each new group.
#[test]
fn a_process_that_joins_again_stays_one_rank_of_one_job() {
    if let Some(rank) = rank() {
        let (world, mut id) = (ccl::init().unwrap(), ccl::UniqueId::new().unwrap().to_bytes());
        world.broadcast(&mut id, 0).unwrap();
        let reversed =
            Communicator::from_unique_id(&ccl::UniqueId::from_bytes(&id).unwrap(), 1 - rank, 2).unwrap();
        return train(&reversed, 12, |_| rank == 1).unwrap();
    }
    let dir = tempfile::tempdir().unwrap();
    let ranks = start_ranks(2, |_, command| _ = command.env("CCL_TRACE", dir.path()));
    ranks.into_iter().for_each(|rank| drop(rank.finish().success()));
    let summary = ccl_trace(dir.path()).success();
    assert!(
        summary.stdout.starts_with("Verdict: rank 1 came last") && summary.stderr.is_empty(),
        "{summary}"
    );
}

#[test]
fn memory_does_not_grow_with_the_trace() {
    test_support::in_ranks(1, &[], |_| {
        let resident = || {
            let pages = fs::read_to_string("/proc/self/statm").unwrap();
            pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
        };
        let (dir, name) = (tempfile::tempdir().unwrap(), "x".repeat(2000));
        let (_comm, before) = (traced(dir.path()).init().unwrap(), resident());
        (0..20_000).for_each(|_| drop(ccl::range(&name)));
        assert!(resident() < before + (4 << 20));
        assert!(
            fs::read_dir(dir.path()).unwrap().next().unwrap().unwrap().metadata().unwrap().len() > 40_000_000
        );
    });
}
