"""The kinds of array that calls take, and those that they refuse."""

import array
import ctypes

import ccl_rs
import numpy as np
import pytest
from numpy.testing import assert_array_equal


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OnlyOldDlpack(OnlyDlpack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda: inner.__dlpack__()


class OnlyInterface:
    def __init__(self, inner):
        self.__array_interface__ = inner.__array_interface__


def read_only(inner):
    inner.flags.writeable = False
    return inner


@pytest.mark.parametrize("wrap", [OnlyDlpack, OnlyOldDlpack, OnlyInterface, memoryview])
@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.uint8, np.complex64, np.bool_])
def test_the_arrays_own_memory_is_written(wrap, dtype):
    def body(comm):
        whole = np.ones((4, 1, 3), dtype)
        comm.allreduce(wrap(whole[1:3]))
        assert_array_equal(whole[:, 0, 0], np.array([1, 2, 2, 1]).astype(dtype))

    ccl_rs.local(2, body)


def test_the_standard_librarys_buffers_scalars_and_empty_arrays():
    def body(comm):
        text, doubles, ints, scalar = (
            bytearray(4),
            array.array("d", [1.5]),
            (ctypes.c_int * 2)(1, 2),
            np.array(3),
        )
        comm.allgather(b"ab" if comm.rank == 0 else b"cd", out=text)
        for buffer in doubles, ints, scalar, np.empty((0, 3)):
            comm.allreduce(buffer)
        assert (text, doubles[0], ints[:], scalar) == (b"abcd", 3, [2, 4], 6)

    ccl_rs.local(2, body)


REFUSED = {
    "buffer is read-only": lambda comm: comm.allreduce(read_only(np.ones(2))),
    "output is read-only": lambda comm: comm.allreduce(np.ones(2), out=OnlyDlpack(read_only(np.ones(2)))),
    "read-only": lambda comm: comm.allreduce(OnlyInterface(read_only(np.ones(2)))),
    "not C-contiguous": lambda comm: comm.allreduce(np.ones(4)[::2]),
    "the array is not C-": lambda comm: comm.allreduce(OnlyDlpack(np.ones((2, 3)).T)),
    "type object is not supported": lambda comm: comm.broadcast(np.array([None])),
    "type float128 is not supported": lambda comm: comm.allreduce(np.ones(2, np.longdouble)),
    "big-endian": lambda comm: comm.allreduce(np.ones(2, ">f4")),
    "a list is not an array": lambda comm: comm.allreduce([1, 2]),
    "the array is None": lambda comm: comm.allreduce(None),
    "input is float64, but the output is int64": lambda comm: comm.allreduce(np.ones(2), out=np.ones(2, int)),
    "output has 3 elements, but 4 are needed": lambda comm: comm.allgather(np.ones(2), out=np.ones(3)),
    "2 ranks cannot share evenly": lambda comm: comm.alltoall(np.ones(3)),
    "root is 2": lambda comm: comm.broadcast(np.ones(1), 2),
    "-1 is not a rank": lambda comm: comm.broadcast(np.ones(1), -1),
    "unknown operator": lambda comm: comm.allreduce(np.ones(1), "total"),
    "max is not defined for complex128": lambda comm: comm.allreduce(np.ones(1, complex), "max"),
    "xor": lambda comm: comm.start.allreduce(np.ones(1), "xor"),
    "overlap": lambda comm: comm.allreduce((both := np.ones(3))[:2], out=both[1:]),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_refused_call_counts_and_leaves_the_communicator_working(words):
    def body(comm):
        with pytest.raises(ccl_rs.InvalidArgumentError, match=words):
            REFUSED[words](comm)
        comm.allreduce(total := np.ones(1))
        assert (total[0], comm.completed_calls) == (2, 2)

    ccl_rs.local(2, body)


def test_a_call_that_one_rank_refuses_does_not_pair_with_its_next():
    def body(comm):
        if comm.rank == 0:
            with pytest.raises(ValueError):
                comm.allreduce(read_only(np.ones(1)))
        with pytest.raises(ccl_rs.MismatchError):
            comm.allreduce(np.ones(1))

    ccl_rs.local(2, body)


def test_a_group_with_a_bad_call_starts_none():
    def body(comm):
        first = np.ones(1)
        for bad in "xor", "total":
            with pytest.raises(ccl_rs.InvalidArgumentError), comm.group() as group:
                group.allreduce(first)
                group.allreduce(np.ones(1), bad)
        with pytest.raises(ccl_rs.InvalidArgumentError, match="unknown operator"), comm.group() as group:
            group.allreduce(first)
            with pytest.raises(ccl_rs.InvalidArgumentError):
                group.allreduce(np.ones(1), "total")
        comm.barrier()
        assert (first[0], comm.completed_calls) == (1, 7)

    ccl_rs.local(2, body)
