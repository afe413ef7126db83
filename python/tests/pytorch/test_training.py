"""Each way of training in parallel reaches the weights of one process on the whole batch."""

import copy
import time

import pytest
import torch
import torch._dynamo  # noqa: F401 (optimizers import it, which each forked rank would do again)
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import calls_made, on_each_device, on_ranks, recorded, same, store

STEPS = 4
BUILT_IN = dist.BuiltinCommHookType.FP16_COMPRESS


def task(device):
    """A model, the batches, and the weights after training on them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 10))
    batches = torch.randn(STEPS, 8, 10)
    # The default device would get in the way of PyTorch's own bookkeeping.
    torch.set_default_device(None)
    return model, batches, weights(train(copy.deepcopy(model), batches))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for batch in batches:
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def weights(model):
    return [it.full_tensor() if isinstance(it, DTensor) else it.detach() for it in model.parameters()]


@on_each_device
@pytest.mark.parametrize(
    "hook", [None, default_hooks.allreduce_hook, default_hooks.fp16_compress_hook, BUILT_IN]
)
@on_ranks()
def test_ddp(rank, device, hook):
    model, batches, expected = task(device)
    model = DistributedDataParallel(model, bucket_cap_mb=0.0005, find_unused_parameters=hook is None)
    if hook is BUILT_IN:
        model._register_builtin_comm_hook(hook)
    elif hook:
        model.register_comm_hook(None, hook)
    tolerance = 1e-3 if hook is BUILT_IN or hook is default_hooks.fp16_compress_hook else 1e-5
    torch.testing.assert_close(weights(train(model, batches[:, rank::2])), expected, atol=tolerance, rtol=0)
    assert calls_made() > 2 * STEPS


@on_each_device
@on_ranks()
def test_a_hook_whose_callbacks_make_collectives(rank, device):
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(32, 32) for _ in range(6)])
    batches = torch.randn(3 * STEPS, 8, 32)[:, rank::2]
    torch.set_default_device(None)
    model = DistributedDataParallel(model, bucket_cap_mb=0.004)
    model.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    model.module[2 + rank].weight.register_hook(lambda _: time.sleep(0.01))
    mine = torch.cat([it.flatten() for it in weights(train(model, batches))])
    dist.broadcast(theirs := mine.clone(), 0)
    same(mine, theirs)


@on_ranks()
def test_ddps_allreduces_run_during_the_backward_pass(rank):
    model = DistributedDataParallel(nn.Sequential(*[nn.Linear(512, 512) for _ in range(3)]), bucket_cap_mb=1)
    train(model, torch.ones(2, 1, 512))
    loss = model(torch.ones(1, 512)).sum()
    before = len(recorded())

    def in_the_first_layer(_):
        # Rank 1 has not begun its backward pass, so rank 0 did not wait for the later layers' call,
        store().set("reached", "")
        # and it ends while this thread makes no call.
        while recorded()[before]["state"] != "completed":
            time.sleep(0.01)

    model.module[0].weight.register_hook(in_the_first_layer)
    if rank == 1:
        store().wait(["reached"])
    loss.backward()


@on_ranks()
def test_ddp_with_sparse_gradients_and_uneven_inputs(rank):
    model = DistributedDataParallel(nn.Embedding(4, 2, sparse=True))
    model(torch.tensor([rank, 3])).sum().backward()
    same(model.module.weight.grad.to_dense()[:, 0], torch.tensor([0.5, 0.5, 0, 1]))
    for divides in True, False:
        model = DistributedDataParallel(nn.Linear(10, 10))
        with model.join(divide_by_initial_world_size=divides):
            train(model, torch.ones(1 + 2 * rank, 2, 10))
        dist.broadcast(theirs := weights(model)[0].clone(), 0)
        same(weights(model)[0], theirs)


@on_each_device
@on_ranks()
def test_fsdp2_and_its_checkpoints(rank, device, tmp_path):
    model, batches, expected = task(device)
    other, mesh = copy.deepcopy(model), init_device_mesh(device, (2,))
    for module in model[0], model[2], model, other:
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close(weights(train(model, batches[:, rank::2])), expected)
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "now")
    checkpoint.async_save(other.state_dict(), checkpoint_id=tmp_path / "later").result()
    trained, untrained = weights(model), weights(other)
    checkpoint.load(other.state_dict(), checkpoint_id=tmp_path / "now")
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / "later")
    same((weights(other), weights(model)), (trained, untrained))


@on_each_device
@on_ranks(4)
def test_tensor_parallel_inside_fsdp2(rank, device):
    model, batches, expected = task(device)
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"])
    torch.testing.assert_close(weights(train(model, batches[:, rank // 2 :: 2])), expected)


@on_each_device
@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
@on_ranks()
def test_pipeline_parallel(rank, device, schedule):
    model, batches, expected = task(device)
    part = model[2:] if rank else model[:2]
    stage = pipelining.PipelineStage(part, rank, 2, batches.device)
    pipeline = schedule(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.5)
    for batch in batches:
        pipeline.step(target=batch) if rank else pipeline.step(batch)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(part), expected[2 * rank : 2 * rank + 2])
