"""A group's life: making it, its streams and timeouts, and ending it."""

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error
from . import _meeting
from ._backend import CAN_BE_REGISTERED, DEVICES, NAME, Backend
from ._errors import Explainer
from ._futures import Completer


class Group(dist.ProcessGroup):
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        global_ranks: list[int],
        timeout: timedelta,
        devices: tuple[str, ...] = DEVICES,
    ) -> None:
        super().__init__(rank, len(global_ranks))
        self._global_ranks, self._completer = global_ranks, Completer()
        self._store, self._timeout, self._process = store, timeout, os.getpid()
        self._name, self._description = "", ""
        self._has_used_cuda = False
        self._batch: Any = None
        """Between the start and the end of coalescing, the launch that collects the calls."""
        self._staged_works: dict[Any, None] = {}
        """Running operations whose results still have to be copied to their tensors, oldest first."""
        self._streams: dict[tuple[torch.device, object], torch.cuda.Stream] = {}
        self._explainer = Explainer(global_ranks)
        self._comm = _meeting.join(store, rank, len(global_ranks), timeout.total_seconds(), self._explainer)
        present = [device for device in devices if device == "cpu" or torch.backends.cuda.is_built()]
        self._backends: dict[str, Any] = {device: Backend(self, device, timeout) for device in present}
        if CAN_BE_REGISTERED:
            self._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
            for device, backend in self._backends.items():
                self._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
        _groups.add(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r}: rank {self.rank()} of {self.size()}>"

    def getBackendName(self) -> str:
        return NAME

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._comm.completed_calls()

    def _get_backend(self, device: torch.device) -> Any:
        if device.type not in self._backends:
            raise RuntimeError(f"the backend {NAME} takes {' and '.join(self._backends)}, not {device}")
        return self._backends[device.type]

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device) for device in self._backends]

    def _side_stream(self, device: torch.device, lane: object) -> torch.cuda.Stream:
        if (device, lane) not in self._streams:
            self._streams[device, lane] = torch.cuda.Stream(device)
        return self._streams[device, lane]

    def _unpack_ended(self) -> None:
        """Programs wait for only the last of several operations, and then read the results of all."""
        for work in list(self._staged_works):
            work._unpack_if_ended()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._comm.set_timeout(timeout.total_seconds())

    @contextlib.contextmanager
    def _within(self, timeout: timedelta) -> Iterator[None]:
        self._comm.set_timeout(timeout.total_seconds())
        try:
            yield
        finally:
            self._comm.set_timeout(self._timeout.total_seconds())

    def abort(self) -> None:
        self._comm.abort()
        self._leave()

    def shutdown(self) -> None:
        """Waits for this rank's own calls. One on a GPU that failed with nobody to tell raises here."""
        was_told = self._explainer.has_reported_failure
        try:
            self._comm.settle()
        except Error:
            if not was_told:
                raise
        finally:
            self._leave()

    def _leave(self) -> None:
        _groups.discard(self)
        self._comm.release()
        self._completer.stop()


_groups: weakref.WeakSet[Group] = weakref.WeakSet()


@atexit.register
def _leave_all() -> None:
    has_crashed = hasattr(sys, "last_value")
    with contextlib.ExitStack() as exits:
        for group in _groups:
            if group._process == os.getpid():
                exits.callback(group._leave if has_crashed else group.shutdown)
