"""What the PyTorch benchmarks share: a job of two ranks, which are forked to save importing PyTorch."""

import multiprocessing
import os
import socket
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")
RANKS = 2

# Libraries look for a GPU when they are imported. Asking CUDA itself keeps forked ranks from using it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def on_ranks(body: Callable[[], T], **variables: str) -> T:
    """Runs `body` with the variables that torchrun would set, and gives what it returned on rank 0."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    job = {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1"}
    results: multiprocessing.SimpleQueue[T] = multiprocessing.get_context("fork").SimpleQueue()

    def main(rank: int) -> None:
        os.environ.update(place | job | variables, RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torch.set_num_threads(1)
        result = body()
        if rank == 0:
            results.put(result)

    torch.multiprocessing.start_processes(main, nprocs=RANKS, start_method="fork")
    return results.get()


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
