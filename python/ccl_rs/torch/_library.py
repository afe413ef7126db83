"""Loads the C++ backend, when the first group needs it: the wheel's own build, or else one from the cache."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
from pathlib import Path

import torch

from .._errors import explain
from . import _futures, _lazy_views

NAME = "ccl"

loaded: ctypes.CDLL | None = None
_lock = threading.Lock()


def load() -> None:
    global loaded
    with _lock:
        if loaded is None:
            library = _open()
            library.ccl_torch_flight_record.restype = ctypes.c_char_p
            library.ccl_torch_prepare_exit.restype = ctypes.c_char_p
            library.ccl_torch_thread_activity.restype = ctypes.c_uint64
            _futures.order_callbacks_of_hooks(library.ccl_torch_thread_activity)
            _lazy_views.pass_to_backend(NAME)
            loaded = library


def _open() -> ctypes.CDLL:
    from . import _build

    # The wheel's build does not load on a system with an older C or C++ library.
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(Path(__file__).with_name(_build.file_name())))
    try:
        return ctypes.CDLL(str(_build.cached()))
    except (_build.BuildError, OSError) as error:
        message = f'the backend "ccl" has to be compiled for PyTorch {torch.__version__}, but {error}'
        raise explain("Startup", message) from None


@atexit.register
def _prepare_exit() -> None:
    if loaded is not None and (failure := loaded.ccl_torch_prepare_exit()) is not None:
        # The program may have used what the call left, and an exception here would not change its status.
        print(
            f"ccl-rs: a call on a GPU failed unnoticed: {failure.decode(errors='replace')}", file=sys.stderr
        )
        with contextlib.suppress(Exception):
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(1)
