"""Stands in for Intel's binding, which scripts import so that PyTorch has a backend "ccl"."""

import os
from collections.abc import Iterable

import torch
from ccl_rs.torch import ProcessGroupCCL
from torch.distributed import distributed_c10d as _c10d

__all__ = ["ProcessGroupCCL", "cwd", "is_available"]

cwd = os.path.dirname(__file__)
"""The folder in which job scripts look for `env/setvars.sh`."""

# Intel numbers its binding after the PyTorch that it was built for, and scripts compare the two.
__version__ = ".".join(torch.__version__.split(".")[:2]) + ".0+cpu"


def is_available(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether the backend takes these tensors."""
    return all(tensor.device.type in ("cpu", "cuda") for tensor in tensors)


def _bounded_global_rank(group: torch.distributed.ProcessGroup, group_rank: int) -> int:
    """DeepSpeed's oneCCL backend, which this module switches on, asks for a group's ranks until that raises.

    For the default group PyTorch's own function never does, and ZeRO 3 would loop until the memory is full.
    """
    if group is not None and group is _c10d.GroupMember.WORLD and group_rank >= group.size():
        raise ValueError(f"Group rank {group_rank} is not part of group {group}")
    return _global_rank(group, group_rank)


_global_rank, _c10d.get_global_rank = _c10d.get_global_rank, _bounded_global_rank
