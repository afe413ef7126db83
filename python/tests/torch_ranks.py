"""Runs a test's body on the ranks of a PyTorch job."""

import functools
import inspect
import os
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ccl_rs.torch import ProcessGroupCCL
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
    """The number of operations that our backend has begun, in all groups."""
    groups = dist.distributed_c10d._world.pg_map
    backends = [[group._get_backend(device) for device in group._device_types] for group in groups]
    ours = [[it for it in each if isinstance(it, ProcessGroupCCL)] for each in backends]
    return sum(each[0]._get_sequence_number_for_group() for each in ours if each)


def recorded(**options):
    """The entries of PyTorch's flight recorder."""
    return pickle.loads(torch._C._distributed_c10d._dump_fr_trace(**options))["entries"]


def store():
    return dist.distributed_c10d._get_default_store()
