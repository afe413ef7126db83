"""Each operation of torch.distributed, blocking and not, on contiguous and strided tensors."""

import time

import ccl_rs
import pytest
import torch
import torch.distributed as dist
from ccl_rs.torch import set_wire
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager
from torch_ranks import on_each_device, on_ranks, same

pytestmark = [on_each_device, pytest.mark.filterwarnings("ignore::FutureWarning")]
SIZE = 3


def values(rank, count=6):
    return torch.arange(count) + 100.0 * (rank + 1)


def blocking(operation, *arguments, **named):
    assert operation(*arguments, **named) is None


def waited(operation, *arguments, **named):
    assert operation(*arguments, async_op=True, **named).wait()


def is_future(work):
    """PyTorch's coalesced functions give one in place of a work."""
    return isinstance(work, torch._C.Future)


def polled(operation, *arguments, **named):
    work = operation(*arguments, async_op=True, **named)
    while not (work.done() if is_future(work) else work.is_completed()):
        time.sleep(0.001)
    if is_future(work):
        # As with NCCL, one on a GPU is done at once, and waiting is what orders the stream.
        work.wait()


def by_future(operation, *arguments, **named):
    work = operation(*arguments, async_op=True, **named)
    (work if is_future(work) else work.get_future()).then(lambda done: done.value()).wait()


