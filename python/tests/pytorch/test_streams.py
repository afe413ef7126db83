"""Calls on CUDA tensors are ordered on streams, and do not block the host."""

import os
import signal
import time

import ccl_rs
import pytest
import torch
import torch.distributed as dist
from ranks import forked
from torch_ranks import needs_gpu, on_ranks, same, store

pytestmark = needs_gpu
COUNT = 1 << 20
HALF_A_SECOND = 1_000_000_000


def fill_late(tensor, value):
    torch.cuda._sleep(HALF_A_SECOND)
    tensor.fill_(value)


@pytest.mark.parametrize("wait", ["none", "wait", "future"])
@on_ranks()
def test_a_call_comes_between_the_streams_earlier_and_later_work(rank, wait):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        tensor = torch.zeros(COUNT, device="cuda")
        # The first round loads the kernels, which waits for the GPU.
        for value in 0, rank + 1:
            stream.synchronize()
            fill_late(tensor, value)
            work = dist.all_reduce(tensor, async_op=wait != "none")
            if work:
                (work.get_future() if wait == "future" else work).wait()
            doubled = 2 * tensor
        assert not stream.query()
        same(doubled, torch.full_like(tensor, 6))


@on_ranks()
def test_an_input_that_is_freed_is_not_reused_too_early(rank):
    out = torch.zeros(2 * COUNT, device="cuda")
    dist.all_reduce(out)
    dist.barrier()
    if rank == 1:
        torch.cuda._sleep(HALF_A_SECOND)
    work = dist.all_gather_into_tensor(out, torch.ones(COUNT, device="cuda"), async_op=True)
    torch.full([COUNT], 7.0, device="cuda")
    work.wait()
    same(out, torch.ones_like(out))


