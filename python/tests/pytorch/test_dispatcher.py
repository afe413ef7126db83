"""Calls go through PyTorch's dispatcher, and `torch.ops.ccl.all_reduce_` can be traced."""

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch._functorch.aot_autograd import aot_function
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch_ranks import calls_made, on_each_device, on_ranks, same


def through_dist(tensor):
    dist.all_reduce(tensor := tensor * 2)
    return tensor + 1


def through_the_operator(tensor):
    return torch.ops.ccl.all_reduce_(tensor * 2) + 1


on_each_function = pytest.mark.parametrize("function", [through_dist, through_the_operator])


@on_each_function
@on_ranks()
def test_a_traced_function_keeps_its_call(rank, function):
    mine, expected = torch.full([3], rank + 1.0), torch.full([3], 7.0)
    same(make_fx(function)(torch.zeros(3))(mine), expected)
    same(torch.compile(function, backend="aot_eager", fullgraph=True)(mine), expected)


@on_ranks()
def test_a_call_is_counted(rank):
    with CommDebugMode() as mode:
        through_dist(torch.ones(1))
        dist.all_gather_into_tensor(torch.ones(4)[::2], torch.ones(1))
    assert mode.get_total_counts() == 2


@on_each_function
@on_ranks()
def test_fake_and_meta_tensors_make_no_call(rank, function):
    before = calls_made()
    assert function(torch.ones(3, device="meta")).shape == (3,)
    with FakeTensorMode():
        assert function(torch.ones(3)).shape == (3,)
    assert calls_made() == before


@on_each_device
@on_ranks(3)
def test_the_operator(rank, device):
    pair = dist.new_group([0, 2])
    with torch.inference_mode():
        tensor = torch.full([4], rank + 1, dtype=torch.bfloat16)
        assert torch.ops.ccl.all_reduce_(tensor) is tensor
        same(tensor, torch.full_like(tensor, 6))
        if rank != 1:
            torch.ops.ccl.all_reduce_(tensor[::2], pair.group_name)
            assert tensor.tolist() == [12, 6, 12, 6]


@on_ranks()
def test_the_operator_changes_the_input_of_a_compiled_function(rank):
    compiled = aot_function(lambda tensor: torch.ops.ccl.all_reduce_(tensor).sum(), lambda graph, _: graph)
    assert compiled(tensor := torch.ones(2)) == 4
    same(tensor, torch.full([2], 2.0))


@on_ranks(backend="gloo")
def test_the_operator_on_another_backend(rank):
    same(through_the_operator(torch.ones(1)), torch.tensor([5.0]))
    dist.new_group(backend="ccl")
    same(through_the_operator(torch.ones(1)), torch.tensor([5.0]))