def strided(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


@pytest.mark.parametrize("call", [blocking, waited, polled, by_future])
@on_ranks(SIZE)
def test_collectives(rank, device, call):
    every = torch.stack([values(other) for other in range(SIZE)])
    total, own = every.sum(0), slice(2 * rank, 2 * rank + 2)
    for layout in torch.clone, strided:

        def mine(part=slice(None), layout=layout):  # noqa: B008
            return layout(every[rank, part])

        def empty(count, layout=layout):
            return layout(torch.full([count], -1.0))

        call(dist.all_reduce, out := mine())
        same(out, total)
        call(dist.all_reduce_coalesced, outs := [mine(), mine(slice(2))])
        same(outs, [total, total[:2]])
        call(dist.reduce, out := mine(), 1)
        same(out, total if rank == 1 else every[rank])
        call(dist.broadcast, out := mine(), 2)
        same(out, every[2])
        call(dist.all_gather, outs := [empty(6) for _ in every], mine())
        same(outs, list(every))
        call(dist.all_gather, list((out := empty(18)).chunk(SIZE)), mine())
        same(out, every.flatten())
        call(dist.all_gather, outs := [empty(other) for other in range(SIZE)], mine(slice(rank)))
        same(outs, [every[other, :other] for other in range(SIZE)])
        call(
            dist.all_gather_coalesced, outs := [[empty(6), empty(1)] for _ in every], [mine(), mine(slice(1))]
        )
        same(outs, [[row, row[:1]] for row in every])
        call(dist.all_gather_into_tensor, out := empty(18), mine())
        same(out, every.flatten())
        call(dist.all_gather_into_tensor, out := mine(), out[own])
        same(out, torch.cat([every[0, :2], every[1, 2:4], every[2, 4:]]))
        call(dist.reduce_scatter, out := empty(2), [layout(part) for part in mine().chunk(SIZE)])
        same(out, total[own])
        call(dist.reduce_scatter, out := empty(rank + 1), list(mine().split([1, 2, 3])))
        same(out, total.split([1, 2, 3])[rank])
        call(dist.reduce_scatter_tensor, out := empty(2), mine(), ReduceOp.AVG)
        same(out, total[own] / SIZE)
        call(dist.all_to_all_single, out := empty(6), mine())
        same(out, every[:, own].flatten())
        uneven = every.split([1, 2, 3], dim=1)[rank]
        call(dist.all_to_all_single, out := empty(3 * rank + 3), mine(), [rank + 1] * SIZE, [1, 2, 3])
        same(out, uneven.flatten())
        call(dist.all_to_all, outs := [empty(rank + 1) for _ in every], list(mine().split([1, 2, 3])))
        same(outs, list(uneven))
        call(dist.gather, mine(), outs := [empty(6) for _ in every] if rank == 1 else None, 1)
        same(outs, list(every) if rank == 1 else None)
        call(dist.scatter, out := empty(2), list(mine().chunk(SIZE)) if rank == 2 else None, 2)
        same(out, every[2, own])
        call(dist.barrier)


@on_ranks()
def test_only_a_views_own_elements_change(rank, device):
    square = values(rank, 4).view(2, 2)
    dist.broadcast(square[:, 1], 1)
    same(square.flatten(), torch.stack([values(rank)[0], values(1)[1], values(rank)[2], values(1)[3]]))
    row = torch.ones(5)
    dist.all_reduce(row[::2])
    same(row, torch.tensor([2.0, 1, 2, 1, 2]))
    # The ranks may lay the same values out differently.
    square = values(0, 4).view(2, 2)
    dist.all_reduce(square := square.t().contiguous().t() if rank else square)
    same(square.flatten(), 2 * values(0, 4))
    dist.all_reduce(weight := torch.nn.Parameter(torch.ones(3, 2).t()))
    same(weight, torch.full([2, 3], 2.0))
    with torch.inference_mode():
        by_future(dist.all_reduce, row := torch.ones(4)[::2])
    same(row, torch.full([2], 2.0))


@on_ranks(SIZE)
def test_an_input_may_lie_anywhere_in_the_output(rank, device):
    every = torch.stack([values(other) for other in range(SIZE)])
    for start in 0, 1, 4:
        part = slice(start, start + 2)
        dist.all_gather_into_tensor(out := values(rank), out[part])
        same(out, every[:, part].flatten())
        dist.all_gather(list((out := values(rank)).chunk(SIZE)), out[part])
        same(out, every[:, part].flatten())
        dist.reduce_scatter_tensor((whole := values(rank))[part], whole)
        same(whole[part], every.sum(0).chunk(SIZE)[rank])
    parts = list(values(rank).split([1, 2, 3]))
    dist.reduce_scatter(out := parts[2][: rank + 1], parts)
    same(out, every.sum(0).split([1, 2, 3])[rank])
    dist.all_to_all_single(whole := values(rank), whole, [2] * SIZE, [2] * SIZE)
    same(whole, every.chunk(SIZE, dim=1)[rank].flatten())


@on_ranks()
def test_negated_and_conjugated_views(rank, device):
    dist.all_reduce(negated := torch.tensor([1j + rank]).conj().imag)
    assert negated.is_neg() and negated == -2
    mine, parts = torch.tensor([rank + 1j]).conj(), [torch.tensor([0j]).conj() for _ in range(2)]
    dist.group.WORLD.allgather([parts], [mine]).wait()
    assert [part.item() for part in parts] == [-1j, 1 - 1j]
    # Gloo, which ignores the sign bit, has still to be given a copy.
    dist.all_gather(parts := [torch.zeros(1), torch.zeros(1)], negated, dist.new_group(backend="gloo"))
    assert parts == [-2, -2]


@on_ranks()
def test_an_expanded_tensor(rank, device):
    for call in blocking, waited:
        call(dist.all_reduce, wide := values(rank, 2).expand(3, 2))
        same(wide, (values(0, 2) + values(1, 2)).expand(3, 2))
        call(dist.broadcast, wide := values(rank, 1).expand(4), 1)
        same(wide, values(1, 1).expand(4))


@on_ranks()
def test_waiting_for_a_later_operation_is_enough(rank, device):
    later = [lambda: waited(dist.all_reduce, torch.ones(1))]
    # On a GPU a blocking call is on another stream.
    later += [dist.barrier, lambda: dist.all_reduce(torch.ones(1))] if device == "cpu" else []
    for wait in later:
        dist.all_gather(outs := [torch.zeros(6), torch.zeros(6)], values(rank), async_op=True)
        wait()
        same(outs, [values(0), values(1)])


@on_ranks()
def test_types_and_operators(rank, device):
    inputs = torch.tensor([[1, 3, 0, 4, 0], [2, 1, 6, 0, 0]])
    arithmetic = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
    bitwise = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
    average = {"AVG": lambda a, b: (a + b) / 2}
    integers = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]
    floats = [torch.half, torch.bfloat16, torch.float, torch.double, torch.float8_e4m3fn, torch.float8_e5m2]
    cases = [(dtype, inputs.to(dtype), arithmetic | bitwise) for dtype in integers]
    cases += [(dtype, inputs.float(), arithmetic | average) for dtype in floats]
    cases += [
        (dtype, inputs * (1 + 2j), {"SUM": torch.add} | average) for dtype in (torch.cfloat, torch.cdouble)
    ]
    for dtype, exact, operators in cases:
        for name, function in operators.items():
            dist.all_reduce(tensor := exact[rank].to(dtype, copy=True), getattr(ReduceOp, name))
            same(tensor.view(torch.uint8), function(*exact).to(dtype).view(torch.uint8))
    for factor in rank + 0.5, torch.tensor([rank + 0.5]):
        dist.all_reduce(tensor := values(rank), dist._make_nccl_premul_sum(factor))
        same(tensor, 0.5 * values(0) + 1.5 * values(1))
    moved = torch.full([3], rank + 7, dtype=torch.uint8)
    dist.broadcast(moved.view(torch.float8_e4m3fnuz), 1)
    same(moved, torch.full([3], 8, dtype=torch.uint8))
    dist.group.WORLD.allreduce(
        conjugate := torch.tensor([1 + 1j]).conj() if rank else torch.tensor([3j])
    ).wait()
    same(conjugate.resolve_conj(), torch.tensor([1 + 2j]))
    if device == "cpu":
        dist.group.WORLD.allreduce(product := torch.tensor([rank + 2j]), ReduceOp.PRODUCT).wait()
        same(product, torch.tensor([-4 + 2j]))


