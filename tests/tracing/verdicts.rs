//! Planted slow ranks are named, and nobody else is.

use crate::*;

#[track_caller]
fn verdict(dir: TempDir) -> String {
    let Finished { stdout, stderr, .. } = ccl_trace(dir.path()).success();
    assert_eq!(stderr, "");
    println!("{stdout}");
    stdout.lines().filter_map(|line| line.strip_prefix("Verdict: ")).collect::<Vec<_>>().join("\n")
}

#[track_caller]
fn assert_names_only(dir: TempDir, rank: usize, calls: &str) {
    let verdict = verdict(dir);
    assert!(verdict.starts_with(&format!("rank {rank} came last to ")) && verdict.lines().count() == 1);
    assert_has(&verdict, &[&format!("% of {calls}"), ", and cost the others "]);
}

#[test]
fn a_slow_rank_is_named() {
    for (size, slow) in [(2, 0), (4, 3)] {
        assert_names_only(record(size, |comm| train(comm, 12, |_| comm.rank() == slow)), slow, "allreduces");
    }
}

#[test]
fn nobody_is_named_where_all_take_as_long() {
    let dir = record(3, |comm| {
        (0..8).try_for_each(|_| {
            sleep(Duration::from_millis(150));
            comm.barrier()
        })
    });
    assert!(verdict(dir).starts_with("nobody stands out"));
}

#[test]
fn nobody_is_named_where_ranks_take_turns_to_be_slow() {
    assert!(
        verdict(record(4, |comm| train(comm, 16, |step| step % 4 == comm.rank())))
            .starts_with("nobody stands out")
    );
}

#[test]
fn one_long_delay_is_enough() {
    let dir = record(3, |comm| {
        sleep(Duration::from_secs(if comm.rank() == 1 { 1 } else { 0 }));
        comm.barrier()
    });
    assert_names_only(dir, 1, "barriers");
}

/// Rank 2 is last to every barrier of ranks 1 and 2, but only since it waits for rank 0.
#[test]
fn a_rank_that_was_held_up_itself_is_not_named() {
    let dir = record(3, |comm| {
        let pairs = [1, 0].map(|absent| comm.split((comm.rank() != absent).then_some(0), 0).unwrap());
        (0..12).try_for_each(|_| {
            pairs[0].iter().try_for_each(|pair| train(pair, 1, |_| comm.rank() == 0))?;
            pairs[1].iter().try_for_each(Communicator::barrier)
        })
    });
    assert_names_only(dir, 0, "allreduces");
}

#[test]
fn a_slow_rank_is_named_in_non_blocking_calls() {
    let dir = record(3, |comm| {
        let start = |_| {
            sleep(Duration::from_millis(if comm.rank() == 2 { 60 } else { 0 }));
            comm.start_allgather(vec![0u8; 300])
        };
        (0..12).map(start).collect::<Vec<_>>().into_iter().try_for_each(|request| request.wait().map(drop))
    });
    assert_names_only(dir, 2, "allgathers");
}

#[test]
fn a_slow_sender_is_named() {
    let dir = record(2, |comm| {
        (0..12).try_for_each(|step| match comm.rank() {
            0 => comm.recv_any(&mut [0u8; 10], step % 2).map(drop),
            _ => {
                sleep(Duration::from_millis(60));
                comm.send(&[0u8; 10], 0, step % 2)
            }
        })
    });
    assert_names_only(dir, 1, "its sends and receives");
}

#[test]
fn the_headline_begins_with_the_figure_of_the_table() {
    let dir = record(2, |comm| {
        train(comm, 12, |_| comm.rank() == 1)?;
        (0..6).try_for_each(|_| {
            sleep(Duration::from_millis(if comm.rank() == 0 { 15 } else { 0 }));
            comm.barrier()
        })
    });
    let summary = ccl_trace(dir.path()).success().stdout;
    let row = summary.lines().find(|line| line.starts_with("1 ")).unwrap();
    let came_last = row.split_whitespace().find(|cell| cell.ends_with('%')).unwrap();
    assert_has(&summary, &[&format!("Verdict: rank 1 came last to {came_last} of ")]);
    let allreduces = summary.lines().next().unwrap().split(", and cost").next().unwrap();
    assert!(allreduces.contains(" of all calls (") || allreduces.ends_with("of allreduces"), "{summary}");
}
