"""Starting under each launcher, starting again, and standing in for other backends."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import ccl_rs
import pytest
import torch
import torch.distributed as dist
from ccl_rs.torch import ProcessGroupCCL
from ranks import MPIRUN, forked, run, torchrun
from torch_ranks import calls_made, needs_gpu, on_ranks, same

JOB = Path(__file__).with_name("job.py")
RESULT = "ccl as ccl gave 3"


def test_torchrun_restarts_a_job_in_which_we_stand_in_for_gloo():
    output = run([*torchrun("--max-restarts=1"), JOB, "gloo", "die"], CCL_TORCH_REPLACE=" Gloo ")
    assert output.count("ccl as gloo gave 3") == 2, output
    assert output.count("CCL_TORCH_REPLACE") == 2, "once in each attempt"


def test_spawn(tmp_path):
    output = run([sys.executable, JOB, "ccl", "spawn", tmp_path / "store"])
    assert output.count(RESULT) == 2 and "ccl-rs" not in output and "error" not in output, output


def test_mpirun():
    assert run([*MPIRUN["mpich"], sys.executable, JOB, "ccl"]).count(RESULT) == 2


def test_a_store_can_be_used_again(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), 3)
        for attempt in range(5):
            dist.init_process_group("ccl", store=store, rank=(rank + attempt) % 3, world_size=3)
            dist.all_reduce(total := torch.tensor([attempt]))
            dist.destroy_process_group()
            assert total == 3 * attempt

    forked(body, 3)


@pytest.mark.parametrize("late", [0, 1])
def test_the_store_dies_while_a_group_is_made(late):
    def body(rank):
        port, limit = int(os.environ["MASTER_PORT"]), timedelta(hours=1)
        store = dist.TCPStore("127.0.0.1", port, None, rank == 2, limit, wait_for_workers=False)
        if rank == 2:
            store.wait(["making"])
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.init_process_group("ccl", store=store, rank=rank, world_size=2, timeout=limit)
        if rank != late:
            store.set("making", "")
            with pytest.raises((dist.DistNetworkError, dist.DistStoreError)):
                dist.new_group(timeout=limit)
        dist.barrier()

    forked(body, 3, [0, 0, -signal.SIGKILL])


def test_a_backend_made_by_hand(tmp_path):
    def body(rank):
        backend = ProcessGroupCCL(dist.FileStore(str(tmp_path / "store"), 2), rank, 2)
        backend.allreduce([total := torch.ones(1)]).wait()
        assert total == 2 and isinstance(backend, ProcessGroupCCL)

    forked(body)


@pytest.mark.parametrize("backend", [None, "gloo", "nccl", "cpu:gloo,cuda:nccl", "cpu:ccl"])
def test_replacing_both(backend):
    def body(rank):
        dist.init_process_group(backend)
        for group in dist.group.WORLD, dist.new_group(backend="gloo"):
            assert isinstance(group, ProcessGroupCCL)
        dist.all_reduce(total := torch.ones(1))
        dist.monitored_barrier(group)
        assert total == 2 and dist.get_backend(group) == "gloo"

    forked(body, CCL_TORCH_REPLACE="gloo,nccl")


@on_ranks(backend="gloo", CCL_TORCH_REPLACE="nccl")
def test_other_groups_stay_pytorchs(rank):
    assert not isinstance(dist.group.WORLD, ProcessGroupCCL)
    os.environ["CCL_TORCH_REPLACE"] = "glo"
    with pytest.raises(ccl_rs.Error, match="CCL_TORCH_REPLACE=glo is not allowed"):
        dist.new_group()


@on_ranks(backend="cuda:ccl,cpu:gloo")
def test_another_backend_keeps_its_devices(rank):
    before = calls_made()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([2.0 * rank])).backward()
    assert model.module.weight.grad == 1 and calls_made() == before


@needs_gpu
@on_ranks(1, backend="cpu:ccl,cuda:nccl")
def test_nccl_keeps_its_gpu(rank):
    before = calls_made()
    for device in "cpu", "cuda":
        dist.all_reduce(total := torch.ones(1, device=device))
        assert total == 1 and calls_made() == before + 1


@needs_gpu
def test_a_script_for_nccl_runs_with_two_ranks_on_one_gpu():
    def body(rank):
        dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        mesh = dist.device_mesh.init_device_mesh("cuda", (1, 2))
        dist.all_reduce(total := torch.ones(1, device="cuda"), group=mesh.get_group(1))
        assert total == 2
        dist.destroy_process_group()

    forked(body, CCL_TORCH_REPLACE="nccl", LOCAL_RANK=0)


@pytest.mark.skipif(
    torch.__version__ < "2.14", reason="older versions split only groups that are bound to a GPU"
)
@on_ranks(3)
def test_split_group_and_the_dispatchers_operators(rank):
    part = dist.split_group(split_ranks=[[0, 2], [1]])
    dist.all_reduce(total := torch.tensor([rank + 1]), group=part)
    same(total, torch.tensor([2 if rank == 1 else 4]))
    boxed = dist.group.WORLD.boxed()
    dist.Work.unbox(torch.ops.c10d.broadcast_([total], boxed, 1, 0, True, -1)[1]).wait()
    same(total, torch.tensor([2]))
