"""Times Gloo as rank.rs times us: `gloo.py BYTES CALLS NAMESPACE...`, with a namespace for each rank."""

import ctypes
import os
import sys
import time

import torch
import torch.distributed as dist

WARM_UP_CALLS = 2
CLONE_NEWNET = 0x40000000


def main(rank: int, size_in_bytes: int, calls: int, namespaces: list[str]) -> None:
    with open(namespaces[rank]) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot enter the host")
    size = len(namespaces)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=size)
    values, seconds = torch.empty(size_in_bytes // 4), list[float]()
    for call in range(WARM_UP_CALLS + calls):
        values.fill_(rank + call)
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(values)
        seconds.append(time.perf_counter() - began)
        dist.barrier()
        if not values.min() == values.max() == size * (size - 1) // 2 + size * call:
            raise RuntimeError("a sum is wrong")
    dist.all_reduce(slowest := torch.tensor(seconds[WARM_UP_CALLS:]), dist.ReduceOp.MAX)
    if rank == 0:
        print(float(slowest.median()), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    arguments = (int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    # The ranks are forked, so that PyTorch is imported once.
    torch.multiprocessing.start_processes(main, arguments, nprocs=len(sys.argv[3:]), start_method="fork")
