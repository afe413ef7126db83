"""The handles of operations, as `async_op=True` gives them."""

import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .. import _native
from .._errors import Error, explain
from . import _futures

if TYPE_CHECKING:
    from ._launch import Launch
    from ._life import Group

MAX_NAP = 0.002


class Work(dist.Work):
    """An operation that has ended. PyTorch's own `Work` of a future would swallow errors."""

    def __init__(self, results: list[torch.Tensor]) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Error | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> Any:
        return _futures.ready(self.result)


class _Running(Work):
    def __init__(self, group: "Group", request: _native.Request, results: list[torch.Tensor]) -> None:
        super().__init__(results)
        self._group, self._request = group, request

    def is_completed(self) -> bool:
        """Raises the operation's error, so that a loop which only polls cannot miss it."""
        return self._request.test()

    def exception(self) -> Error | None:
        try:
            self._request.test()
        except Error as error:
            return error
        return None

    def source_rank(self) -> int | None:
        return self._request.wait()[0]

    _source_rank = source_rank

    def _wait_for(self, timeout: timedelta | None) -> None:
        if timeout is None or timeout.total_seconds() <= 0:
            return
        start = time.monotonic()
        while not self._request.test():
            waited = time.monotonic() - start
            if waited >= timeout.total_seconds():
                # The library finds out which rank is late.
                with self._group._within(timeout):
                    self._request.wait()
            time.sleep(min(waited / 8, MAX_NAP))


class HostWork(_Running):
    def __init__(
        self,
        group: "Group",
        request: _native.Request,
        results: list[torch.Tensor],
        unpack: Callable[[], None] | None,
        is_in_order: bool,
        timeout: timedelta | None,
    ) -> None:
        super().__init__(group, request, results)
        self._unpack, self._is_in_order, self._timeout = unpack, is_in_order, timeout
        self._lock = threading.RLock()
        if unpack is not None:
            group._staged_works[self] = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._wait_for(timeout or self._timeout)
        self._request.wait()
        self._group._unpack_ended()
        return True

    def _has_ended(self) -> bool:
        try:
            return self._request.test()
        except Error:
            # The operation's own `wait` raises this.
            return True

    def _unpack_if_ended(self) -> None:
        with self._lock:
            if self._unpack is None or not self._has_ended():
                return
            # Copying to a tensor subclass may wait for another operation, and so come here again.
            unpack, self._unpack = self._unpack, None
            try:
                if self.is_success():
                    unpack()
            finally:
                del self._group._staged_works[self]

    def is_completed(self) -> bool:
        return self._request.test() and self.wait()

    def get_future(self) -> Any:
        completer = self._group._completer
        future = completer.future(self.result, self._is_in_order)
        return _futures.HookFuture(future, completer) if _futures.is_hook(sys._getframe().f_back) else future


class DeviceWork(_Running):
    """As with NCCL, waiting orders the current stream after the operation, and does not block the host."""

    def __init__(
        self, group: "Group", request: _native.Request, results: list[torch.Tensor], stream: torch.cuda.Stream
    ) -> None:
        super().__init__(group, request, results)
        self._stream, self._end = stream, stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._wait_for(timeout)
        self._request.test()
        self._end.wait(torch.cuda.current_stream(self._stream.device))
        return True

    def is_completed(self) -> bool:
        return self._request.test() and self._end.query()

    def get_future(self) -> Any:
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._results)
        return future


class BatchedWork(Work):
    """Stands for the work of the batch that the operation is part of."""

    def __init__(self, batch: "Launch") -> None:
        super().__init__(batch.results)
        self._batch = batch

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._batch.work is None:
            raise explain(
                "InvalidUsage", "a coalesced operation cannot be waited for before its block has ended"
            )
        return self._batch.work.wait(timeout)

    def is_completed(self) -> bool:
        return self._batch.work is not None and self._batch.work.is_completed()