@pytest.mark.filterwarnings("error")
@on_ranks(SIZE)
def test_sparse(rank, device):
    def dense(rank):
        return torch.eye(4)[rank + 1, :, None] * values(rank, 2) * (rank > 0) + (rank == 2) * torch.eye(4, 2)

    for call in blocking, waited:
        call(dist.all_reduce, tensor := dense(rank).to_sparse(1))
        same(tensor.to_dense(), sum(map(dense, range(SIZE))))


@on_ranks()
def test_objects(rank, device):
    dist.all_gather_object(objects := [None, None], {"rank": "x" * rank})
    assert objects == [{"rank": ""}, {"rank": "x"}]
    dist.broadcast_object_list(objects := [rank, str(rank)], 1)
    assert objects == [1, "1"]
    dist.gather_object(rank, objects := [None, None] if rank == 0 else None)
    assert objects == ([0, 1] if rank == 0 else None)
    dist.scatter_object_list(objects := [None], ["a", "bb"] if rank == 0 else None)
    assert objects == [["a", "bb"][rank]]
    (dist.recv_object_list if rank else dist.send_object_list)(objects, 1 - rank)
    assert objects == ["a"]


@on_ranks(SIZE)
def test_send_and_receive(rank, device):
    if rank == 0:
        assert dist.recv(out := strided(torch.zeros(6)), tag=8) == 2
        same(out, values(2))
        work = dist.irecv(out, 1, tag=7)
        work.get_future().wait()
        same(out, values(1))
    else:
        dist.send(strided(values(rank)), 0, tag=6 + rank)
    for count in 1, 1 << 21:
        out, before, after = torch.zeros(count), (rank - 1) % SIZE, (rank + 1) % SIZE
        batch = [dist.P2POp(dist.isend, values(rank, count), after), dist.P2POp(dist.irecv, out, before)]
        works = dist.batch_isend_irecv(batch)
        assert len(works) == (2 if device == "cpu" else 1)
        for work in works:
            work.wait()
        same(out, values(before, count))


@on_ranks()
def test_coalescing(rank, device):
    for named in {}, {"device": torch.device(device)}:
        with _coalescing_manager(async_ops=True, **named) as manager:
            for tensor in (tensors := [values(rank, 2), values(rank, 5000)]):
                dist.all_reduce(tensor)
        manager.wait()
        same(tensors, [values(0, 2) + values(1, 2), values(0, 5000) + values(1, 5000)])
        with _coalescing_manager(**named):
            for count, out in enumerate(outs := [torch.zeros(2), torch.zeros(4)], 1):
                dist.all_gather_into_tensor(out, values(rank, count))
        same(outs, [torch.cat([values(0, count), values(1, count)]) for count in (1, 2)])
    with _coalescing_manager(device=torch.device(device)):
        for root, tensor in enumerate(tensors := [values(rank), values(rank)]):
            dist.broadcast(tensor, root)
    same(tensors, [values(0), values(1)])


