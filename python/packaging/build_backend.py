"""maturin's build backend, which first builds libnccl.so.2, and a plug-in for each MPI that is installed."""

import os
import subprocess
import sys
from typing import Any

import maturin
from maturin import (  # noqa: F401
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)


def build_wheel(*args: Any, **kwargs: Any) -> str:
    if subprocess.run(["cargo", "xtask", "mpi-plugins", "python/ccl_rs"]).returncode != 0:
        print("going on without MPI plug-ins, which only CCL_ATL_TRANSPORT=mpi needs", file=sys.stderr)
    debug = ["--debug"] if "--profile dev" in os.environ.get("MATURIN_PEP517_ARGS", "") else []
    if subprocess.run(["cargo", "xtask", "nccl", *debug, "python/ccl_rs"]).returncode != 0:
        print("going on without libnccl.so.2, which only `ccl run --nccl` needs", file=sys.stderr)
    return maturin.build_wheel(*args, **kwargs)