@on_ranks(CUDA_DEVICE_MAX_CONNECTIONS=1)
def test_a_batch_with_one_hardware_queue(rank):
    mine, theirs = torch.full([8 * COUNT], rank, device="cuda"), torch.full([8 * COUNT], 9, device="cuda")
    batch = [dist.P2POp(dist.irecv, theirs, 1 - rank), dist.P2POp(dist.isend, mine, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(theirs, 1 - mine)


def die_after_a_call(rank, victim=1):
    """Gives the survivor a tensor whose allreduce has failed, or is about to."""
    dist.all_reduce(tensor := torch.ones(COUNT, device="cuda"))
    dist.barrier()
    if rank == victim:
        store().wait(["queued"])
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(tensor)
    store().set("queued", "")
    return tensor


@on_ranks(statuses=[1, -signal.SIGKILL])
def test_a_program_that_never_asks_cannot_read_a_failed_calls_output(rank):
    die_after_a_call(rank).sum().item()


@on_ranks(statuses=[-signal.SIGKILL, 1])
def test_nor_can_it_when_the_rank_that_dies_is_the_leader(rank):
    die_after_a_call(rank, victim=0).sum().item()


@on_ranks(statuses=[0, -signal.SIGKILL])
def test_taking_the_error_lets_the_stream_go_on(rank):
    tensor = die_after_a_call(rank)
    with pytest.raises(ccl_rs.RankLostError):
        dist.barrier()
    assert tensor.isnan().all()


@on_ranks(statuses=[0, -signal.SIGKILL], CCL_ON_DEVICE_ERROR="release")
def test_a_program_that_recovers_reads_nan(rank):
    assert die_after_a_call(rank).isnan().all()
    with pytest.raises(ccl_rs.RankLostError):
        dist.destroy_process_group()


@on_ranks(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_a_graph_with_calls_on_two_streams_in_expandable_segments(rank):
    first, second = (torch.zeros(4 * COUNT, device="cuda") for _ in range(2))
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    dist.all_reduce(first)
    dist.barrier()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work = dist.all_reduce(first, async_op=True)
        dist.all_reduce(second)
        work.wait()
    for replay in range(50):
        first.fill_(replay + rank)
        second.fill_(100 * (replay + rank))
        graph.replay()
        same(first, torch.full_like(first, 2 * replay + 1))
        same(second, torch.full_like(second, 100 * (2 * replay + 1)))


@pytest.mark.parametrize("is_set_up", [False, True])
@on_ranks()
def test_the_first_bf16_allreduce_while_a_receive_waits(rank, is_set_up):
    message = torch.full([COUNT], rank, device="cuda")
    tensor = torch.full([COUNT], rank + 1, dtype=torch.bfloat16, device="cuda")
    if is_set_up:
        dist.all_reduce(torch.ones(1, device="cuda"))
    work = dist.irecv(message, 1) if rank == 0 else None
    dist.all_reduce(tensor)
    torch.cuda.current_stream().synchronize()
    work.wait() if work else dist.send(message, 0)
    same(message, torch.ones_like(message))
    same(tensor, torch.full_like(tensor, 3))


@on_ranks()
def test_the_memory_of_a_freed_tensor_comes_back(rank):
    dist.all_reduce(torch.ones(1, device="cuda"))
    torch.cuda.synchronize()
    dist.barrier()
    free_before, _ = torch.cuda.mem_get_info()
    dist.barrier()
    tensor = torch.ones(1 << 30, device="cuda")
    for _ in range(10):
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
    assert tensor[0].item() == tensor[-1].item() == 1024
    del tensor
    torch.cuda.empty_cache()
    deadline = time.monotonic() + 60
    while (kept := free_before - torch.cuda.mem_get_info()[0]) > 256 << 20:
        assert time.monotonic() < deadline, f"{kept} bytes stay allocated"
        time.sleep(0.01)
    dist.barrier()


@pytest.mark.parametrize("queues", [1, 8])
def test_a_survivor_whose_leader_has_died_reads_nan_after_freeing_memory(queues):
    @on_ranks(
        statuses=[-signal.SIGKILL, 0], CCL_ON_DEVICE_ERROR="release", CUDA_DEVICE_MAX_CONNECTIONS=queues
    )
    def survive(rank):
        spare = torch.empty(64 * COUNT, device="cuda")
        tensor = die_after_a_call(rank, victim=0)
        del spare
        torch.cuda.empty_cache()
        assert tensor.cpu().isnan().all()
        with pytest.raises(ccl_rs.RankLostError):
            dist.destroy_process_group()

    survive()


class OnlyInterface:
    def __init__(self, inner):
        self.inner, self.__cuda_array_interface__ = inner, inner.__cuda_array_interface__


def test_the_package_takes_cuda_tensors():
    def body(rank):
        with ccl_rs.init() as comm, torch.cuda.stream(stream := torch.cuda.Stream()):
            for dtype in torch.float32, torch.bfloat16:
                fill_late(tensor := torch.zeros(COUNT, dtype=dtype, device="cuda"), rank + 1)
                comm.allreduce(tensor)
                same(tensor, torch.full_like(tensor, 3))
            fill_late(tensor := torch.zeros(COUNT, device="cuda"), rank + 1)
            comm.on(stream).allreduce(OnlyInterface(tensor))
            same(tensor, torch.full_like(tensor, 3))
            with pytest.raises(ccl_rs.InvalidArgumentError, match="not on the same device"):
                comm.allreduce(tensor, out=tensor.cpu())

    forked(body)


def test_the_package_takes_cupy_arrays_on_their_stream():
    def body(rank):
        import cupy

        with ccl_rs.init() as comm, cupy.cuda.Stream(non_blocking=True) as stream:
            mine, out = cupy.zeros(COUNT), cupy.zeros((2, COUNT))
            comm.allgather(mine, out=out)
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(HALF_A_SECOND)
            mine.fill(rank + 1)
            comm.start.allgather(mine, out=out)
            assert not stream.done
            assert out.get().mean(axis=1).tolist() == [1, 2]

    pytest.importorskip("cupy")
    forked(body)


@on_ranks()
def test_a_cuda_graph_replays_its_calls_on_new_inputs(rank):
    tensor, graph = torch.zeros(COUNT, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(tensor)
    dist.barrier()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
    for value in 1, 5:
        tensor.fill_(value + rank)
        graph.replay()
        same(tensor, torch.full_like(tensor, 2 * (2 * value + 1)))
