//! A process that shares a GPU ends its failed calls, whatever the program does meanwhile.

use super::*;

const COUNT: usize = PIECE / 4;

/// Rank 0, which runs the kernel for both, dies. Each of rank 1's buffers is then filled, although copies are queued
/// behind its calls and its thread waits inside the driver.
fn survive_the_leader(rank: usize, frees: bool) {
    let Rig { comm, mut queue, .. } = Rig::new(0);
    let (stream, on) = (stream_of(&queue), On::new(queue.raw()));
    let mut mapped = queue.upload(&[1u32; COUNT]).unwrap();
    for _ in 0..4 {
        comm.on(&mut queue).allreduce(&mut mapped, Op::Max).and_then(|()| queue.finish()).unwrap();
        comm.barrier().unwrap();
    }
    if rank == 0 {
        comm.recv::<u8>(&mut [], 1, 1).unwrap();
        std::process::exit(0);
    }
    let (mut pooled, mut pinned, spare) = (0u64, 0u64, queue.allocate::<u8>(4 * PIECE).unwrap());
    cuda!(cuMemAllocAsync(&raw mut pooled, PIECE, stream));
    let buffers = [mapped.raw().0 as u64, virtual_memory(1, 1), pooled];
    cuda!(cuMemHostAlloc(&raw mut pinned, (buffers.len() + 1) * PIECE, 0));
    for (index, at) in buffers.into_iter().enumerate() {
        let call = Call::new(Allreduce, at as *const u8, at as *mut u8, COUNT, DataType::U32);
        // SAFETY: the memory is kept to the end of the process.
        unsafe { comm.start_on(&call, &on) }.unwrap();
        cuda!(cuMemcpyAsync(pinned as usize + index * PIECE, at, PIECE, stream));
        cuda!(cuMemcpyAsync(at, pinned as usize + buffers.len() * PIECE, PIECE, stream));
    }
    comm.send::<u8>(&[], 0, 1).unwrap();
    if frees {
        drop(spare);
    }
    cuda!(cuStreamSynchronize(stream));
    // SAFETY: the stream has written that much pinned memory.
    let outputs = unsafe { std::slice::from_raw_parts(pinned as *const u32, buffers.len() * COUNT) };
    assert_eq!(outputs.iter().position(|&value| value != u32::MAX), None);
    assert_eq!(comm.check().unwrap_err().kind(), ErrorKind::RankLost);
}

#[test]
#[ignore = "needs CUDA"]
fn a_failed_call_is_filled_behind_copies_and_during_a_free() {
    only_on_cuda!();
    in_ranks(2, &[], |rank| survive_the_leader(rank, true));
}

#[test]
#[ignore = "needs CUDA"]
fn a_failed_call_is_filled_where_the_gpu_has_no_room_for_another_context() {
    only_on_cuda!();
    if has_one_queue() || backend().devices().unwrap()[0].name != "test driver" {
        return println!("skipped: it needs the test driver, with several queues");
    }
    in_ranks(2, &[("CUDA_TEST_DRIVER_CONTEXTS", "1")], |rank| survive_the_leader(rank, false));
}
