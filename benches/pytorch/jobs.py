"""What the PyTorch benchmarks share: a job of two ranks, which are forked to save importing PyTorch."""

import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")
RANKS = 2

# Libraries look for a GPU when they are imported. Asking CUDA itself keeps forked ranks from using it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def on_ranks(body: Callable[[], T], ranks: int = RANKS, /, **variables: str) -> T:
    """Runs `body` with the variables that torchrun would set, and gives what it returned on rank 0."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    job = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    results: multiprocessing.SimpleQueue[T] = multiprocessing.get_context("fork").SimpleQueue()

    def main(rank: int) -> None:
        os.environ.update(place | job | variables, RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torch.set_num_threads(1)
        result = body()
        if rank == 0:
            results.put(result)

    torch.multiprocessing.start_processes(main, nprocs=ranks, start_method="fork")
    return results.get()


def pin() -> None:
    """Gives this thread a core of its own. Threads that have been started keep all the cores."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(os.environ["RANK"]) % len(cores)]})


def in_turns(
    actions: Sequence[Callable[[], object]], calls: int, turns: int, before: Callable[[], object]
) -> list[float]:
    """For each action, the microseconds of a call in its median turn. A turn's calls are back to back."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(turns + 1):
        for action, own in zip(actions, times, strict=True):
            before()
            start = time.perf_counter()
            for _ in range(calls):
                action()
            own.append(1e6 * (time.perf_counter() - start) / calls)
    # The first turn warms up.
    return [statistics.median(own[1:]) for own in times]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
