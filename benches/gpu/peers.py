"""One rank of PyTorch's NCCL or Gloo back end, timed as main.rs times ours."""

import os
import statistics
import sys
import time
from collections.abc import Callable

# NCCL refuses two ranks on one GPU unless it is told that they are on two hosts.
os.environ.update(
    NCCL_HOSTID=f"host-{os.environ['RANK']}",
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]


def timed(steps: int, step: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / steps)
    return statistics.median(times[1:])


dist.init_process_group(sys.argv[1])
small, large = torch.ones(1 << 8, device="cuda"), torch.ones(1 << 26, device="cuda")
alone = timed(20, lambda: dist.all_reduce(small))
between = timed(20, lambda: dist.all_reduce(small.fill_(1)))
whole = timed(2, lambda: dist.all_reduce(large))
if dist.get_rank() == 0:
    print(f"{sys.argv[1]}  1 KiB {alone:.1f}, with kernels between {between:.1f}; 256 MiB {whole:.1f}")
dist.destroy_process_group()
