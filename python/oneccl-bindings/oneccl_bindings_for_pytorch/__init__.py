"""Stands in for Intel's binding, which scripts import so that PyTorch has a backend "ccl"."""

import os
from collections.abc import Iterable

import torch
from ccl_rs.torch import ProcessGroupCCL

__all__ = ["ProcessGroupCCL", "cwd", "is_available"]

cwd = os.path.dirname(__file__)
"""The folder in which job scripts look for `env/setvars.sh`."""

# Intel numbers its binding after the PyTorch that it was built for, and scripts compare the two.
__version__ = ".".join(torch.__version__.split(".")[:2]) + ".0+cpu"


def is_available(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether the backend takes these tensors."""
    return all(tensor.device.type in ("cpu", "cuda") for tensor in tensors)
