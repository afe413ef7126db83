"""pyopencl arrays: on their own queue, after their events, and before whatever waits for them."""

import time

import ccl_rs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import forked

COUNT = 1000


def on_ranks(test):
    def body(_):
        import pyopencl as cl
        import pyopencl.array

        pocl = next(platform for platform in cl.get_platforms() if "Portable" in platform.name)
        context = cl.Context(pocl.get_devices()[:1])
        with ccl_rs.init() as comm:
            test(cl, cl.CommandQueue(context), comm)

    return lambda: forked(body)


@on_ranks
def test_calls_on_arrays_and_their_slices(cl, queue, comm):
    array = cl.array.to_device(queue, np.arange(6, dtype=np.int32) + 10 * comm.rank)
    comm.allreduce(array[1:3])
    assert_array_equal(array.get()[:4], [10 * comm.rank, 12, 14, 3 + 10 * comm.rank])
    out = cl.array.to_device(queue, np.full(5, -1, np.int32))
    comm.start.allgather(array[4:], out=out[1:])
    assert_array_equal(out.get(), [-1, 4, 5, 14, 15])
    with comm.group() as group:
        group.recv(out[:1], 1 - comm.rank)
        group.send(array[5:], 1 - comm.rank)
    assert out.get()[0] == 15 - 10 * comm.rank
    comm.allreduce(cl.array.empty(queue, 0, np.int32))
    read_only = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, 4)
    refused = {
        "read-only": cl.array.Array(queue, 1, np.int32, data=read_only),
        "no queue": out.with_queue(None),
    }
    for words, bad in (refused | {"contiguous": array[::2]}).items():
        with pytest.raises(ccl_rs.InvalidArgumentError, match=words):
            comm.allreduce(bad)


@on_ranks
def test_events_are_honoured_both_ways(cl, queue, comm):
    array = cl.array.to_device(queue, np.zeros(COUNT, np.int32))
    comm.allreduce(array)
    writer, reader, held = (
        cl.CommandQueue(queue.context),
        cl.CommandQueue(queue.context),
        cl.UserEvent(queue.context),
    )
    values = np.full(COUNT, comm.rank + 1, np.int32)
    array.add_event(cl.enqueue_copy(writer, array.data, values, wait_for=[held], is_blocking=False))
    request = comm.start.allreduce(array)
    result, has_read = array.get_async(reader)
    time.sleep(0.3)
    assert not request.test()
    held.set_status(cl.command_execution_status.COMPLETE)
    has_read.wait()
    assert_array_equal(result, np.full(COUNT, 3))
