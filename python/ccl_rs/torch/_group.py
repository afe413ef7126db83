"""The operations of a process group, under the names of every supported version of PyTorch."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from .. import _calls as calls
from .._errors import RankTimeoutError, invalid
from .._native import Span
from . import _sparse, _tensors
from ._launch import Launch, Tensors
from ._life import Group
from ._operation import operation
from ._tensors import operator
from ._work import Work

TAG_BITS = 2**64 - 1


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise invalid(f"a call takes one tensor or list from each rank, not {len(items)}")
    return items[0]


def _counts(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _like(part: Tensor, tensors: Tensors) -> Tensors:
    if any(count != part.numel() for count in _counts(tensors)):
        raise invalid(f"the list's tensors have {_counts(tensors)} elements, but each needs {part.numel()}")
    return tensors


def _row_counts(tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    length = len(tensor) if tensor.dim() > 0 else 1
    if not rows and length % size != 0:
        raise invalid(f"the tensor has {length} rows, which {size} ranks cannot share evenly")
    return [count * tensor.shape[1:].numel() for count in rows or [length // size] * size]


class ProcessGroupCCL(Group):
    """What `init_process_group("ccl")` and `new_group` give."""

    def allreduce(self, tensors: Any, *rest: Any, **named: Any) -> Work:
        # Programs make this call most, and the general way would cost more than the call itself.
        if len(rest) == 1 and type(opts := rest[0]) is dist.AllreduceOptions and not opts.asyncOp:
            tensor = tensors[0]
            if (
                len(tensors) == 1
                and tensor.is_cpu
                and tensor.layout is torch.strided
                and _tensors.is_direct(tensor)
                and self._batch is None
                and not self._staged_works
                and not profiler._is_profiler_enabled
                and opts.timeout.days < 0
                and (op := _tensors.OPERATORS.get(opts.reduceOp.op)) is not None
                and tensor.dtype in _tensors.REAL_NUMBERS
            ):
                self._completer.launches += 1
                span = Span(tensor.data_ptr(), tensor.numel(), _tensors.element(tensor.dtype), None)
                self._comm.run(self._comm.bind(calls.ALLREDUCE, span, None, op))
                return Work(tensors)
        return self._allreduce(tensors, *rest, **named)

    @operation("all_reduce", calls.ALLREDUCE, "op", in_lists=True)
    def _allreduce(self, launch: Launch, tensors: Tensors, opts: Any) -> None:
        op = operator(opts)
        for tensor in tensors:
            if tensor.is_sparse:
                launch.results.append(_sparse.allreduce(self, tensor, opts.reduceOp))
            else:
                launch.add(calls.ALLREDUCE, launch.writes(tensor, reads=True), None, op)

    allreduce_coalesced = allreduce_sparse = _allreduce

    @operation("reduce", calls.REDUCE, "root", "op", in_lists=True)
    def reduce(self, launch: Launch, tensors: Tensors, opts: Any) -> None:
        launch.add(
            calls.REDUCE, launch.writes(_only(tensors), reads=True), None, operator(opts), opts.rootRank
        )

    @operation("broadcast", calls.BROADCAST, "root", in_lists=True)
    def broadcast(self, launch: Launch, tensors: Tensors, opts: Any) -> None:
        tensor = _only(tensors)
        if opts.rootRank == self.rank():
            launch.results.append(tensor)
        span = launch.reads(tensor) if opts.rootRank == self.rank() else launch.writes(tensor)
        launch.add(calls.BROADCAST, span, root=opts.rootRank)

    @operation("all_gather", calls.ALLGATHER, in_lists=True)
    def allgather(self, launch: Launch, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> None:
        self._allgather_list(launch, _only(outputs), _only(inputs))

    @operation("all_gather", calls.ALLGATHER)
    def allgather_coalesced(
        self, launch: Launch, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any
    ) -> None:
        if any(len(outputs) != len(inputs) for outputs in by_rank):
            raise invalid(f"each rank's list of outputs needs {len(inputs)} tensors, one for each input")
        for at, tensor in enumerate(inputs):
            self._allgather_list(launch, [outputs[at] for outputs in by_rank], tensor)

    def _allgather_list(self, launch: Launch, outputs: Tensors, tensor: Tensor) -> None:
        spans, counts = (launch.reads(tensor), launch.parts(outputs, written=True)), _counts(outputs)
        if len(set(counts)) == 1:
            launch.add(calls.ALLGATHER, *spans)
        else:
            launch.add(calls.ALLGATHERV, *spans, output_counts=counts)

    @operation("all_gather", calls.ALLGATHER)
    def all_gather_single(self, launch: Launch, output: Tensor, tensor: Tensor, opts: Any) -> None:
        launch.add(calls.ALLGATHER, launch.reads(tensor), launch.writes(output))

    @operation("all_gather", calls.ALLGATHER)
    def all_gather_single_coalesced(
        self, launch: Launch, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> None:
        for output, tensor in zip(outputs, inputs, strict=True):
            launch.add(calls.ALLGATHER, launch.reads(tensor), launch.writes(output))

    @operation("reduce_scatter", calls.REDUCE_SCATTER, "op", in_lists=True)
    def reduce_scatter(self, launch: Launch, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> None:
        parts, op, output = _only(inputs), operator(opts), launch.writes(_only(outputs))
        if len(set(_counts(parts))) == 1 or len(parts) != self.size():
            launch.add(calls.REDUCE_SCATTER, launch.parts(parts, written=False), output, op)
        else:
            for root, part in enumerate(parts):
                launch.add(calls.REDUCE, launch.reads(part), output, op, root)

    @operation("reduce_scatter", calls.REDUCE_SCATTER)
    def reduce_scatter_single(self, launch: Launch, output: Tensor, tensor: Tensor, opts: Any) -> None:
        launch.add(calls.REDUCE_SCATTER, launch.reads(tensor), launch.writes(output), operator(opts))

    @operation("reduce_scatter", calls.REDUCE_SCATTER)
    def reduce_scatter_single_coalesced(
        self, launch: Launch, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> None:
        for output, tensor in zip(outputs, inputs, strict=True):
            launch.add(calls.REDUCE_SCATTER, launch.reads(tensor), launch.writes(output), operator(opts))

    @operation("all_to_all", calls.ALLTOALLV)
    def alltoall(self, launch: Launch, outputs: Tensors, inputs: Tensors, opts: Any) -> None:
        spans = launch.parts(inputs, written=False), launch.parts(outputs, written=True)
        launch.add(calls.ALLTOALLV, *spans, input_counts=_counts(inputs), output_counts=_counts(outputs))

    @operation("all_to_all", calls.ALLTOALL)
    def all_to_all_single(
        self,
        launch: Launch,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any,
    ) -> None:
        spans = launch.reads(tensor), launch.writes(output)
        sent, received = (
            _row_counts(tensor, input_rows, self.size()),
            _row_counts(output, output_rows, self.size()),
        )
        if output_rows or input_rows:
            launch.add(calls.ALLTOALLV, *spans, input_counts=sent, output_counts=received)
        else:
            launch.add(calls.ALLTOALL, *spans)

    @operation("gather", calls.GATHER, "root", in_lists=True)
    def gather(self, launch: Launch, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> None:
        tensor, root = _only(inputs), opts.rootRank
        parts = launch.parts(_like(tensor, _only(outputs)), written=True) if root == self.rank() else None
        launch.add(calls.GATHER, launch.reads(tensor), parts, root=root)

    @operation("gather", calls.GATHER)
    def gather_single(self, launch: Launch, output: Tensor, tensor: Tensor, opts: Any) -> None:
        parts = launch.writes(output) if opts.rootRank == self.rank() else None
        launch.add(calls.GATHER, launch.reads(tensor), parts, root=opts.rootRank)

    @operation("scatter", calls.SCATTER, "root", in_lists=True)
    def scatter(self, launch: Launch, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> None:
        output, root = _only(outputs), opts.rootRank
        parts = launch.parts(_like(output, _only(inputs)), written=False) if root == self.rank() else None
        launch.add(calls.SCATTER, parts, launch.writes(output), root=root)

    @operation("barrier", calls.BARRIER)
    def barrier(self, launch: Launch, opts: Any) -> None:
        if self._has_used_cuda and not opts.asyncOp:
            # Programs that time GPU work count on this, as NCCL's barrier does it.
            torch.cuda.current_stream().synchronize()
        launch.add(calls.BARRIER, None)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Any barrier of ours names a missing rank. This adds the words that callers know from Gloo."""
        try:
            self.barrier(timeout=None if timeout is None else max(timeout, timedelta(milliseconds=1))).wait()
        except RankTimeoutError as error:
            waiter = f"Rank {self._global_ranks[self.rank()]} timed out in monitoredBarrier"
            error.args = (f"{waiter}. Rank {error.rank} failed to pass monitoredBarrier: {error}",)
            raise

    @operation("send", calls.SEND)
    def send(self, launch: Launch, tensors: Tensors, peer: int, tag: int, opts: Any) -> None:
        launch.lane = launch.lane or ("send", peer)
        launch.add(calls.SEND, launch.reads(_only(tensors)), root=peer, tag=tag & TAG_BITS)

    @operation("recv", calls.RECV)
    def recv(self, launch: Launch, tensors: Tensors, peer: int | None, tag: int, opts: Any) -> None:
        launch.lane = launch.lane or ("recv", peer)
        launch.add(calls.RECV, launch.writes(_only(tensors)), root=peer, tag=tag & TAG_BITS)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = Launch(self, blocks=False, lane="batch")

    def _end_coalescing(self, device: torch.device) -> Work:
        batch, self._batch = self._batch, None
        return Work([]) if batch is None else batch.finish(None)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta,
        group_name: str,
        group_desc: str | None = None,
        **_: Any,
    ) -> "ProcessGroupCCL | None":
        if self.rank() not in ranks:
            return None
        store = dist.PrefixStore(f"{group_name}/", self.get_group_store())
        members = [self._global_ranks[rank] for rank in ranks]
        part = ProcessGroupCCL(store, list(ranks).index(self.rank()), members, timeout)
        part.setGroupName(group_name)
        part.setGroupDesc(group_desc or f"{self.group_desc}:split")
        return part
