"""Makes the C++ backend."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from . import _callbacks, _library  # noqa: F401 (the library imports the callbacks, maybe while Python exits)
from ._library import NAME


def create(
    store: dist.Store,
    rank: int,
    global_ranks: Sequence[int],
    timeout: timedelta,
    *,
    name: str = "",
    asked_for: str = NAME,
    is_default: bool = False,
    is_reconfigurable: bool = False,
    recovers: bool = False,
) -> Backend:
    """Meets the other ranks, unless it `is_reconfigurable`. If it `recovers`, no failure holds a stream."""
    _library.load()
    carrier = dist.ProcessGroup(store, rank, len(global_ranks))
    milliseconds = -(timeout // timedelta(milliseconds=-1))
    torch.ops.ccl._create_backend(
        carrier.boxed(), global_ranks, milliseconds, name, asked_for, is_default, is_reconfigurable, recovers
    )
    return carrier._get_backend(torch.device("cpu"))


def backends_of(group: dist.ProcessGroup) -> dict[str, Backend]:
    """Those that are ours, by the type of device."""
    backends = {device.type: group._get_backend(device) for device in group._device_types}
    return {device: backend for device, backend in backends.items() if backend.name() == NAME}


def set_wire(wire: str, group: dist.ProcessGroup | None = None) -> None:
    """Collective: what the group's later sums of floats send between hosts, "exact", "bf16" or "int8"."""
    chosen = dist.distributed_c10d._get_default_group() if group is None else group
    # As with PyTorch's own collectives, ranks outside the group may make the call.
    if not isinstance(chosen, dist.ProcessGroup):
        return
    devices = sorted(backends_of(chosen))
    if not devices:
        raise ValueError(f'set_wire needs a group whose backend is "{NAME}"')
    # The devices of a group share one backend of ours.
    torch.ops.ccl._set_wire(chosen.boxed(), torch.device(devices[0]), wire)


class _Checked(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        if isinstance(instance, dist.ProcessGroup):
            return bool(backends_of(instance))
        return isinstance(instance, Backend) and instance.name() == NAME


class ProcessGroupCCL(metaclass=_Checked):
    """Makes a backend, as `ProcessGroupGloo` does. `isinstance` knows ours, and groups that have one."""

    def __new__(
        cls, store: dist.Store, rank: int, size: int, timeout: timedelta = dist.default_pg_timeout
    ) -> Any:
        return create(store, rank, range(size), timeout)
