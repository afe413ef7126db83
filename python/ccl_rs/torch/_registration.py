"""Makes PyTorch's groups ours: those named "ccl", and those that `CCL_TORCH_REPLACE` names."""

import functools
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .._errors import explain
from . import _backend, _compatibility, _flight_recorder, _mpirun, _operator
from ._backend import NAME

DEVICES = ["cpu", "cuda"]
REPLACEABLE = ("gloo", "nccl")
OLDEST_PYTORCH = "2.11.0a0"

_making = threading.local()
"""Its `asked_for` is the name that the program gave for the backend that this thread is making."""


def register() -> None:
    if torch.__version__ < OLDEST_PYTORCH:
        raise ImportError(f"the backend needs PyTorch {OLDEST_PYTORCH} or newer")
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICES)
    c10d._new_process_group_helper = _replacing(c10d._new_process_group_helper)
    for part in _compatibility, _flight_recorder, _mpirun, _operator:
        part.register()


def _create(options: Any, _backend_options: Any) -> Any:
    _flight_recorder.choose_recorder()
    return _backend.create(
        options.store,
        options.group_rank,
        options.global_ranks_in_group or range(options.group_size),
        options.timeout,
        name=options.group_id,
        asked_for=getattr(_making, "asked_for", NAME),
        is_default=not options.global_ranks_in_group,
        is_reconfigurable=getattr(options, "enable_reconfigure", False),
    )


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
        chosen = backends | dict.fromkeys(ours, NAME)
        is_mixed = len(ours) < len(backends)
        named = ",".join(f"{device}:{name}" for device, name in chosen.items()) if is_mixed else NAME
        bound.arguments["backend"] = dist.Backend(named)
        _making.asked_for = backends["cuda"] if "cuda" in ours else "gloo"
        try:
            group, store = new_group(*bound.args, **bound.kwargs)
        finally:
            del _making.asked_for
        if not isinstance(group, dist.ProcessGroup):
            return group, store
        if is_mixed and group.name() == "undefined":
            # Older versions give such a group no default backend.
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        # Programs and PyTorch itself choose devices and features by the name that was asked for.
        c10d._world.pg_map[group] = (asked, store)
        c10d._world.pg_backend_config[group] = str(config)
        if stood_in_for := [device for device in ours if backends[device] != NAME]:
            _operator.carry_deepspeed_inference(
                [it for it in stood_in_for if it == "cpu" or "nccl" in replaced]
            )
            if (dist.get_rank() if dist.is_initialized() else group.rank()) == 0:
                _announce(" and ".join(sorted(replaced)))
        return group, store

    return wrapper
