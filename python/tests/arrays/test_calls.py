"""Every call and operator, on NumPy arrays, with threads as ranks."""

import gc
import threading
import weakref

import ccl_rs
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

SIZE = 3


def values(rank, count=6, dtype=np.int32):
    return (np.arange(count) + 100 * (rank + 1)).astype(dtype)


def poison(count):
    return np.full(count, -1, np.int32)


def blocking(comm, name, *arguments, **named):
    getattr(comm, name)(*arguments, **named)


def started(comm, name, *arguments, **named):
    getattr(comm.start, name)(*arguments, **named).wait()


def polled(comm, name, *arguments, **named):
    request = getattr(comm.start, name)(*arguments, **named)
    while not request.test():
        pass


def grouped(comm, name, *arguments, **named):
    with comm.group() as group:
        group.barrier()
        getattr(group, name)(*arguments, **named)


forms = pytest.mark.parametrize("call", [blocking, started, polled, grouped])
ALL = np.stack([values(rank) for rank in range(SIZE)])
TOTAL = ALL.sum(axis=0)


@forms
def test_out_of_place(call):
    def body(comm):
        rank, own = comm.rank, slice(2 * comm.rank, 2 * comm.rank + 2)

        def check(name, expected, *arguments, array=ALL[rank]):
            out = poison(0 if expected is None else np.size(expected))
            call(comm, name, array, *arguments, out=out)
            if expected is not None:
                assert_array_equal(out, np.ravel(expected), name)

        check("allreduce", TOTAL)
        check("reduce", ALL[-1] if rank == 1 else None, "max", 1)
        check("broadcast", ALL[2], 2, array=ALL[2] if rank == 2 else None)
        check("allgather", ALL)
        check("allgatherv", np.r_[ALL[1, :1], ALL[2, :2]], [0, 1, 2], array=ALL[rank, :rank])
        check("reduce_scatter", TOTAL[own])
        check("alltoall", ALL[:, own])
        first = [0, 1, 3][rank]
        check("alltoallv", ALL[:, first : first + rank + 1], [1, 2, 3], [rank + 1] * SIZE)
        check("gather", ALL if rank == 1 else None, 1)
        check("scatter", ALL[1, own], 1, array=ALL[1] if rank == 1 else None)

    ccl_rs.local(SIZE, body)
    assert_array_equal(ALL[1], values(1))


@forms
def test_in_place(call):
    def body(comm):
        rank, own = comm.rank, slice(2 * comm.rank, 2 * comm.rank + 2)

        def result(name, *arguments, array=ALL[rank]):
            array = array.copy()
            call(comm, name, array, *arguments)
            return array

        assert_array_equal(result("allreduce"), TOTAL)
        assert_array_equal(result("reduce", "sum", 2), TOTAL if rank == 2 else ALL[rank])
        assert_array_equal(result("broadcast", 1), ALL[1])
        assert_array_equal(result("allgather"), np.r_[ALL[0, :2], ALL[1, 2:4], ALL[2, 4:]])
        assert_array_equal(result("allgatherv", [1, 0, 5]), np.r_[ALL[0, :1], ALL[2, 1:]])
        assert_array_equal(result("reduce_scatter")[own], TOTAL[own])
        assert_array_equal(result("alltoall"), ALL[:, own].ravel())
        part = ALL[rank] if rank == 0 else ALL[rank, :2]
        assert_array_equal(result("gather", array=part), ALL[:, :2].ravel() if rank == 0 else part)
        assert_array_equal(result("scatter", array=part)[:2], ALL[0, own])

    ccl_rs.local(SIZE, body)


INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64, np.longlong]
FLOATS = [
    np.float16,
    np.float32,
    np.float64,
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
]
ARITHMETIC = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
CASES = [(dtype, ARITHMETIC | BITWISE) for dtype in [*INTEGERS, np.bool_]]
CASES += [(dtype, ARITHMETIC | {"avg": lambda a, b: (a + b) / 2}) for dtype in FLOATS]
CASES += [(dtype, {"sum": np.add, "prod": np.multiply}) for dtype in (np.complex64, np.complex128)]


