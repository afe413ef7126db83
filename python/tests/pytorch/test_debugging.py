"""PyTorch's means of debugging see our calls."""

import json
import pickle

import pytest
import torch
import torch.distributed as dist
from ranks import forked
from torch._C import _distributed_c10d as native
from torch_ranks import on_ranks, recorded, store


@on_ranks(3)
def test_the_flight_recorder_shows_a_call_that_hangs(rank):
    group = dist.new_group([0, 2], group_desc='the "pair"')
    dist.all_gather_into_tensor(torch.ones(3, 2), torch.ones(1, 2))
    if rank == 0:
        dist.send(torch.ones(1), 1)
        work = dist.all_reduce(torch.ones(5, dtype=torch.int64), group=group, async_op=True)
        gathered, sent, hanging = recorded()
        assert (gathered["profiling_name"], gathered["state"]) == ("ccl:all_gather", "completed")
        assert (gathered["input_sizes"], gathered["output_sizes"]) == ([[1, 2]], [[3, 2]])
        assert sent["profiling_name"] == "ccl:send 0->1" and sent["is_p2p"]
        assert hanging["process_group"] == (group.group_name, 'the "pair"') and not hanging["retired"]
        assert hanging["input_dtypes"] == ["Long"] and recorded(onlyActive=True) == [hanging]
        assert json.loads(native._dump_fr_trace_json())["pg_config"][group.group_name]["ranks"] == "[0, 2]"
        store().set("seen", "")
        work.wait()
        assert recorded(onlyActive=True) == []
    elif rank == 1:
        dist.recv(torch.ones(1), 0)
    else:
        store().wait(["seen"])
        dist.all_reduce(torch.ones(5, dtype=torch.int64), group=group)


@on_ranks(TORCH_FR_BUFFER_SIZE=4)
def test_its_size_and_pytorchs_own_recorder(rank):
    for count in range(10):
        dist.all_reduce(torch.ones(count), async_op=True).wait()
    assert [entry["input_sizes"] for entry in recorded()] == [[[count]] for count in range(6, 10)]
    if hasattr(native, "FlightRecorderHook"):
        last = recorded(backend="ccl")[-1]
        assert last["state"] == "completed" and __file__ in [frame["filename"] for frame in last["frames"]]


@on_ranks()
def test_entries_have_the_fields_of_gloos(rank):
    dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
    for trace in pickle.loads(native._dump_fr_trace()), json.loads(native._dump_fr_trace_json()):
        ours, theirs = trace["entries"]
        assert theirs["profiling_name"] == "gloo:all_reduce" and ours.keys() == theirs.keys()


def test_the_detailed_debug_level_compares_shapes():
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("ccl")
        dist.all_reduce(total := torch.ones(2, 3))
        assert (total == 2).all()
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(total.t().contiguous() if rank else total)

    forked(body)
