"""The wheel itself, and the ways in which ranks meet."""

import importlib.metadata
import importlib.util
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ccl_rs
import numpy as np
import pytest
from ranks import MPIRUN, free_port, run

PACKAGE = Path(ccl_rs.__file__).parent

WITH_MPI4PY = """
import ccl_rs, numpy
from mpi4py import MPI
backwards = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
with ccl_rs.Communicator.from_mpi(backwards) as comm:
    comm.allgather(numpy.array([MPI.COMM_WORLD.rank]), out=(ranks := numpy.zeros(2, int)))
print("ranks", ranks, backwards.allreduce(1))
"""

BESIDE_NCCL = """
import ccl_rs, ctypes, numpy
process, module = ctypes.CDLL(None), ctypes.CDLL(ccl_rs._native.__file__)
assert not hasattr(module, "ncclGetVersion") and not hasattr(process, "ccl_rs_version")
assert process.ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
with ccl_rs.init() as comm:
    comm.allreduce(ranks := numpy.ones(1))
print(f"ranks {ranks}")
"""


def test_the_wheel_is_abi3_for_glibc_2_28_and_needs_nothing():
    distribution = importlib.metadata.distribution("ccl-rs")
    assert re.search(r"Tag: cp311-abi3-manylinux_2_28_", distribution.read_text("WHEEL"))
    assert not distribution.requires and importlib.util.find_spec("torch") is None
    assert distribution.version == ccl_rs.__version__ and (PACKAGE / "py.typed").exists()
    libraries = sorted(PACKAGE.glob("*.so"))
    assert [it.name for it in libraries] == [
        "_native.abi3.so",
        "libccl_mpi_mpich.so",
        "libccl_mpi_openmpi.so",
    ]
    for library in [*libraries, PACKAGE / "ccl-rs/libnccl.so.2"]:
        headers = run(["objdump", "--private-headers", library])
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28, library
        assert not re.search(r"NEEDED +lib(mpi|python)", headers), library


def test_the_command_starts_ranks_of_its_own():
    ccl = PACKAGE.parent / "bin/ccl"
    assert "allreduce" in run([ccl, "bench", "-n", "2", "-e", "8"])
    assert "unrecognized" in run([ccl, "nonsense"], status=2)


def test_the_command_preloads_our_nccl_beside_the_module():
    job = [PACKAGE.parent / "bin/ccl", "run", "--nccl", "-n", "2", sys.executable, "-c", BESIDE_NCCL]
    output = run(job, NCCL_DEBUG="VERSION")
    assert output.count("provided by ccl-rs") == output.count("ranks [2.]") == 2, output


@pytest.mark.parametrize("settings", [{}, {"CCL_ATL_TRANSPORT": "mpi", "CCL_ATL_SHM": 0}], ids=["shm", "mpi"])
@pytest.mark.parametrize(("mpi", "library"), [("openmpi", "libmpi.so.40"), ("mpich", "libmpich.so.12")])
def test_from_mpi4py(mpi, library, settings, tmp_path):
    # mpi4py's wheel knows MPICH only by the name that other distributions than Debian give it.
    (tmp_path / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    settings = settings | {"MPI4PY_LIBMPI": library, "LD_LIBRARY_PATH": tmp_path}
    output = run([*MPIRUN[mpi], sys.executable, "-c", WITH_MPI4PY], **settings)
    assert output.count("[1 0]") == 2, output


class Store(dict):
    set = dict.__setitem__


@pytest.mark.parametrize("way", ["unique_id", "store"])
def test_from_an_id_or_a_store(way):
    place = ccl_rs.unique_id() if way == "unique_id" else Store()

    def body(rank):
        with getattr(ccl_rs.Communicator, f"from_{way}")(place, rank, 2, timeout=120) as comm:
            comm.allreduce(total := np.array([rank + 1]))
        return total[0]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(body, range(2))) == [3, 3]


def test_what_a_store_raises_is_raised():
    class Broken(Store):
        def get(self, key):
            raise ConnectionError(key)

    with pytest.raises(ConnectionError):
        ccl_rs.Communicator.from_store(Broken(), 1, 2)


def test_ranks_meet_at_an_address():
    address = f"127.0.0.1:{free_port()}"

    def join(rank):
        with ccl_rs.Communicator.from_address(address, rank, 2, timeout=120) as comm:
            comm.allreduce(total := np.array([rank + 1]))
        return total[0]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(join, range(2))) == [3, 3]