@on_ranks(SIZE)
def test_new_groups(rank, device):
    outer, alone = dist.new_group([0, 2]), dist.new_subgroups(1)[0]
    dist.all_reduce(tensor := values(rank), group=alone)
    if rank != 1:
        dist.broadcast(tensor, 2, outer)
        dist.destroy_process_group(outer)
    same(tensor, values(1 if rank == 1 else 2))


@on_ranks()
def test_a_groups_own_methods(rank, device):
    group = dist.group.WORLD
    same(group.allreduce(values(rank), ReduceOp.MAX).get_future().wait(), [values(1)])
    same(group.allreduce([values(rank)]).get_future().wait(), [values(0) + values(1)])
    same(group.broadcast(values(rank), root=1).get_future().wait(), [values(1)])
    same(group.allgather([values(9), values(9)], values(rank)).get_future().wait(), [values(0), values(1)])
    before = group._get_sequence_number_for_group()
    assert group.barrier().wait() and group._get_sequence_number_for_group() == before + 1
    assert dist.get_backend() == "ccl"


@on_ranks()
def test_several_tensors_from_each_rank(rank, device):
    group, every = dist.group.WORLD, [values(other) for other in range(4)]

    def mine():
        return [values(2 * rank), strided(values(2 * rank + 1))]

    for op, expected in (ReduceOp.SUM, sum(every)), (ReduceOp.MIN, every[0]):
        group.allreduce(tensors := mine(), op).wait()
        same(tensors, [expected, expected])
    options = dist.BroadcastOptions()
    options.rootRank = options.rootTensor = 1
    group.broadcast(tensors := mine(), options).wait()
    same(tensors, [every[3], every[3]])
    group.allgather(outs := [[torch.zeros(6) for _ in every] for _ in range(2)], mine()).wait()
    same(outs, [every, every])


@on_ranks()
def test_coalesced_tensors_that_share_elements(rank, device):
    for count in 6, 1 << 16:
        tensor = values(rank, count)
        dist.all_reduce_coalesced([tensor, tensor[2:], tensor])
        same(tensor, values(0, count) + values(1, count))


@on_ranks()
def test_functional_collectives(rank, device):
    from torch.distributed import _functional_collectives as functional

    group, mine, total = dist.group.WORLD, values(rank), values(0) + values(1)
    same(functional.all_reduce(mine, "avg", group) + 0, total / 2)
    same(functional.all_gather_tensor(mine, 0, group) + 0, torch.cat([values(0), values(1)]))
    same(functional.reduce_scatter_tensor(mine, "sum", 0, group) + 0, total.chunk(2)[rank])
    same(functional.broadcast(mine, 1, group) + 0, values(1))
    exchanged = functional.all_to_all_single(mine, None, None, group)
    same(exchanged + 0, torch.cat([values(other).chunk(2)[rank] for other in range(2)]))
    same([part + 0 for part in functional.all_reduce_coalesced([mine, mine], "sum", group)], [total, total])
    dist.all_reduce(pending := functional.all_reduce(mine, "sum", group))
    same(pending + 0, 2 * total)


@on_ranks()
def test_calls_show_in_the_profiler(rank, device):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        dist.all_reduce(values(rank))
        waited(dist.broadcast, values(rank, 2), 0)
    events = [(event.name, event.input_shapes) for event in profile.events() if event.name.startswith("ccl:")]
    assert events == [("ccl:all_reduce", [[6]]), ("ccl:broadcast", [[2]])]


@on_ranks()
def test_the_package_takes_tensors_too(rank, device):
    with ccl_rs.Communicator.from_store(dist.distributed_c10d._get_default_store(), rank, 2) as comm:
        for dtype in torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2:
            comm.allreduce(tensor := torch.full([3], rank + 1.0).to(dtype))
            same(tensor.float(), torch.full([3], 3.0))


@on_ranks(CCL_ATL_SHM="0", CCL_ATL_TRANSPORT="tcp")
def test_each_group_has_its_own_wire_format(rank, device):
    narrow, fine = dist.new_group(), 1 + 2**-12
    set_wire("int8", narrow)
    for group, mean in [(narrow, 1.0), (None, fine)]:
        dist.all_reduce(values := torch.full([5000], fine), dist.ReduceOp.AVG, group)
        same(values, torch.full([5000], mean))
    with pytest.raises(RuntimeError, match="wire is bf16 on rank 0 but exact on rank 1"):
        set_wire(["bf16", "exact"][rank], narrow)
