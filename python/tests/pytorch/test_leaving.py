"""A rank leaves in good order, whatever is open: by a destroy, an exception, an exit or a signal."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import ccl_rs
import pytest
import torch
import torch.distributed as dist
from ranks import run, torchrun
from torch_ranks import on_ranks, store


def test_an_exit_with_unmatched_sends_and_a_handler_that_runs_after_ours():
    output = run([*torchrun(), Path(__file__).with_name("exiting.py")])
    assert output.count("the handler's sum is 2") == 2 and "Traceback" not in output, output


@on_ranks(3)
def test_a_destroy_with_unmatched_sends(rank):
    dist.isend(torch.ones(8 << 20), (rank + 1) % 3)
    dist.destroy_process_group()


@on_ranks()
def test_a_destroy_waits_for_a_collective_that_a_late_rank_needs(rank):
    group, tensor = dist.new_group(), torch.ones(1 << 20)
    if rank == 0:
        dist.all_reduce(tensor, group=group, async_op=True)
        dist.destroy_process_group(group)
        with pytest.raises(ccl_rs.Error, match="has been destroyed"):
            group.allreduce([tensor])
    else:
        # Longer than a rank waits for what may never be answered.
        time.sleep(2.5)
        dist.all_reduce(tensor, group=group)
    assert (tensor == 2).all()


@on_ranks()
def test_a_rank_raises_and_destroys_the_group_with_a_call_open(rank):
    if rank == 0:
        with pytest.raises(ZeroDivisionError):
            try:
                dist.all_reduce(torch.ones(1), async_op=True)
                raise ZeroDivisionError
            finally:
                dist.destroy_process_group()
    else:
        with pytest.raises(ccl_rs.Error, match="rank 0") as raised:
            dist.recv(torch.ones(1), 0)
        assert raised.value.kind in ("aborted", "rank_lost")


def signal_during_a_call(number):
    """Signals this process once its next operation has begun, and then lets the other rank come."""
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    before, own_store = backend._get_sequence_number_for_group(), store()

    def send():
        while backend._get_sequence_number_for_group() == before:
            time.sleep(0.01)
        os.kill(os.getpid(), number)
        time.sleep(0.2)
        own_store.set("signalled", "")

    threading.Thread(target=send, daemon=True).start()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@on_ranks()
def test_a_handler_uses_and_destroys_the_group_after_a_signal_during_a_call(rank, number):
    def save_and_leave(*_):
        dist.all_reduce(total := torch.ones(2))
        dist.destroy_process_group()
        sys.exit(int(total.sum()))

    if rank == 0:
        signal.signal(number, save_and_leave)
        signal_during_a_call(number)
    else:
        store().wait(["signalled"])
    with pytest.raises(SystemExit, match="4"):
        dist.all_reduce(torch.ones(1))
        assert rank == 1
        save_and_leave()


@on_ranks()
def test_ctrl_c_ends_a_wait(rank):
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_during_a_call(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1))
    else:
        with pytest.raises(ccl_rs.AbortedError, match="rank 0 .* was interrupted"):
            dist.recv(torch.ones(1), 0)
