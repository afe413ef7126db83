"""Runs a test's body on the ranks of a PyTorch job."""

import functools
import inspect
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import forked

HAS_GPU = os.path.exists("/dev/nvidiactl")
on_each_device = pytest.mark.parametrize("device", ["cpu", "cuda"] if HAS_GPU else ["cpu"])
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no NVIDIA GPU")


def on_ranks(size=2, backend="ccl", statuses=None, **variables):
    """The test's first argument is the rank. It may destroy the group, and `device` is the default one."""

    def decorate(test):
        @functools.wraps(test)
        def wrapper(**arguments):
            def body(rank):
                torch.set_num_threads(1)
                dist.init_process_group(backend, timeout=timedelta(seconds=300))
                if arguments.get("device") == "cuda":
                    torch.set_default_device("cuda")
                test(rank, **arguments)
                if dist.is_initialized():
                    dist.destroy_process_group()

            forked(body, size, statuses, **variables)

        signature = inspect.signature(test)
        wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return wrapper

    return decorate


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def calls_made():
    """The number of collectives that our library has completed, in all groups."""
    return sum(group._comm.completed_calls() for group in dist.distributed_c10d._world.pg_map)
