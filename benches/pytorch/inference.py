"""Times `torch.ops.ccl.all_reduce_` on two ranks, in turns with DeepSpeed's own allreduce."""

import argparse
import contextlib
import functools
import io
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
from jobs import RANKS, in_turns, on_ranks, pin, print_heading, print_row

SIZES = {
    f"{1 << power % 10} {'KM'[power // 10 - 1]}iB": 1 << power for power in (13, 15, 17, 19, 20, 22, 24, 25)
}
TURNS = 15


def deepspeeds_kernel(dtype: torch.dtype) -> Callable[[torch.Tensor], object]:
    from deepspeed.comm.torch import build_shm_op

    with contextlib.redirect_stdout(io.StringIO()):
        kernels = build_shm_op()
    if kernels.vector_kernel_level() < (1 if dtype == torch.float32 else 2):
        raise RuntimeError("DeepSpeed's kernel needs AVX-512 for bfloat16, and AVX2 for --dtype float32")
    kernels.initialize(RANKS, dist.get_rank())
    return torch.ops.deepspeed.inference_all_reduce_


def measure(peer: str, dtype: torch.dtype, share: float) -> None:
    dist.init_process_group("ccl")
    functions = [
        torch.ops.ccl.all_reduce_,
        deepspeeds_kernel(dtype) if peer == "deepspeed" else dist.all_reduce,
    ]
    pin()
    ratios = []
    if speaks := dist.get_rank() == 0:
        print_heading("size", "ours (µs)", peer, f"{peer} / ours")
    for name, size in SIZES.items():
        tensor = torch.empty(size // dtype.itemsize, dtype=dtype)
        for function in functions:
            function(tensor.fill_(dist.get_rank() + 1))
            if not tensor.min() == tensor.max() == 3:
                raise RuntimeError(f"{function} gave a wrong sum of {name}")
        actions = [functools.partial(function, tensor.zero_()) for function in functions]
        calls, turns = max(1, int(share * min(200, (128 << 20) // size))), max(1, int(share * TURNS))
        ours, theirs = in_turns(actions, calls, turns, dist.barrier)
        ratios.append(theirs / ours)
        if speaks:
            print_row(name, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ratios[-1]:.2f}")
    if speaks:
        print(
            f"\ngeometric mean: {statistics.geometric_mean(ratios):.2f}; least: {min(ratios):.2f}", flush=True
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", default="deepspeed", choices=["deepspeed", "dist"], help="dist is dist.all_reduce"
    )
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of calls")
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.dtype)
    on_ranks(lambda: measure(arguments.peer, dtype, arguments.share), LOCAL_SIZE=str(RANKS))
