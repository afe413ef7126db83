//! Healthy jobs over loopback.

use crate::{NO_SHARED_MEMORY, as_rank, every_collective, over_loopback, sends_and_receives, succeed};
use ccl::{Op, Options};
use test_support::in_ranks;

#[test]
fn every_call_is_right_among_processes() {
    for size in [2, 5] {
        in_ranks(size, &[NO_SHARED_MEMORY], |_| {
            let comm = ccl::init().unwrap();
            every_collective(&comm, &[0, 1, 130, 4096, 4097, 140_007]);
            sends_and_receives(&comm, &[0, 5, 8193, 300_007]);
            comm.close().unwrap();
        });
    }
}

#[test]
fn ranks_may_be_threads_with_a_communicator_each_for_two_of_them() {
    let options = Options::new().set(NO_SHARED_MEMORY.0, NO_SHARED_MEMORY.1);
    let job = options.local(3, |comm| {
        let (twin, pair) =
            (comm.duplicate()?, comm.split(Some(comm.rank() as u64 % 2), -(comm.rank() as i64))?.unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| every_collective(&twin, &[3, 70_000]));
            every_collective(&pair, &[3, 70_000]);
        });
        let (first, second) = (
            comm.start_allreduce(vec![1u8; 2 << 20], Op::Sum),
            twin.start_allreduce(vec![2u8; 2 << 20], Op::Sum),
        );
        let sums = match comm.rank() {
            0 => [first.wait()?, second.wait()?],
            _ => second.wait().and_then(|second| Ok([first.wait()?, second]))?,
        };
        assert!(sums == [vec![3; 2 << 20], vec![6; 2 << 20]]);
        comm.close()
    });
    job.unwrap();
}

fn count(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

#[test]
fn further_communicators_cost_no_descriptor_and_no_thread() {
    as_rank(|world| {
        let cycle = || {
            let comm = world.duplicate().unwrap();
            comm.allreduce(&mut [1u8; 20_000], Op::Sum).unwrap();
            comm
        };
        cycle();
        let before = (count("/proc/self/fd"), count("/proc/self/task"));
        let kept: Vec<_> = (0..50).map(|_| cycle()).collect();
        let after = (count("/proc/self/fd"), count("/proc/self/task"));
        // A pair's connections are made when they are first needed: for credit, and for questions.
        assert!(after.0 <= before.0 + 4 && after.1 == before.1, "{before:?} {after:?} with {}", kept.len());
        world.close().unwrap();
    });
    succeed(over_loopback(2, &[]));
}

#[test]
fn a_rank_connects_only_to_those_it_talks_to() {
    as_rank(|comm| {
        let (rank, size) = (comm.rank(), comm.size());
        comm.send(&[rank as u8], (rank + 1) % size, 0).unwrap();
        comm.recv(&mut [0u8], (rank + size - 1) % size, 0).unwrap();
        let targets =
            std::fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|it| it.path().read_link());
        let sockets = targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count();
        // Rank 0 may still hold the connections of the meeting.
        assert!(rank == 0 || sockets < size / 2, "{sockets} sockets");
    });
    succeed(over_loopback(24, &[]));
}

#[test]
fn a_healthy_job_prints_nothing_and_says_what_it_chose_if_asked() {
    as_rank(|comm| comm.close().unwrap());
    let stderr = |level| {
        let variables = [("CCL_ATL_TRANSPORT", "tcp"), ("CCL_LOG_LEVEL", level)];
        succeed(over_loopback(2, &variables)).into_iter().map(|end| end.stderr).collect::<String>()
    };
    assert!(stderr("warn").lines().all(|line| line.contains("RDMA")));
    assert!(stderr("info").contains("rank 1 uses tcp between hosts, as CCL_ATL_TRANSPORT asks"));
}

/// Every rank has large messages under way to and from all others, with small ones between them.
#[test]
fn small_and_large_messages_share_their_queues() {
    const LENGTHS: [usize; 8] = [300_001, 1, 131_072, 9000, 0, 262_145, 20, 8193];
    let message = |from: usize, tag: usize| {
        (0..LENGTHS[tag]).map(|at| (at * 32 + tag * 4 + from) as u32).collect::<Vec<_>>()
    };
    let options = Options::new().set(NO_SHARED_MEMORY.0, NO_SHARED_MEMORY.1).set("CCL_TIMEOUT", "120");
    let job = options.local(3, |comm| {
        let all = || (0..LENGTHS.len()).flat_map(|tag| (0..3).map(move |peer| (peer, tag)));
        let receive =
            |(peer, tag): (usize, usize)| comm.start_recv(vec![0u32; LENGTHS[tag]], peer, tag as u64);
        let receives: Vec<_> = all().map(receive).collect();
        let sends: Vec<_> =
            all().map(|(peer, tag)| comm.start_send(message(comm.rank(), tag), peer, tag as u64)).collect();
        for (receive, (peer, tag)) in receives.into_iter().zip(all()) {
            assert!(receive.wait()? == message(peer, tag), "tag {tag} from rank {peer}");
        }
        sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
        comm.close()
    });
    job.unwrap();
}
