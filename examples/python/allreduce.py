"""Averages a NumPy array over the ranks: `ccl run -n 3 python allreduce.py`."""

import ccl_rs
import numpy as np

with ccl_rs.init() as comm:
    gradients = np.full(4, comm.rank + 1, np.float32)
    comm.allreduce(gradients, "avg")
    print(f"rank {comm.rank} of {comm.size}: {gradients}\n", end="")
