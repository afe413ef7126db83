"""What the C++ backend asks of Python."""

import functools
import sys

import torch
import torch.distributed as dist

from .._errors import CLASSES, Error, explain

KINDS = (
    "Ok InvalidArgument InvalidUsage Setting Startup Mismatch RankLost Timeout Aborted System Device "
    "Unsupported"
).split()
"""By the statuses of the C API."""


@functools.cache
def error_class(status: int, rank: int) -> type[Error]:
    """Ours and a `DistBackendError`. PyTorch gives it only its message, so the class has the rest."""
    kind, blamed = KINDS[status] if status < len(KINDS) else "Internal", rank if rank >= 0 else None
    ours = CLASSES.get(kind, Error)
    members = {
        "__module__": "ccl_rs",
        # Pickling, as `spawn` and process pools do it, needs a class that can be imported.
        "__reduce__": lambda error: (explain, (kind, str(error), blamed), vars(error)),
        "kind": explain(kind, "").kind,
        "rank": blamed,
    }
    return type(ours.__name__, (ours, dist.DistBackendError), members)


def is_leaving_by_exception() -> bool:
    """Whether one is being handled, as in a `finally` block, or has ended the program."""
    raised = sys.exc_info()[1]
    if isinstance(raised, SystemExit):
        return raised.code not in (None, 0)
    return raised is not None or hasattr(sys, "last_value")


def is_cuda_in_use() -> bool:
    return bool(torch.cuda.is_initialized())
