"""Times `dist.all_reduce` of f32 on two ranks, on our backend and on Gloo in turns."""

import argparse
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from jobs import on_ranks, pin, print_heading, print_row

SIZES = {
    "8 B": 8,
    "64 B": 64,
    "1 KiB": 1 << 10,
    "8 KiB": 8 << 10,
    "64 KiB": 64 << 10,
    "512 KiB": 512 << 10,
    "4 MiB": 4 << 20,
    "32 MiB": 32 << 20,
}
TURNS = 5
BACK_TO_BACK_BYTES = 1 << 20
"""Calls follow each other directly, on tensors of this size in all."""
MEAN_GOAL, EACH_GOAL = 6.0, 2.5


def turn(rows: torch.Tensor, group: Any, calls: int) -> torch.Tensor:
    """The microseconds that each call took on its slower rank. Each has a new input, and is checked."""
    rank, tensors, times = dist.get_rank(), list(rows), list[float]()
    wait = torch.cuda.synchronize if rows.is_cuda else lambda: None
    while (done := len(times)) < calls:
        rows.fill_(rank + done)
        wait()
        # Without this, a call's time would include how much later the other rank came to it.
        dist.barrier()
        for tensor in tensors:
            start = time.perf_counter()
            dist.all_reduce(tensor, group=group)
            wait()
            times.append(1e6 * (time.perf_counter() - start))
        if not rows.min() == rows.max() == 2 * done + 1:
            raise RuntimeError(f"{dist.get_backend(group)} gave a wrong sum of {tensors[0].nbytes} bytes")
    dist.all_reduce(slowest := torch.tensor(times), dist.ReduceOp.MAX)
    return slowest


def measure(device: str, share: float) -> None:
    dist.init_process_group("ccl")
    groups, ratios = (None, dist.new_group(backend="gloo")), []
    pin()
    if speaks := dist.get_rank() == 0:
        print_heading("size", "ours, median (µs)", "Gloo, best", "Gloo, median", "Gloo's best / our median")
    for name, size in SIZES.items():
        calls = max(1, int(share * min(200, (256 << 20) // size)))
        rows = torch.empty(max(1, min(calls, BACK_TO_BACK_BYTES // size)), size // 4, device=device)
        turns = [[turn(rows, group, calls) for group in groups] for _ in range(TURNS)]
        ours, gloo = (torch.cat(times) for times in zip(*turns, strict=True))
        ratios.append(float(gloo.min() / ours.median()))
        if speaks:
            times = (ours.median(), gloo.min(), gloo.median())
            print_row(name, *(f"{it:,.1f}" for it in times), f"{ratios[-1]:.1f}")
    if speaks and device == "cpu":
        print(f"\ngeometric mean: {statistics.geometric_mean(ratios):.1f} (goal {MEAN_GOAL})")
        print(f"least: {min(ratios):.1f} (goal {EACH_GOAL})", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of calls")
    arguments = parser.parse_args()
    on_ranks(lambda: measure(arguments.device, arguments.share))
