"""A mismatch, a dead rank or a late one raises on the others, and names the rank."""

import os
import pickle
import signal
from datetime import timedelta

import ccl_rs
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch_ranks import needs_gpu, on_each_device, on_ranks, same, store

BRIEFLY = timedelta(seconds=0.5)
LAST_DIES = [0, -signal.SIGKILL]

WAITS = {
    "blocking": dist.all_reduce,
    "wait": lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
    "future": lambda tensor: dist.all_reduce(tensor, async_op=True).get_future().wait(),
    "receive": lambda tensor: dist.recv(tensor, 1),
}


def die_when_told():
    store().wait(["die"])
    os.kill(os.getpid(), signal.SIGKILL)


@on_each_device
@on_ranks()
def test_a_mismatch(rank, device):
    with pytest.raises(
        ccl_rs.MismatchError, match="(?s)(?=.*rank 0)(?=.*rank 1)(?=.*1000)(?=.*1001)"
    ) as raised:
        dist.all_reduce(torch.ones(1000 + rank))
        # On a GPU the call does not block, and the error comes from a later one.
        dist.barrier()
    assert isinstance(raised.value, dist.DistBackendError)
    assert pickle.loads(pickle.dumps(raised.value)).rank == raised.value.rank


@needs_gpu
@on_ranks()
def test_an_error_of_the_last_call_on_a_gpu_is_not_lost(rank):
    dist.all_reduce(torch.ones(1, device="cuda"))
    with pytest.raises(ccl_rs.MismatchError):
        dist.all_reduce(torch.ones(1000 + rank, device="cuda"))
        dist.destroy_process_group()


@on_each_device
@pytest.mark.parametrize("wait", WAITS)
@on_ranks(statuses=LAST_DIES)
def test_a_dead_rank(rank, device, wait):
    dist.all_reduce(torch.ones(1))
    dist.barrier()
    die_when_told() if rank else store().set("die", "")
    with pytest.raises(RuntimeError, match="rank 1 .* died"):
        WAITS[wait](tensor := torch.ones(1))
        assert tensor.is_cuda
        dist.barrier()


@pytest.mark.parametrize("hook", [None, allreduce_hook])
@on_ranks(statuses=LAST_DIES)
def test_a_dead_rank_ends_ddps_backward_pass(rank, hook):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    if hook:
        model.register_comm_hook(None, hook)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
    loss = model(torch.ones(2)).sum()
    die_when_told() if rank else store().set("die", "")
    with pytest.raises(RuntimeError, match="rank 1 .* died"):
        loss.backward()


def by_the_group(group):
    group.set_timeout(BRIEFLY)
    dist.all_reduce(torch.ones(1), group=group)


def by_pytorchs_function(group):
    getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)(BRIEFLY, group)
    assert group._get_backend(torch.device("cpu")).options._timeout == BRIEFLY
    dist.barrier(group)


def by_the_call(group):
    options = dist.AllreduceOptions()
    options.timeout = BRIEFLY
    group.allreduce([torch.ones(1)], options).get_future().wait()


LIMITS = {
    "group": by_the_group,
    "function": by_pytorchs_function,
    "call": by_the_call,
    "wait": lambda group: dist.barrier(group, async_op=True).wait(BRIEFLY),
    "monitored_barrier": lambda group: dist.monitored_barrier(group, BRIEFLY),
}


@pytest.mark.parametrize("limit", LIMITS)
@on_ranks(3)
def test_a_late_rank_is_named_as_the_job_counts(rank, limit):
    group = dist.new_group([0, 2])
    if rank == 0:
        with pytest.raises(ccl_rs.RankTimeoutError, match="rank 1 of this group is global rank 2") as raised:
            LIMITS[limit](group)
        assert raised.value.rank == 2 and raised.value.kind == "timeout"
        group.abort()
    dist.barrier()


@on_ranks(4)
def test_a_monitored_barrier_names_all_that_are_missing(rank):
    group = dist.new_group()
    dist.monitored_barrier(group, wait_all_ranks=True)
    if rank == 1:
        with pytest.raises(ccl_rs.RankTimeoutError):
            dist.monitored_barrier(group, timedelta(hours=1), wait_all_ranks=True)
    elif rank == 0:
        with pytest.raises(ccl_rs.RankTimeoutError, match="Ranks (1, )?2, 3 failed to pass monitoredBarrier"):
            dist.monitored_barrier(group, BRIEFLY, wait_all_ranks=True)
    dist.barrier()


@on_ranks()
def test_the_timeout_that_a_group_is_made_with(rank):
    group = dist.new_group(timeout=timedelta(seconds=5))
    if rank == 0:
        with pytest.raises(ccl_rs.RankTimeoutError, match="rank 1"):
            dist.barrier(group)
    dist.barrier()


@on_ranks()
def test_a_refused_call_counts(rank):
    with pytest.raises(ValueError, match="2 ranks"):
        dist.all_gather([torch.ones(1)], torch.ones(1))
    with pytest.raises(ValueError, match="4 are needed"):
        dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))
    with pytest.raises(ValueError, match="storage has only 0 bytes"):
        (freed := torch.ones(2)).untyped_storage().resize_(0)
        dist.all_reduce(freed)
    with pytest.raises(ValueError, match="split sizes"):
        dist.all_to_all_single(torch.ones(2), torch.ones(2), [1, 1], [3, -1])
    with pytest.raises(ValueError, match="xor"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BXOR)
    dist.all_reduce(total := torch.ones(1))
    same(total, torch.tensor([2.0]))
    if rank == 0:
        with pytest.raises(ValueError, match="root is 2"):
            dist.group.WORLD.broadcast(total, 2)
    with pytest.raises(ccl_rs.MismatchError):
        dist.all_reduce(total)
