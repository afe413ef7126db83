//! Calls that are captured and replayed.

use super::*;

#[test]
#[ignore = "needs CUDA"]
fn replayed_graphs_take_new_inputs_between_ordinary_calls() {
    only_on_cuda!();
    for path in [DEFAULT, SLICES, OVER_TCP] {
        in_ranks(3, path, |_| {
            let mut rig = Rig::new(1 << 18);
            let stream = stream_of(&rig.queue);
            for collective in COLLECTIVES {
                let (case, mut graph) = (Case { root: 1, ..Case::new(collective, 5003) }, None);
                for _ in 0..3 {
                    rig.check_through(&case, |rig, call, buffers, offsets| {
                        let capture =
                            || Graph::capture(stream, || drop(rig.start(call, buffers, offsets).unwrap()));
                        graph.get_or_insert_with(capture).replay();
                    });
                    rig.check(&Case::new(Allreduce, 77));
                }
            }
        });
    }
}

#[test]
#[ignore = "needs CUDA"]
fn replays_and_calls_with_nothing_waiting_in_between() {
    only_on_cuda!();
    for path in [DEFAULT, SLICES, OVER_TCP] {
        in_ranks(2, path, |rank| {
            let Rig { comm, mut queue, .. } = Rig::new(0);
            let [mut mine, mut theirs] = [0; 2].map(|_| queue.upload(&[rank as u32 + 1; 3000]).unwrap());
            let graph = Graph::capture(stream_of(&queue), || {
                let mut calls = comm.on(&mut queue);
                calls
                    .group(|group| group.send(&mine, 1 - rank, 0).and(group.recv(&mut theirs, 1 - rank, 0)))
                    .unwrap();
                calls.allreduce_into(&theirs, &mut mine, Op::Sum).unwrap();
            });
            for _ in 0..10 {
                graph.replay();
                comm.on(&mut queue).allreduce(&mut mine, Op::Sum).unwrap();
            }
            assert_eq!(queue.download(&mine).unwrap(), [3 << 19; 3000]);
            assert_eq!(ccl::internal::devices(&comm).captured_calls(), 2);
            drop(graph);
            eventually(|| ccl::internal::devices(&comm).captured_calls() == 0);
            comm.close().unwrap();
        });
    }
}

/// As a graph has it that PyTorch captures with one asynchronous allreduce and one ordinary one. Neither buffer can be
/// exported, and no edge of the caller's lies between the two calls.
#[test]
#[ignore = "needs CUDA"]
fn calls_on_two_branches_of_a_graph() {
    only_on_cuda!();
    const COUNT: usize = 1 << 18;
    for path in [DEFAULT, SLICES] {
        in_ranks(2, path, |rank| {
            let Rig { comm, mut queue, device, .. } = Rig::new(0);
            let side = device.queue().unwrap();
            let ([stream, side_stream], mut event) = ([&queue, &side].map(stream_of), 0u64);
            let buffers = [0; 2].map(|_| virtual_memory(1, 1));
            cuda!(cuEventCreate(&raw mut event, 2));
            let follow = |follower: u64, leader: u64| {
                cuda!(cuEventRecord(event, leader));
                cuda!(cuStreamWaitEvent(follower, event, 0));
            };
            let graph = Graph::capture(stream, || {
                follow(side_stream, stream);
                for (at, queue) in buffers.iter().zip([&side, &queue]) {
                    let call = Call::new(Allreduce, *at as *const u8, *at as *mut u8, COUNT, DataType::U32);
                    // SAFETY: the memory is kept to the end of the process.
                    unsafe { comm.start_on(&call, &On::new(queue.raw())) }.unwrap();
                }
                follow(stream, side_stream);
            });
            for round in 0..10 {
                let mut values = [1, 100].map(|scale| vec![scale * (round + rank as u32); COUNT]);
                buffers
                    .iter()
                    .zip(&values)
                    .for_each(|(at, values)| cuda!(cuMemcpyAsync(*at, values.as_ptr(), 4 * COUNT, stream)));
                graph.replay();
                buffers.iter().zip(&mut values).for_each(|(at, values)| {
                    cuda!(cuMemcpyAsync(values.as_mut_ptr(), *at, 4 * COUNT, stream))
                });
                queue.finish().unwrap();
                assert!(
                    values == [1, 100].map(|scale| vec![scale * (2 * round + 1); COUNT]),
                    "round {round}"
                );
            }
        });
    }
}

#[test]
#[ignore = "needs CUDA"]
fn a_replay_whose_peer_has_died_lets_its_stream_go_on() {
    only_on_cuda!();
    if let Some(rank) = rank() {
        let Rig { comm, mut queue, .. } = Rig::new(0);
        let graph = Graph::capture(stream_of(&queue), || comm.on(&mut queue).barrier().unwrap());
        graph.replay();
        queue.finish().unwrap();
        if std::env::var("VICTIM") == Ok(rank.to_string()) {
            std::process::exit(0);
        }
        (0..3).for_each(|_| graph.replay());
        queue.finish().unwrap();
        let error = comm.check().unwrap_err();
        return assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLost, Some(1 - rank)), "{error}");
    }
    for victim in ["0", "1"] {
        start_ranks(2, |_, command| _ = command.env("VICTIM", victim))
            .into_iter()
            .for_each(|rank| _ = rank.finish().success());
    }
}

/// Replays of one call all have the same stamp, so a packet that was left over would pass for a new one.
#[test]
#[ignore = "needs CUDA"]
fn small_replays_never_read_an_earlier_ones_data_and_find_a_mismatch() {
    only_on_cuda!();
    for other_count in [50, 50_000] {
        in_ranks(2, &[SLICES[0], ("OTHER_COUNT", &other_count.to_string())], |rank| {
            let Rig { comm, mut queue, .. } = Rig::new(0);
            let other_count = std::env::var("OTHER_COUNT").unwrap().parse().unwrap();
            let mut buffers =
                [100, other_count].map(|count| queue.upload(&vec![rank as f32 + 1.0; count]).unwrap());
            let graphs = buffers.each_mut().map(|buffer| {
                Graph::capture(stream_of(&queue), || comm.on(&mut queue).allreduce(buffer, Op::Sum).unwrap())
            });
            (0..25).for_each(|_| graphs[0].replay());
            assert_eq!(queue.download(&buffers[0]).unwrap(), [(3 << 24) as f32; 100]);

            comm.barrier().unwrap();
            graphs[rank].replay();
            assert!(queue.download(&buffers[rank]).unwrap().iter().all(|sum| sum.is_nan()));
            eventually(|| comm.check().is_err());
            assert_eq!(comm.check().unwrap_err().kind(), ErrorKind::Mismatch);
        });
    }
}
