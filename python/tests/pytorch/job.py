"""A job that never names our package. Its last rank dies in the first attempt if it is told to."""

import os
import sys

import torch
import torch.distributed as dist


def main(rank=-1, size=-1, place=None):
    dist.init_process_group(sys.argv[1], place, rank=rank, world_size=size)
    dist.all_reduce(total := torch.tensor([dist.get_rank() + 1]))
    dist.barrier(dist.new_group())
    if "die" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
        os._exit(9)
    # The job ends with a call that nobody waits for, and without destroying its groups.
    dist.barrier()
    dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future()
    backend = dist.group.WORLD._get_backend(total.device).name()
    print(f"{backend} as {dist.get_backend()} gave {total.item()}\n", end="", flush=True)


if __name__ == "__main__":
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(main, (2, f"file://{sys.argv[-1]}"), nprocs=2)
    else:
        main()
