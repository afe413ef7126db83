"""NCCL's real callers on libnccl.so.2. `cargo xtask test nccl-gpu` runs this, where there is an NVIDIA GPU.

It takes the installed tree from CCL_ROOT, and nccl.h from NCCL_INCLUDE or else from the Python environment.
"""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE, TREE = Path(__file__).parent, Path(os.environ["CCL_ROOT"])
DEADLINE = int(os.environ.get("TEST_DEADLINE", 300))
SCENARIOS = (
    "collectives types pinned_memory refusals without_blocking one_thread shrink_and_grow killed mismatch"
).split()

on_2_and_4 = pytest.mark.parametrize("ranks", [2, 4])


def run(folder, processes, *command, succeeds=True, **variables):
    """Gives all that the job has printed. Its ranks die with the launcher."""
    launcher = [TREE / "bin/ccl", "run", "--nccl", "--keep-going", "--bind", "none", "-n", str(processes)]
    variables = {"NCCL_DEBUG": "VERSION", "NCCL_SOCKET_IFNAME": "lo", **os.environ, **variables}
    log = folder / "log"
    with log.open("w") as file:
        try:
            job = subprocess.run(
                [*launcher, *command], cwd=folder, env=variables, stdout=file, stderr=file, timeout=DEADLINE
            )
        finally:
            print(log.read_text())
    assert (job.returncode == 0) == succeeds
    assert "provided by ccl-rs" in log.read_text()
    return log.read_text()


def python(folder, ranks, package, script, *arguments, **options):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    return run(folder, ranks, sys.executable, HERE / script, *arguments, **options)


def build(folder, program, *libraries):
    header = os.environ.get("NCCL_INCLUDE")
    header = header or Path(pytest.importorskip("nvidia.nccl").__path__[0]) / "include"
    includes = [f"-I{path}" for path in [header, HERE / "without_toolkit", TREE / "include"]]
    link = [TREE / "lib/ccl-rs/libnccl.so.2", f"-Wl,-rpath,{TREE}/lib", *libraries, driver()]
    subprocess.run(["cc", "-O2", *includes, HERE / program, *link], cwd=folder, check=True)
    return "./a.out"


def driver():
    """The path of libcuda.so.1, which may be in a folder that only the loader knows."""
    ctypes.CDLL("libcuda.so.1")
    return re.search(r"/\S+/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]


@on_2_and_4
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_c(tmp_path, scenario, ranks):
    # Ranks that are threads on one GPU each need a hardware queue.
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"} if scenario == "one_thread" else {}
    run(tmp_path, 1, build(tmp_path, "scenarios.c"), scenario, RANKS=str(ranks), **queues)


def test_a_program_that_never_asks_is_ended(tmp_path):
    assert "the process ends" in run(tmp_path, 1, build(tmp_path, "scenarios.c"), "never_asked")


@on_2_and_4
def test_cost(tmp_path, ranks):
    run(tmp_path, 1, build(tmp_path, "cost.c", TREE / "lib/libccl_rs.so"), RANKS=str(ranks))


@pytest.mark.parametrize(
    "ranks, variables",
    [(2, {}), (4, {"IS_EAGER": "1"}), (2, {"IS_EAGER": "1", "TORCH_NCCL_USE_COMM_NONBLOCKING": "1"})],
)
def test_pytorch_trains(tmp_path, ranks, variables):
    printed = python(tmp_path, ranks, "torch", "with_pytorch.py", "train", "operations", **variables)
    assert "DDP on" in printed and "FSDP2 on" in printed


def test_pytorch_shrinks(tmp_path):
    python(tmp_path, 3, "torch", "with_pytorch.py", "shrink", IS_EAGER="1")


@on_2_and_4
@pytest.mark.parametrize(
    "fault, words", [("killed", r"rank 1 \(.*\) has died"), ("mismatch", "1000 on rank 1")]
)
def test_pytorch_names_the_rank(tmp_path, ranks, fault, words):
    # After an error its watchdog waits a minute for debugging dumps.
    hurry = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "200"}
    printed = python(tmp_path, ranks, "torch", "with_pytorch.py", fault, succeeds=False, **hurry)
    assert re.search(f"Last error:\n.*{words}", printed) and "went on" not in printed


@on_2_and_4
def test_jax(tmp_path, ranks):
    python(tmp_path, ranks, "jax", "with_jax.py", XLA_PYTHON_CLIENT_PREALLOCATE="false")


@on_2_and_4
def test_cupy(tmp_path, ranks):
    python(tmp_path, ranks, "cupy", "with_cupy.py")
