"""One rank of PyTorch's NCCL back end on its sockets, timed as main.rs times ours."""

import os
import statistics
import time
from collections.abc import Callable

# NCCL takes its sockets if it is told that the ranks are on two hosts.
os.environ.update(
    NCCL_HOSTID=f"host-{os.environ['RANK']}",
    NCCL_SOCKET_IFNAME="lo",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    OMP_NUM_THREADS="1",
)

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]


def timed(steps: int, step: Callable[[], object]) -> float:
    """Microseconds a step: the median over repeats of the slowest rank's mean."""
    times = []
    for _ in range(7):
        dist.barrier(host_group)
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / steps)
    slowest = torch.tensor(times)
    dist.all_reduce(slowest, dist.ReduceOp.MAX, host_group)
    return float(statistics.median(slowest.tolist()[2:]))


def calls(size: int) -> dict[str, Callable[[], object]]:
    whole, other = torch.ones(2, size // 4, device="cuda")
    half = torch.ones(size // 8, device="cuda")
    return {
        "allreduce": lambda: dist.all_reduce(whole),
        "allgather": lambda: dist.all_gather_into_tensor(whole, half),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(half, whole),
        "alltoall": lambda: dist.all_to_all_single(other, whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "send": lambda: dist.send(whole, 1) if dist.get_rank() == 0 else dist.recv(whole, 0),
    }


dist.init_process_group("nccl")
host_group = dist.new_group(backend="gloo")
small, medium = calls(1 << 10), calls(64 << 20)
for name in small:
    times = timed(20, small[name]), timed(2, medium[name])
    if dist.get_rank() == 0:
        print(f"nccl: {name} of 1 KiB {times[0]:.0f} µs, of 64 MiB {times[1]:.0f} µs")
dist.destroy_process_group()
