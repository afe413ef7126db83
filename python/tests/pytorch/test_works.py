"""Works and their futures on the host."""

import threading
import time
import weakref
from datetime import timedelta

import ccl_rs
import pytest
import torch
import torch.distributed as dist
from torch_ranks import on_ranks, same, store

BRIEFLY = timedelta(seconds=0.2)


@on_ranks()
def test_after_a_wait_the_future_is_done_and_its_callbacks_have_run(rank):
    for turn in range(300):
        work, seen = dist.all_reduce(torch.ones(1 << turn % 18), async_op=True), []
        early = work.get_future().then(seen.append) if turn % 3 else None
        time.sleep(0.001 * (turn % 5 == rank))
        work.wait()
        assert work.is_completed() and work.get_future().done()
        assert early is None or (early.done() and len(seen) == 1)


@pytest.mark.parametrize("operation", ["all_reduce", "irecv"])
@on_ranks()
def test_a_wait_that_runs_out_ends_nothing(rank, operation):
    tensor = torch.tensor([rank + 1.0])
    if rank == 0:
        work = dist.irecv(tensor, 1) if operation == "irecv" else dist.all_reduce(tensor, async_op=True)
        with pytest.raises(ccl_rs.RankTimeoutError, match="the operation goes on"):
            work.wait(BRIEFLY)
        assert not work.is_completed()
        store().set("come", "")
        assert work.wait(timedelta(days=100_000))
    else:
        store().wait(["come"])
        dist.send(tensor, 0) if operation == "irecv" else dist.all_reduce(tensor)
    assert tensor == (2 if operation == "irecv" else 3)
    dist.barrier()


@on_ranks()
def test_a_callback_may_wait_for_later_calls(rank):
    if rank == 1:
        store().wait(["added"])
    first, second = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
    later = second.get_future()

    def callback(done):
        return (
            done.value()[0]
            + later.wait()[0]
            + dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0]
        )

    chained = first.get_future().then(callback)
    store().set("added", "")
    assert chained.wait() == 6


@on_ranks()
def test_receives_end_in_any_order(rank):
    if rank == 0:
        first, second = (dist.irecv(torch.zeros(1), 1, tag=tag).get_future() for tag in (1, 2))
        assert second.wait()[0] == 2 and not first.done()
        store().set("go on", "")
        assert first.wait()[0] == 1
    else:
        dist.send(torch.tensor([2.0]), 0, tag=2)
        store().wait(["go on"])
        dist.send(torch.tensor([1.0]), 0, tag=1)


@on_ranks()
def test_several_threads_wait_for_one_work(rank):
    for _ in range(50):
        work, results = dist.all_reduce(tensor := torch.ones(2, 1000).t(), async_op=True), []

        def wait(work=work, tensor=tensor, results=results):
            results.append(work.wait() and float(tensor.sum()))

        threads = [threading.Thread(target=wait) for _ in range(3)]
        for action in threading.Thread.start, threading.Thread.join:
            list(map(action, threads))
        assert results == [4000] * 3


@on_ranks()
def test_a_dropped_work_keeps_its_memory_until_it_has_ended(rank):
    # So large that freeing it unmaps it.
    tensor = torch.ones(10 << 20)
    if rank == 0:
        dist.all_reduce(tensor, async_op=True)
        storage = weakref.ref(tensor.untyped_storage())
        tensor.data = torch.zeros(1)
        assert storage() is not None
        store().set("replaced", "")
        while storage() is not None:
            time.sleep(0.01)
    else:
        store().wait(["replaced"])
        dist.all_reduce(tensor)
        same(tensor, torch.full_like(tensor, 2))


@on_ranks()
def test_an_abort_fails_the_futures(rank):
    group = dist.new_group()
    dist.barrier()
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        future, result = work.get_future(), work.get_future_result()
        group.abort()
        with pytest.raises(ccl_rs.AbortedError):
            future.wait()
        assert result.wait() == int(torch._C._distributed_c10d.WorkResult.COMM_ERROR)
    dist.barrier()
