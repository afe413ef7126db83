"""What PyTorch finds when it asks a group for the backend of a device."""

import weakref
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

NAME = "ccl"
DEVICES = ("cpu", "cuda")

OPERATIONS = (
    "allreduce allreduce_coalesced allreduce_sparse reduce broadcast allgather allgather_coalesced "
    "all_gather_single _allgather_base all_gather_single_coalesced allgather_into_tensor_coalesced "
    "reduce_scatter reduce_scatter_single _reduce_scatter_base reduce_scatter_single_coalesced "
    "reduce_scatter_tensor_coalesced alltoall all_to_all_single alltoall_base gather gather_single "
    "gather_into_tensor scatter send recv recv_anysource barrier monitored_barrier"
).split()

CAN_BE_REGISTERED = torch.__version__ >= "2.14"
"""Since then a backend can be written in Python, and PyTorch's C++ and `torch.ops.c10d` can reach it."""

_Base: Any = c10d.Backend if CAN_BE_REGISTERED else object


class Backend(_Base):
    """Passes everything on to its group, which is the same for all devices."""

    supports_splitting = True
    supports_shrinking = False

    def __init__(self, group: Any, device: str, timeout: timedelta) -> None:
        super().__init__(*((group.rank(), group.size()) if CAN_BE_REGISTERED else ()))
        self._group, self._device = weakref.ref(group), device
        self._options = c10d.Backend.Options(NAME, timeout) if CAN_BE_REGISTERED else SimpleNamespace()
        self._options._timeout = timeout

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_coalescing(self) -> bool:
        """On the host, a batch gives a work for each of its calls, as with Gloo."""
        return self._device == "cuda"

    def name(self) -> str:
        return NAME

    getBackendName = _get_backend_name = name

    def supports_tensor_alloc(self, _device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, _device: torch.device) -> None:
        """A group is connected when it is made."""

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """Ranks that stay out of a new group have no part in making it."""


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._group(), name)(*args, **kwargs)


for _name in (*OPERATIONS, "set_timeout"):
    setattr(Backend, _name, _passed_on(_name))
