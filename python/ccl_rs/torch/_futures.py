"""Completes futures, from a thread that waits for a group's calls in their order."""

import contextlib
import queue
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch


def after(start: torch.futures.Future[None], outcome: Callable[[], Any]) -> Any:
    """A future of what `outcome` gives or raises. Only an error from `then` is one to PyTorch's C++ too."""
    return start.then(lambda _: outcome())


def ready(outcome: Callable[[], Any]) -> Any:
    start: torch.futures.Future[None] = torch.futures.Future()
    start.set_result(None)
    return after(start, outcome)


class Completer:
    def __init__(self) -> None:
        self.launches = 0
        """How many operations the group has started."""
        self.quiet_callbacks: set[object] = set()
        self._jobs: queue.SimpleQueue[torch.futures.Future[None] | None] = queue.SimpleQueue()
        self._in_order = threading.Thread(target=self._serve, name="ccl-futures", daemon=True)
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def future(self, outcome: Callable[[], Any], is_in_order: bool) -> Any:
        """`outcome` waits for a call. A send or receive ends in no order, so it gets a thread of its own."""
        if is_in_order and threading.current_thread() is self._in_order:
            # A callback may wait for this future, and so for its own thread.
            return ready(outcome)
        start: torch.futures.Future[None] = torch.futures.Future()
        future = after(start, outcome)
        with self._lock:
            thread = self._in_order
            if is_in_order:
                self._jobs.put(start)
            else:
                thread = threading.Thread(target=start.set_result, args=(None,), daemon=True)
            if thread.ident is None:
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def stop(self) -> None:
        """Call it once every call has ended. A thread that is inside PyTorch when Python exits aborts it."""
        self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _serve(self) -> None:
        while (start := self._jobs.get()) is not None:
            start.set_result(None)
            del start


def is_hook(caller: FrameType | None) -> bool:
    """Whether this is Python code inside the backward pass, and not DDP's built-in reducer."""
    return (
        torch._C._current_graph_task_id() != -1
        and caller is not None
        and not caller.f_globals.get("__name__", "").startswith("torch.autograd")
    )


class HookFuture(torch.futures.Future):
    """A future for a DDP hook.

    Callbacks that make collectives, as PowerSGD's do, would race with the next bucket and give each rank
    another order. So a callback runs before `then` returns, until it has been seen to make none.
    """

    def __init__(self, inner: Any, completer: Completer) -> None:
        super().__init__()
        self._inner, self._completer = inner, completer
        inner.add_done_callback(self._follow)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        identity, completer = getattr(callback, "__code__", type(callback)), self._completer
        if identity in completer.quiet_callbacks:
            return self._inner.then(callback)
        with contextlib.suppress(RuntimeError):
            self._inner.wait()
        launches, following = completer.launches, self._inner.then(callback)
        if completer.launches == launches:
            completer.quiet_callbacks.add(identity)
        return following

    def _follow(self, inner: Any) -> None:
        try:
            self.set_result(inner.value())
        except RuntimeError as error:
            self.set_exception(error)
