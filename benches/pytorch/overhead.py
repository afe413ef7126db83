"""What a small call costs above PyTorch's own work and the library's, and on a GPU beside NCCL's."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import ccl_rs
import numpy as np
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401 (older versions register "fake" only here)
from jobs import in_turns, on_ranks, pin, print_heading, print_row

CALLS, TURNS = 200, 50
NUMPY_BYTES = 8 << 10


def forms(tensor: torch.Tensor, group: Any) -> dict[str, Callable[[], object]]:
    # What compiled code calls. The Python around them would hide any backend's time.
    functional, name = torch.ops._c10d_functional, group.group_name
    return {
        "blocking": lambda: dist.all_reduce(tensor, group=group),
        "async": lambda: dist.all_reduce(tensor, group=group, async_op=True).wait(),
        "functional": lambda: functional.wait_tensor(functional.all_reduce(tensor, "sum", name)),
    }


def against(peer: str, device: str, count: int, turns: int) -> None:
    dist.init_process_group("ccl")
    groups, tensor = (dist.group.WORLD, dist.new_group(backend=peer)), torch.zeros(count, device=device)
    dist.all_reduce(total := torch.ones(count, device=device))
    if (total != dist.get_world_size()).any():
        raise RuntimeError("the sum is wrong")
    pin()
    if speaks := dist.get_rank() == 0:
        print_heading(f"all_reduce of {tensor.nbytes} B", "ours (µs)", peer, f"ours / {peer}")
    for name in forms(tensor, groups[0]):
        actions = [forms(tensor, group)[name] for group in groups]
        if tensor.is_cuda:
            actions = [until_done(action) for action in actions]
        ours, theirs = in_turns(actions, CALLS, turns, dist.barrier)
        if speaks:
            print_row(name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}")
    dist.destroy_process_group()


def until_done(action: Callable[[], object]) -> Callable[[], object]:
    return lambda: (action(), torch.cuda.synchronize())


def on_numpy(turns: int) -> float:
    with ccl_rs.init() as comm:
        array = np.zeros(NUMPY_BYTES // 4, np.float32)
        pin()
        return in_turns([lambda: comm.allreduce(array)], CALLS, turns, comm.barrier)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of calls")
    arguments = parser.parse_args()
    turns = max(1, int(arguments.share * TURNS))
    if arguments.device == "cuda":
        on_ranks(lambda: against("nccl", "cuda", 256, turns), 1)
    else:
        on_ranks(lambda: against("fake", "cpu", 2, turns))
        print(f"\nccl_rs on a NumPy array of {NUMPY_BYTES} B: {on_ranks(lambda: on_numpy(turns)):.2f} µs")
        print("The library's own call:", flush=True)
        size = ["-b", str(NUMPY_BYTES), "-e", str(NUMPY_BYTES), "--iters", str(CALLS * turns)]
        subprocess.run([sys.executable, "-m", "ccl_rs", "bench", *size], check=True)
