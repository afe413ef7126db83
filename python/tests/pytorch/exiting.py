"""A job that exits with a large send unmatched. Its handler is the oldest, and so runs last."""

import atexit


@atexit.register
def last_of_all():
    dist.barrier()
    (total,) = dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    print(f"the handler's sum is {int(total)}\n", end="", flush=True)


import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

dist.init_process_group("ccl")
dist.isend(torch.ones(8 << 20), 1 - dist.get_rank())
dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda done: done.value())
