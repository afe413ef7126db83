//! Kinds of memory, and what waits for the whole device.

use super::*;

/// The leader of a shared GPU maps its follower's buffer. Nobody makes a call after the free.
#[test]
#[ignore = "needs CUDA"]
fn freed_memory_comes_back() {
    only_on_cuda!();
    const BYTES: usize = 4 << 30;
    in_ranks(2, &[], |rank| {
        let Rig { comm, mut queue, .. } = Rig::new(0);
        stream_of(&queue);
        let free_bytes = || {
            let [mut free, mut total] = [0usize; 2];
            cuda!(cuMemGetInfo_v2(&raw mut free, &raw mut total));
            free
        };
        comm.on(&mut queue).barrier().and_then(|()| queue.finish()).unwrap();
        let before = free_bytes();
        comm.barrier().unwrap();
        let buffer = queue.allocate::<u8>(if rank == 1 { BYTES } else { 1000 }).unwrap();
        for _ in 0..5 {
            comm.on(&mut queue)
                .allreduce(&mut buffer.slice(..1000).unwrap(), Op::Max)
                .and_then(|()| queue.finish())
                .unwrap();
        }
        drop(buffer);
        comm.barrier().unwrap();
        eventually(|| free_bytes() + BYTES / 2 > before);
        comm.barrier().unwrap();
    });
}

/// As PyTorch's `expandable_segments` makes them. Only rank 0 or only rank 1 has one, so its peer's is mapped.
#[test]
#[ignore = "needs CUDA"]
fn a_buffer_that_spans_several_allocations() {
    only_on_cuda!();
    in_ranks(2, &[], |rank| {
        let Rig { comm, mut queue, .. } = Rig::new(0);
        let (stream, base) = (stream_of(&queue), virtual_memory(3, 4));
        let count = 3 * PIECE / 4 - 100;
        let (plain, on) = (queue.upload(&vec![0u32; count]).unwrap(), On::new(queue.raw()));
        // SAFETY: the memory is kept to the end of the process.
        let start = |at: *mut u8, count| unsafe {
            comm.start_on(&Call::new(Allreduce, at, at, count, DataType::U32), &on)
        };
        for round in 0..8 {
            let at = if round % 2 == rank { (base + 400) as *mut u8 } else { plain.raw().0 };
            let mut values: Vec<_> = (0..count).map(|index| (index * (rank + 1) + round) as u32).collect();
            cuda!(cuMemcpyAsync(at, values.as_ptr(), 4 * count, stream));
            start(at, count).unwrap();
            cuda!(cuMemcpyAsync(values.as_mut_ptr(), at, 4 * count, stream));
            queue.finish().unwrap();
            assert!(
                values.iter().enumerate().all(|(index, &sum)| sum as usize == 3 * index + 2 * round),
                "round {round}"
            );
        }
        let error = start((base + 400) as *mut u8, count + 1).err().expect("the last piece is not backed");
        assert!(error.to_string().contains("past its allocation"), "{error}");
    });
}

/// The first calls on an allocation bounce, and later ones use it where it is.
#[test]
#[ignore = "needs CUDA"]
fn calls_of_several_rounds() {
    only_on_cuda!();
    for path in [DEFAULT, SLICES] {
        in_ranks(2, path, |rank| {
            let mut rig = Rig::new(130 << 20);
            let case = |collective, count| Case { dtype: DataType::U32, ..Case::new(collective, count) };
            rig.check(&Case { in_place: true, ..case(Alltoall, 8_400_001) });
            rig.check(&case(Allreduce, 34_000_001));
            rig.check(&case(Allgatherv, 5_700_001));
            let stream = stream_of(&rig.queue);
            rig.check_through(&case(ReduceScatter, 11_200_001), |rig, call, buffers, offsets| {
                Graph::capture(stream, || drop(rig.start(call, buffers, offsets).unwrap())).replay();
            });
            // One rank bounces while the other does not.
            if rank == 1 {
                rig.arenas[1] = rig.queue.allocate(130 << 20).unwrap();
            }
            rig.check(&case(ReduceScatter, 11_200_001));
        });
    }
}

/// As `cudaMallocAsync` gives it: it cannot be exported, and is freed while the call is still queued.
#[test]
#[ignore = "needs CUDA"]
fn memory_of_a_stream_ordered_pool_on_the_default_stream() {
    only_on_cuda!();
    in_ranks(2, &[], |rank| {
        let Rig { comm, queue, .. } = Rig::new(0);
        stream_of(&queue);
        let on = On::new(RawQueue::Cuda(std::ptr::null_mut()));
        for round in 0..4 {
            let (mut at, mut values) = (0u64, vec![(round + rank) as u32; 50_000]);
            cuda!(cuMemAllocAsync(&raw mut at, 4 * values.len(), 0));
            cuda!(cuMemcpyAsync(at, values.as_ptr(), 4 * values.len(), 0));
            let call = Call::new(Allreduce, at as *const u8, at as *mut u8, values.len(), DataType::U32);
            // SAFETY: the stream frees the memory after the call.
            let request = unsafe { comm.start_on(&call, &on) }.unwrap();
            cuda!(cuMemcpyAsync(values.as_mut_ptr(), at, 4 * values.len(), 0));
            cuda!(cuMemFreeAsync(at, 0));
            cuda!(cuStreamSynchronize(0));
            assert!(request.wait().is_ok() && values == [2 * round as u32 + 1; 50_000], "round {round}");
        }
    });
}
