"""Where PyTorch's Python code knows only its own backends, this lets ours in."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.distributed import distributed_c10d as c10d

from ._backend import NAME, backends_of


def register() -> None:
    # PyTorch asks these two of any backend that can split, but gives them only to NCCL's class.
    if not hasattr(Backend, "perform_nocolor_split"):
        Backend.perform_nocolor_split = lambda self, device: None
    if not hasattr(Backend, "options"):
        Backend.options = property(_Options)
    if not hasattr(dist, "set_timeout"):
        c10d._set_pg_timeout = _setting_ours_too(c10d._set_pg_timeout)
    if torch.__version__ < "2.16":
        group = dist.ProcessGroup
        group._get_sequence_number_for_group = _counting_ours_too(group._get_sequence_number_for_group)
        dist.monitored_barrier = c10d.monitored_barrier = _monitoring_ours_too(c10d.monitored_barrier)


class _Options:
    def __init__(self, backend: Backend) -> None:
        if backend.name() != NAME:
            raise AttributeError("options")
        carrier = dist.ProcessGroup(backend.rank(), backend.size())
        carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
        self.backend, self._timeout = NAME, timedelta(milliseconds=torch.ops.ccl._timeout_ms(carrier.boxed()))

    def __deepcopy__(self, _memo: object) -> None:
        """`split_group` passes a copy to C++, where None stands for the parent's options."""


def _counting_ours_too(sequence_number: Callable[[Any], int]) -> Callable[[Any], int]:
    def wrapper(group: dist.ProcessGroup) -> int:
        ours = list(backends_of(group).values()) if group.name() == "custom" else []
        return int(ours[0]._get_sequence_number_for_group()) if ours else sequence_number(group)

    return wrapper


def _setting_ours_too(set_timeout: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(set_timeout)
    def wrapper(timeout: timedelta, group: Any = None) -> None:
        chosen = dist.group.WORLD if group is None else group
        ours = backends_of(chosen) if isinstance(chosen, dist.ProcessGroup) else {}
        for backend in ours.values():
            backend.set_timeout(timeout)
        if not ours or len(ours) < len(chosen._device_types):
            set_timeout(timeout, group)

    return wrapper


def _monitoring_ours_too(monitored_barrier: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(monitored_barrier)
    def wrapper(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        chosen: Any = dist.group.WORLD if group is None else group
        if not (isinstance(chosen, dist.ProcessGroup) and backends_of(chosen)):
            return monitored_barrier(group, timeout, wait_all_ranks)
        limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        chosen.monitored_barrier(dist.default_pg_timeout if limit is None else limit, wait_all_ranks)

    return wrapper
