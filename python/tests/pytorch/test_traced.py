"""A PyTorch job's groups make one trace."""

import sys
import time

import ccl_rs
import torch
import torch.distributed as dist
from ranks import forked, run


def test_the_slow_rank_of_a_subgroup_is_named_by_its_global_rank(tmp_path):
    def body(rank):
        dist.init_process_group("ccl")
        group = dist.new_group([1, 2])
        for _ in range(12 if rank > 0 else 0):
            with ccl_rs.trace_range("step"):
                time.sleep(0.1 if rank == 2 else 0)
                dist.all_reduce(torch.ones(8), group=group)
        dist.barrier()

    forked(body, 3, CCL_TRACE=tmp_path)
    summary = run([sys.executable, "-m", "ccl_rs", "trace", tmp_path])
    assert "Verdict: rank 2 came last" in summary and "step" in summary and "warning" not in summary, summary
