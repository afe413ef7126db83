"""Lets `env://` start under an MPI launcher, which sets none of the variables that it reads."""

import importlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._communicator import init

LAUNCHER_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK")
ADDRESS_BYTES = 272
"""Room for the longest host name and a port."""


def register() -> None:
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    from_variables = handlers["env"]

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        is_described = "MASTER_ADDR" in os.environ and ("RANK" in os.environ or "rank=" in url)
        if is_described or not any(name in os.environ for name in LAUNCHER_VARIABLES):
            return from_variables(url, **options)
        return _from_launcher(options.get("timeout", dist.default_pg_timeout))

    handlers["env"] = rendezvous


def _from_launcher(timeout: timedelta) -> Iterator[tuple[dist.Store, int, int]]:
    """Rank 0 serves PyTorch's store on a free port, and tells the others through a communicator of ours."""
    with init(timeout=timeout.total_seconds()) as comm:
        rank, size = comm.rank, comm.size
        port = 0
        if rank == 0:
            store = dist.TCPStore("localhost", 0, size, True, timeout, wait_for_workers=False)
            port = store.port
        table = bytearray(ADDRESS_BYTES * size)
        comm.allgather(f"{socket.gethostname()} {port}".encode().ljust(ADDRESS_BYTES), out=table)
        words = table.decode().split()
        if rank > 0:
            host = os.environ.get("MASTER_ADDR", words[0]) if len(set(words[::2])) > 1 else "localhost"
            store = dist.TCPStore(host, int(words[1]), size, False, timeout)
    yield store, rank, size
