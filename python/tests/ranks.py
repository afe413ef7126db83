"""Starts ranks as processes, under a deadline, and reaps them."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

DEADLINE = int(os.environ.get("TEST_DEADLINE", 600))
ROOT = Path(__file__).parents[2]
MPIRUN = {
    "openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"],
    "mpich": ["mpirun.mpich", "-n", "2"],
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*options):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *options]


def run(command, status=0, **variables):
    """Gives the command's output and its errors, together."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=DEADLINE)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == status, output
    return output


def forked(body, size=2, statuses=None, **variables):
    """Runs `body(rank)` in children that a launcher's variables describe. Forking saves importing PyTorch."""
    variables |= {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def main(rank):
        os.environ.update({name: str(value) for name, value in variables.items()}, RANK=str(rank))
        try:
            body(rank)
        except BaseException:
            print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            os._exit(1)

    children = [
        multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(size)
    ]
    end = time.monotonic() + DEADLINE
    try:
        for child in children:
            child.start()
        while time.monotonic() < end and None in (codes := [child.exitcode for child in children]):
            if 1 in codes:
                break
            time.sleep(0.01)
        assert [child.exitcode for child in children] == (statuses or [0] * size)
    finally:
        for child in children:
            child.kill()
            child.join()
