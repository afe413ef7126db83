"""What a group's operations share: their two ways of being called, refusals, timeouts and the profiler."""

import functools
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.distributed import ReduceOp

from .._native import Collective
from ._launch import Launch
from ._life import Group
from ._work import BatchedWork, Work

NO_TIMEOUT = timedelta(0)

Describe = Callable[..., None]


def tensors_in(argument: Any) -> list[torch.Tensor]:
    if isinstance(argument, list | tuple):
        return [tensor for item in argument for tensor in tensors_in(item)]
    return [argument] if isinstance(argument, torch.Tensor) else []


def _options(op: Any = ReduceOp.SUM, root: int = 0, timeout: timedelta | None = None) -> SimpleNamespace:
    op = op if type(op) is ReduceOp else ReduceOp(op)
    return SimpleNamespace(asyncOp=True, reduceOp=op, rootRank=root, timeout=timeout or NO_TIMEOUT)


NO_OPTIONS = _options()


def operation(
    name: str, collective: Collective, *shorthand: str, in_lists: bool = False
) -> Callable[[Describe], Callable[..., Work]]:
    """Makes a method of `describe(group, launch, ..., opts)`, which adds its calls to the launch.

    In place of `opts`, a method takes the arguments that `shorthand` names and a timeout. If its tensors come
    `in_lists` of one, they may also come bare.
    """
    label = f"ccl:{name}"

    def decorate(describe: Describe) -> Callable[..., Work]:
        arity = describe.__code__.co_argcount - 3

        def perform(group: Group, arguments: tuple[Any, ...], opts: Any) -> Work:
            group._completer.launches += 1
            launch = group._batch or Launch(group, not opts.asyncOp)
            try:
                describe(group, launch, *arguments, opts)
            except Exception:
                group._batch = None
                launch.abandon(collective)
                raise
            if group._batch is not None:
                # As with NCCL, a blocking operation in a batch takes effect when the batch ends.
                return BatchedWork(launch) if opts.asyncOp else Work([])
            return launch.finish(opts.timeout if opts.timeout > NO_TIMEOUT else None)

        @functools.wraps(describe)
        def method(group: Group, *arguments: Any, opts: Any = None, **named: Any) -> Work:
            arguments, rest = arguments[:arity], arguments[arity:]
            if rest and hasattr(rest[0], "asyncOp"):
                opts = rest[0]
            elif opts is None:
                named.update(zip((*shorthand, "timeout"), rest, strict=False))
                opts = _options(**named) if named else NO_OPTIONS
            if in_lists and any(isinstance(argument, torch.Tensor) for argument in arguments):
                arguments = tuple([argument] for argument in arguments)
            if not profiler._is_profiler_enabled:
                return perform(group, arguments, opts)
            with _RecordFunctionFast(label, tensors_in(arguments)):
                return perform(group, arguments, opts)

        return method

    return decorate
