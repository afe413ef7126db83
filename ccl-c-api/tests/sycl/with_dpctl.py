"""Two ranks in one Python process, whose SYCL runtime is loaded after libccl, and not globally."""

import ctypes
import importlib
from array import array

FLOAT32, SUM = 7, 0

ccl = ctypes.CDLL("libccl.so.2")
comms = (ctypes.c_void_p * 2)()
assert ccl.onecclCommInitAll(comms, 2, None) == 0

dpctl = importlib.import_module("dpctl")
usm = importlib.import_module("dpctl.memory")
queues = [dpctl.SyclQueue(device, property="in_order") for device in dpctl.get_devices()[:2]]
buffers = [usm.MemoryUSMDevice(8, queue=queue) for queue in queues]
for buffer, values in zip(buffers, ([1, 2], [10, 20]), strict=True):
    buffer.copy_from_host(array("f", values).tobytes())

assert ccl.onecclGroupStart() == 0
for comm, queue, buffer in zip(comms, queues, buffers, strict=True):
    data, stream = ctypes.c_void_p(buffer._pointer), ctypes.c_void_p(queue.addressof_ref())
    count = ctypes.c_size_t(2)
    assert ccl.onecclAllReduce(data, data, count, FLOAT32, SUM, ctypes.c_void_p(comm), stream) == 0
assert ccl.onecclGroupEnd() == 0

for buffer in buffers:
    print(array("f", bytes(buffer.copy_to_host())).tolist())
