"""Going on without a rank: `shrink_group`, and reconfiguring."""

import os
import signal
from datetime import timedelta

import ccl_rs
import pytest
import torch
import torch.distributed as dist
from ranks import forked
from torch.distributed.distributed_c10d import SHRINK_ABORT
from torch_ranks import on_ranks, store

needs_reconfigure = pytest.mark.skipif(
    not hasattr(dist, "_reconfigure"), reason="this PyTorch has no reconfigure"
)


def gathered(value, group=None):
    out = torch.zeros(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather(list(out.split(1)), torch.tensor([value]), group)
    return out.tolist()


@pytest.mark.parametrize("flags", [0, SHRINK_ABORT])
@on_ranks(4, statuses=[0, -signal.SIGKILL, 0, 0])
def test_shrinking_the_default_group_after_a_death(rank, flags):
    dist.barrier()
    if rank == 1:
        store().wait([f"{other} passed" for other in (0, 2, 3)])
        os.kill(os.getpid(), signal.SIGKILL)
    store().set(f"{rank} passed", "")
    with pytest.raises(ccl_rs.RankLostError) as raised:
        dist.all_reduce(torch.ones(1))
    dist.shrink_group([raised.value.rank], shrink_flags=flags)
    assert gathered(rank) == [0, 2, 3] and dist.get_rank() == max(rank - 1, 0)
    assert torch.ops.ccl.all_reduce_(torch.ones(1)) == 3


@on_ranks(3)
def test_shrinking_a_subgroup_by_a_live_rank(rank):
    group = dist.new_group()
    if rank != 1:
        assert gathered(rank, dist.shrink_group([1], group)) == [0, 2]
    assert gathered(rank) == [0, 1, 2]


@needs_reconfigure
def test_reconfiguring(tmp_path):
    def body(rank):
        # The ranks share no store of PyTorch's, and pass their handles by other means.
        dist.init_process_group("ccl", store=dist.HashStore(), rank=0, world_size=1, enable_reconfigure=True)
        with pytest.raises(ccl_rs.Error, match="until it has been reconfigured"):
            dist.barrier()
        files = dist.FileStore(str(tmp_path / "store"))
        files.set(str(rank), dist._get_reconfigure_handle())
        handles = [files.get(str(other)).decode() for other in range(3)]

        dist._reconfigure(1, handles[::-1]).wait()
        assert gathered(rank) == [2, 1, 0] and dist.get_rank() == 2 - rank
        dist._reconfigure(2, set(handles)).wait()
        assert sorted(gathered(rank)) == [0, 1, 2]
        if rank == 0:
            for uuid, wrong in (2, handles), (3, handles[1:]), (3, handles * 2), (3, ["text", handles[0]]):
                with pytest.raises(ValueError, match="reconfigure"):
                    dist._reconfigure(uuid, wrong)
            with pytest.raises(ccl_rs.RankTimeoutError, match="never came"):
                dist._reconfigure(3, handles, timeout=timedelta(seconds=0.3))
        dist.barrier()

        if rank == 0:
            files.wait(["1 passed", "2 passed"])
            os.kill(os.getpid(), signal.SIGKILL)
        files.set(f"{rank} passed", "")
        with pytest.raises(ccl_rs.RankLostError):
            dist.barrier()
        dist._reconfigure(4, handles[1:]).wait()
        assert gathered(rank) == [1, 2]
        dist.destroy_process_group()

    forked(body, 3, [-signal.SIGKILL, 0, 0])
