"""Adds the backend's record of its last operations to the dumps of PyTorch's flight recorder."""

import functools
import json
import os
import pickle
from collections.abc import Callable
from typing import Any

from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d as c10d

from . import _library
from ._backend import NAME

SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
FIRST_GROUP_ID = 1000
"""Keeps our groups' numbers apart from those of PyTorch's own backends."""


def register() -> None:
    native._dump_fr_trace = _adding(native._dump_fr_trace, ("includeStackTraces",), as_json=False)
    native._dump_fr_trace_json = _adding(native._dump_fr_trace_json, (), as_json=True)


def choose_recorder() -> None:
    """Newer versions can record any backend, with stacks. That is slow, so it has to be asked for."""
    self_recording: set[str] = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    if any(os.environ.get(variable) for variable in SIZE_VARIABLES):
        self_recording.discard(NAME)
    else:
        self_recording.add(NAME)


def _adding(dump: Callable[..., bytes], further: tuple[str, ...], as_json: bool) -> Callable[..., bytes]:
    parameters = ("includeCollectives", *further, "onlyActive", "backend")

    @functools.wraps(dump)
    def wrapper(*args: Any, **kwargs: Any) -> bytes:
        theirs, options = dump(*args, **kwargs), dict(zip(parameters, args, strict=False)) | kwargs
        backend = options.get("backend", "gloo")
        if _library.loaded is None or backend not in ("gloo", NAME):
            return theirs
        trace = json.loads(theirs) if as_json else pickle.loads(theirs)
        if backend == NAME and trace.get("entries"):
            return theirs
        _add(trace, json.loads(_library.loaded.ccl_torch_flight_record(), strict=False), options, as_json)
        return json.dumps(trace).encode() if as_json else pickle.dumps(trace)

    return wrapper


def _add(trace: dict[str, Any], record: dict[str, Any], options: dict[str, Any], as_json: bool) -> None:
    groups = {group["id"]: group for group in record["groups"]}
    for group in groups.values():
        config = {"name": group["name"], "desc": group["description"], "ranks": str(group["ranks"])}
        trace.setdefault("pg_config", {})[group["name"]] = config
        numbers = {"enqueued": group["collectives"], "started": -1, "completed": group["last_completed"]}
        status = {f"last_{word}_collective": str(it) if as_json else it for word, it in numbers.items()}
        trace.setdefault("pg_status", {})[str(FIRST_GROUP_ID + group["id"])] = status
    if options.get("includeCollectives") is False:
        return
    ours = [_entry(entry, groups[entry["group"]], 0 if as_json else None) for entry in record["entries"]]
    if options.get("onlyActive"):
        ours = [entry for entry in ours if entry["state"] != "completed"]
    if not as_json and options.get("includeStackTraces") is not False:
        ours = [entry | {"frames": []} for entry in ours]
    trace["entries"] = sorted(trace.get("entries", []) + ours, key=lambda entry: entry["time_created_ns"])


def _entry(entry: dict[str, Any], group: dict[str, Any], never: int | None) -> dict[str, Any]:
    name, is_completed = entry["label"], entry["state"] == "completed"
    if entry["peer"] >= 0 and (arrow := {"ccl:send": "->", "ccl:recv": "<-"}.get(name)):
        name = f"{name} {group['rank']}{arrow}{entry['peer']}"
    return {
        "record_id": entry["id"],
        "pg_id": FIRST_GROUP_ID + group["id"],
        "process_group": (group["name"], group["description"]),
        "thread_id": str(entry["thread"]),
        "thread_name": "",
        "collective_seq_id": entry["collectives"],
        "p2p_seq_id": entry["transfers"],
        "op_id": entry["collectives"] + entry["transfers"],
        "profiling_name": name,
        "is_p2p": bool(entry["is_p2p"]),
        "input_dtypes": [dtype for dtype, _ in entry["inputs"]],
        "input_sizes": [shape for _, shape in entry["inputs"]],
        "output_dtypes": [dtype for dtype, _ in entry["outputs"]],
        "output_sizes": [shape for _, shape in entry["outputs"]],
        "state": "completed" if is_completed else "scheduled",
        "retired": entry["state"] != "running",
        "timeout_ms": entry["timeout"],
        "time_created_ns": entry["began"],
        "time_discovered_started_ns": entry["began"] if is_completed else never,
        "time_discovered_completed_ns": entry["ended"] if is_completed else never,
    }
