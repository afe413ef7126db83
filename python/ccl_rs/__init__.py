"""Collective communications across processes, hosts and GPUs.

    comm = ccl_rs.init()              # joins whatever launched this process
    comm.allreduce(gradients, "avg")  # in place, on a NumPy, CuPy, PyTorch or pyopencl array
    comm.close()

PyTorch programs need none of this: they say `init_process_group("ccl")`.
"""

from ._calls import Calls, Request
from ._communicator import Communicator, Shrunk, Store, init, local, unique_id
from ._errors import (
    AbortedError,
    Error,
    InvalidArgumentError,
    MismatchError,
    RankLostError,
    RankTimeoutError,
)
from ._logging import use_logging
from ._native import VERSION as __version__
from ._operators import Op, PreMulSum
from ._tracing import trace_range
from ._window import Window

__all__ = [
    "AbortedError",
    "Calls",
    "Communicator",
    "Error",
    "InvalidArgumentError",
    "MismatchError",
    "Op",
    "PreMulSum",
    "RankLostError",
    "RankTimeoutError",
    "Request",
    "Shrunk",
    "Store",
    "Window",
    "__version__",
    "init",
    "local",
    "trace_range",
    "unique_id",
    "use_logging",
]
