"""A rank of a job on PyTorch's own "nccl" backend. The argument names what it does."""

import copy
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
STEPS, BATCH = 20, 64


def losses(model, rank, size):
    """Trains on one part of each batch, and gives the losses on the whole of it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    generator = torch.Generator().manual_seed(1)
    found = []
    for _ in range(STEPS):
        inputs = torch.randn(BATCH, 32, generator=generator).to(DEVICE)[rank::size]
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :8].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    found = torch.stack(found)
    if size > 1:
        dist.all_reduce(found, dist.ReduceOp.AVG)
    return found


def train():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(32, 1024), nn.Tanh(), nn.Linear(1024, 1023), nn.Tanh(), nn.Linear(1023, 8)
    )
    model.to(DEVICE)
    alone = losses(copy.deepcopy(model), 0, 1)
    assert alone[-1] < alone[0] / 2, alone

    sharded = copy.deepcopy(model)
    for module in [*sharded[::2], sharded]:
        fully_shard(module)
    for name, wrapped in [("DDP", DistributedDataParallel(model)), ("FSDP2", sharded)]:
        found = losses(wrapped, RANK, SIZE)
        torch.testing.assert_close(found, alone, rtol=1e-4, atol=0)
        if RANK == 0:
            print(f"{name} on {SIZE} ranks: loss {found[-1]:.7f}, and {alone[-1]:.7f} in one process")


def values(rank, count=1001):
    return torch.arange(count, device=DEVICE) % 97 + 100.0 * rank


def operations():
    total = sum(values(rank) for rank in range(SIZE))
    for factor in [0.5, torch.tensor([0.5], device=DEVICE)]:
        scaled = values(RANK)
        dist.all_reduce(scaled, dist._make_nccl_premul_sum(factor))
        assert scaled.equal(total / 2)

    gathered = torch.empty(SIZE, 1001, dtype=torch.float8_e4m3fn, device=DEVICE)
    dist.all_gather_into_tensor(gathered, values(RANK).to(gathered.dtype))
    assert gathered[-1].float().equal(values(SIZE - 1).to(gathered.dtype).float())

    received = torch.empty(SIZE * RANK, device=DEVICE)
    dist.all_to_all_single(received, values(RANK, sum(range(SIZE))), [RANK] * SIZE, list(range(SIZE)))
    start = sum(range(RANK))
    assert received.equal(torch.cat([values(rank)[start : start + RANK] for rank in range(SIZE)]))

    ahead, behind, received = (RANK + 1) % SIZE, (RANK - 1) % SIZE, torch.empty_like(total)
    ring = [dist.P2POp(dist.irecv, received, behind), dist.P2POp(dist.isend, values(RANK), ahead)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.equal(values(behind))
    if RANK == 0:
        dist.send(total, 1)
    elif RANK == 1:
        dist.recv(received, 0)
        assert received.equal(total)

    pair = dist.new_group([0, SIZE - 1])
    if RANK in (0, SIZE - 1):
        summed = values(RANK)
        dist.all_reduce(summed, group=pair)
        assert summed.equal(values(0) + values(SIZE - 1))

    graph, buffer = torch.cuda.CUDAGraph(), values(RANK)
    with torch.cuda.graph(graph):
        dist.all_reduce(buffer)
    for replay in range(3):
        buffer.copy_(values(RANK) + replay)
        graph.replay()
        assert buffer.equal(total + SIZE * replay)

    objects = [None] * SIZE
    dist.all_gather_object(objects, RANK)
    assert objects == list(range(SIZE))
    dist.barrier()


def shrink():
    dist.barrier()
    if RANK < SIZE - 1:
        group, summed = dist.shrink_group([SIZE - 1]), values(RANK)
        dist.all_reduce(summed, group=group)
        assert summed.equal(sum(values(rank) for rank in range(SIZE - 1)))


def fail(count):
    summed = values(RANK, count)
    dist.all_reduce(summed)
    print("went on with", summed[0].item(), flush=True)


def killed():
    dist.barrier()
    if RANK == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    fail(1001)


def mismatch():
    dist.barrier()
    fail(1000 if RANK == 1 else 1001)


torch.cuda.set_device(DEVICE)
# With a device, PyTorch starts at once and splits off further groups. Without, each starts at its first call.
dist.init_process_group("nccl", device_id=DEVICE if os.environ.get("IS_EAGER") else None)
for name in sys.argv[1:]:
    globals()[name]()
dist.destroy_process_group()