@pytest.mark.parametrize(("dtype", "operators"), CASES)
def test_types_and_operators(dtype, operators):
    inputs = np.array([[1, 3, 0, 4, 0], [2, 1, 6, 0, 0]]) * (1 + 2j if np.dtype(dtype).kind == "c" else 1)
    inputs = inputs.astype(dtype)

    def body(comm):
        for name, function in operators.items():
            array = inputs[comm.rank].copy()
            comm.allreduce(array, name)
            assert array.tobytes() == function(*inputs).astype(dtype).tobytes(), name

    ccl_rs.local(2, body)


def test_complex_parts_are_counted_in_elements():
    def body(comm):
        out = np.zeros(3, np.complex64)
        comm.allgatherv(np.full(comm.rank + 1, comm.rank + 1j, np.complex64), [1, 2], out=out)
        assert_array_equal(out, [1j, 1 + 1j, 1 + 1j])

    ccl_rs.local(2, body)


@forms
def test_factors_and_functions(call):
    def body(comm):
        array = values(comm.rank, 100_000, np.float64)
        call(comm, "allreduce", array, ccl_rs.PreMulSum(comm.rank + 0.5))
        assert_array_equal(array, 0.5 * values(0, 100_000) + 1.5 * values(1, 100_000))
        array = values(comm.rank, 100_000, np.float64)
        call(comm, "allreduce", array, np.hypot)
        assert_array_equal(array, np.hypot(values(0, 100_000), values(1, 100_000)))

    ccl_rs.local(2, body)


def test_send_and_receive():
    def body(comm):
        array = poison(6)
        if comm.rank == 0:
            assert comm.recv(array, tag=8) == 2
            assert_array_equal(array, ALL[2])
            assert comm.start.recv(array, 1, tag=7).wait() == 1
            assert_array_equal(array, ALL[1])
        else:
            comm.send(ALL[comm.rank], 0, tag=6 + comm.rank)
        large = poison(1 << 20)
        with comm.group() as group:
            group.send(values(comm.rank, 1 << 20), (comm.rank + 1) % SIZE)
            group.recv(large, (comm.rank - 1) % SIZE)
        assert_array_equal(large, values((comm.rank - 1) % SIZE, 1 << 20))

    ccl_rs.local(SIZE, body)


def test_split_and_duplicate():
    def body(comm):
        part = comm.split(None if comm.rank == 1 else 7, key=-comm.rank)
        with comm.duplicate() as copy:
            assert (copy.rank, copy.size) == (comm.rank, SIZE)
        if part is None:
            return None
        out = poison(2)
        part.allgather(np.array([comm.rank], np.int32), out=out)
        return out.tolist()

    assert ccl_rs.local(SIZE, body) == [[2, 0], None, [2, 0]]


def test_a_dropped_request_keeps_its_array_until_it_ends():
    has_dropped = threading.Event()

    def body(comm):
        array = values(comm.rank)
        if comm.rank == 1:
            has_dropped.wait()
            comm.allreduce(array)
            assert_array_equal(array, ALL[0] + ALL[1])
        else:
            alive = weakref.ref(array)
            comm.start.allreduce(array)
            del array
            gc.collect()
            has_dropped.set() if alive() is not None else comm.abort()
        comm.barrier()
        comm.start.barrier().wait()
        assert comm.rank == 1 or alive() is None

    ccl_rs.local(2, body)


def test_a_narrow_wire_rounds_sums_between_hosts():
    def body(comm):
        means = []
        for wire in [" BF16", "exact"]:
            comm.set_wire(wire)
            comm.allreduce(values := np.full(5000, 1 + 2**-12, np.float32), op="avg")
            means.append(set(values.tolist()))
        with pytest.raises(ccl_rs.Error, match="must be exact, bf16 or int8"):
            comm.set_wire("int4")
        return means

    apart = {"CCL_ATL_SHM": 0, "CCL_ATL_TRANSPORT": "tcp"}
    assert ccl_rs.local(2, body, settings=apart) == [[{1.0}, {1 + 2**-12}]] * 2
