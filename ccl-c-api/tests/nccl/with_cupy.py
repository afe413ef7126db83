"""A rank of a job on CuPy's bindings of NCCL. The id travels through a file in the current folder."""

import os
import pickle
import time
from pathlib import Path

import cupy
import numpy as np
from cupy.cuda import nccl

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
COUNT, FLOAT, SUM = 100_003, nccl.NCCL_FLOAT32, nccl.NCCL_SUM
cupy.cuda.Device(RANK % cupy.cuda.runtime.getDeviceCount()).use()

path = Path("id")
if RANK == 0:
    Path("new").write_bytes(pickle.dumps(nccl.get_unique_id()))
    Path("new").rename(path)
while not path.exists():
    time.sleep(0.01)
comm = nccl.NcclCommunicator(SIZE, pickle.loads(path.read_bytes()), RANK)
assert (comm.rank_id(), comm.size()) == (RANK, SIZE)

inputs = np.random.default_rng(0).integers(1000, size=(SIZE, SIZE, COUNT)).astype(np.float32)
own, output = cupy.asarray(inputs[RANK]), cupy.asarray(inputs[RANK])
source, target, stream = own.data.ptr, output.data.ptr, cupy.cuda.Stream.null.ptr

comm.allReduce(source, target, own.size, FLOAT, SUM, stream)
np.testing.assert_array_equal(output.get(), inputs.sum(0))
comm.broadcast(source, target, own.size, FLOAT, 1, stream)
np.testing.assert_array_equal(output.get(), inputs[1])
comm.reduce(source, target, own.size, FLOAT, nccl.NCCL_MAX, 0, stream)
np.testing.assert_array_equal(output.get(), inputs.max(0) if RANK == 0 else inputs[1])
comm.allGather(source, target, COUNT, FLOAT, stream)
np.testing.assert_array_equal(output.get(), inputs[:, 0])
comm.reduceScatter(source, target, COUNT, FLOAT, SUM, stream)
np.testing.assert_array_equal(output.get()[0], inputs.sum(0)[RANK])
nccl.groupStart()
comm.recv(target, own.size, FLOAT, (RANK - 1) % SIZE, stream)
comm.send(source, own.size, FLOAT, (RANK + 1) % SIZE, stream)
nccl.groupEnd()
np.testing.assert_array_equal(output.get(), inputs[RANK - 1])
comm.check_async_error()
comm.destroy()
