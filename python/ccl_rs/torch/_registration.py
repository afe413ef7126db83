"""Makes PyTorch's groups ours: those named "ccl", and those that `CCL_TORCH_REPLACE` names."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .._errors import explain
from . import _mpirun
from ._backend import DEVICES, NAME
from ._group import ProcessGroupCCL
from ._mixed import MixedGroup

REPLACEABLE = ("gloo", "nccl")
OLDEST_PYTORCH = "2.11.0a0"


def register() -> None:
    if torch.__version__ < OLDEST_PYTORCH:
        raise ImportError(f"the backend needs PyTorch {OLDEST_PYTORCH} or newer")
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=list(DEVICES))
    c10d._new_process_group_helper = _replacing(c10d._new_process_group_helper)
    _mpirun.register()
    if torch.__version__ < "2.16":
        dist.batch_isend_irecv = c10d.batch_isend_irecv = _coalescing(c10d.batch_isend_irecv)
        dist.monitored_barrier = c10d.monitored_barrier = _on_ours_too(c10d.monitored_barrier)


def _create(options: Any, _backend_options: Any) -> ProcessGroupCCL:
    ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
    arguments = (options.store, options.group_rank, ranks, options.timeout)
    # PyTorch drops the group that it was assembling for ours. Older versions do not pass it.
    assembled = getattr(options, "process_group", None) or sys._getframe(1).f_locals.get("pg")
    if assembled is not None and assembled._device_types:
        return MixedGroup(assembled, *arguments)
    return ProcessGroupCCL(*arguments)


def _replaced() -> set[str]:
    # The library's own copy of the environment is made at its first use, which may never come.
    text = os.environ.get("CCL_TORCH_REPLACE", "")
    names = set(re.findall(r"[^\s,;]+", text.lower()))
    if "both" in names:
        names = names - {"both"} | set(REPLACEABLE)
    if not names <= set(REPLACEABLE):
        raise explain("Setting", f"CCL_TORCH_REPLACE={text} is not allowed: it takes gloo, nccl or gloo,nccl")
    return names


@functools.cache
def _announce(name: str) -> None:
    print(
        f"ccl-rs: carrying PyTorch's {name} process groups (CCL_TORCH_REPLACE)", file=sys.stderr, flush=True
    )


def _replacing(new_group: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function through which PyTorch makes every group, and in which Gloo and NCCL are built in."""

    @functools.wraps(new_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(new_group).bind(*args, **kwargs)
        asked, replaced = bound.arguments["backend"], _replaced()
        if not replaced and f":{NAME}" not in asked.lower():
            return new_group(*args, **kwargs)
        config = c10d.BackendConfig(asked)
        backends = config.get_device_backend_map()
        ours = [device for device, name in backends.items() if name in {NAME, *replaced}]
        if not ours:
            return new_group(*args, **kwargs)
        # PyTorch stops at our backend, so the others have to come first.
        others = [f"{device}:{name}" for device, name in backends.items() if device not in ours]
        bound.arguments["backend"] = dist.Backend(
            ",".join([*others, f"{ours[0]}:{NAME}"]) if others else NAME
        )
        group, store = new_group(*bound.args, **bound.kwargs)
        if isinstance(group, ProcessGroupCCL):
            # Programs and PyTorch itself choose devices and features by the name that was asked for.
            c10d._world.pg_map[group] = (asked, store)
            c10d._world.pg_backend_config[group] = str(config)
            stood_in_for = sorted({backends[device] for device in ours} - {NAME})
            if stood_in_for and group._global_ranks[group.rank()] == 0:
                _announce(" and ".join(sorted(replaced)))
        return group, store

    return wrapper


def _coalescing(batch: Callable[..., Any]) -> Callable[..., Any]:
    """Older versions start a batch's calls one by one on our groups, which on a GPU could deadlock."""

    @functools.wraps(batch)
    def wrapper(p2p_op_list: list[dist.P2POp]) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        group, device = p2p_op_list[0].group, p2p_op_list[0].tensor.device
        if not isinstance(group, ProcessGroupCCL) or device.type != "cuda":
            return batch(p2p_op_list)
        with c10d._coalescing_manager(group, device, async_ops=True) as manager:
            for op in p2p_op_list:
                peer = {"group_dst" if op.op is dist.isend else "group_src": op.group_peer}
                op.op(op.tensor, group=group, tag=op.tag, **peer)
        return manager.works

    return wrapper


def _on_ours_too(monitored_barrier: Callable[..., None]) -> Callable[..., None]:
    """Older versions refuse every group that is not named Gloo."""

    @functools.wraps(monitored_barrier)
    def wrapper(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        chosen = dist.group.WORLD if group is None else group
        if isinstance(chosen, ProcessGroupCCL):
            chosen.monitored_barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout)
        else:
            monitored_barrier(group, timeout, wait_all_ranks)

    return wrapper
