"""Keeps the collectives that a DDP hook's callbacks make in one order on all ranks.

Such callbacks, as PowerSGD's are, would race with the next bucket's collective. So inside a backward pass, a
callback of one of our futures runs before `then` returns, until it has been seen to make none.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_quiet_callbacks: set[object] = set()


def order_callbacks_of_hooks(activity: Callable[[], int]) -> None:
    """`activity` grows if this thread begins an operation of ours, or takes a future of one on the host."""
    get_future = dist.Work.get_future

    @functools.wraps(get_future)
    def wrapper(work: dist.Work) -> Any:
        if torch._C._current_graph_task_id() == -1:
            return get_future(work)
        before, future = activity(), get_future(work)
        return future if activity() == before else _HookFuture(future, activity)

    dist.Work.get_future = wrapper


class _HookFuture(torch.futures.Future):
    def __init__(self, inner: Any, activity: Callable[[], int]) -> None:
        super().__init__()
        self._inner, self._activity = inner, activity
        inner.add_done_callback(self._follow)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        identity = getattr(callback, "__code__", type(callback))
        if identity in _quiet_callbacks:
            return self._inner.then(callback)
        with contextlib.suppress(RuntimeError):
            self._inner.wait()
        before, following = self._activity(), self._inner.then(callback)
        if self._activity() == before:
            _quiet_callbacks.add(identity)
        return following

    def _follow(self, inner: Any) -> None:
        try:
            self.set_result(inner.value())
        except RuntimeError as error:
            self.set_exception(error)
