"""The calls, written once for the blocking, started and grouped forms."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from . import _arrays, _native
from ._errors import explain
from ._native import Collective, Span
from ._operators import Op, operator

R = TypeVar("R")

ALLREDUCE = Collective("allreduce")
REDUCE = Collective("reduce")
BROADCAST = Collective("broadcast")
ALLGATHER = Collective("allgather")
ALLGATHERV = Collective("allgatherv")
REDUCE_SCATTER = Collective("reduce_scatter")
ALLTOALL = Collective("alltoall")
ALLTOALLV = Collective("alltoallv")
GATHER = Collective("gather")
SCATTER = Collective("scatter")
BARRIER = Collective("barrier")
SEND = Collective("send")
RECV = Collective("recv")

Bound = tuple[_native.Call, _arrays.OpenClArrays | None]


class Request:
    """A running call. It advances in the background and keeps its arrays alive, also if it is dropped."""

    def __init__(self, native: _native.Request) -> None:
        self._native = native

    def test(self) -> bool:
        """Whether the call has ended. It does not block, and raises what `wait` would."""
        return self._native.test()

    def wait(self) -> int | None:
        """Waits for the call to end. For a receive, gives the rank that sent."""
        return next(iter(self._native.wait()), None)


class Calls(Generic[R]):
    """The calls of a communicator. Each works in place on `array`, or reads it and writes `out`.

    Arrays are C-contiguous and of any shape. Where one has a part for each rank, the parts are packed in rank
    order, and in place this rank's input or result is its own part.
    """

    def __init__(self, native: _native.Communicator, stream: int | None = None) -> None:
        self._native, self._stream = native, stream

    def allreduce(self, array: Any, op: Op = "sum", *, out: Any = None) -> R:
        """Gives every rank the reduction of all ranks' arrays."""
        return self._call(ALLREDUCE, array, out, op)

    def reduce(self, array: Any, op: Op = "sum", root: int = 0, *, out: Any = None) -> R:
        """Gives `root` the reduction of all ranks' arrays."""
        return self._call(REDUCE, array, out, op, root)

    def broadcast(self, array: Any, root: int = 0, *, out: Any = None) -> R:
        """Gives every rank the array of `root`. With `out`, the other ranks may pass None for `array`."""
        return self._call(BROADCAST, array, out, None, root)

    def allgather(self, array: Any, *, out: Any = None) -> R:
        """Gives every rank all ranks' parts."""
        return self._call(ALLGATHER, array, out)

    def allgatherv(self, array: Any, counts: Sequence[int], *, out: Any = None) -> R:
        """`allgather` with parts of `counts` elements."""
        return self._call(ALLGATHERV, array, out, None, 0, 0, (), counts)

    def reduce_scatter(self, array: Any, op: Op = "sum", *, out: Any = None) -> R:
        """`array` has an equal part for each rank. Gives each rank the reduction of its part."""
        return self._call(REDUCE_SCATTER, array, out, op)

    def alltoall(self, array: Any, *, out: Any = None) -> R:
        """Sends each rank its equal part of `array`, and receives a part from each."""
        return self._call(ALLTOALL, array, out)

    def alltoallv(self, array: Any, counts: Sequence[int], out_counts: Sequence[int], *, out: Any) -> R:
        """`alltoall` with parts of any numbers of elements."""
        return self._call(ALLTOALLV, array, out, None, 0, 0, counts, out_counts)

    def gather(self, array: Any, root: int = 0, *, out: Any = None) -> R:
        """Gives `root` all ranks' parts. On the other ranks `array` is one part, and `out` is not used."""
        return self._call(GATHER, array, out, None, root)

    def scatter(self, array: Any, root: int = 0, *, out: Any = None) -> R:
        """Gives each rank its part of the array of `root`. With `out`, the others' `array` may be None."""
        return self._call(SCATTER, array, out, None, root)

    def barrier(self) -> R:
        """Ends once every rank has called it."""
        return self._call(BARRIER, None, None)

    def send(self, array: Any, peer: int, tag: int = 0) -> R:
        """Sends to `peer`, which may be this rank. A large send to another rank waits for its receive."""
        return self._call(SEND, array, None, None, peer, tag)

    def recv(self, array: Any, peer: int | None = None, tag: int = 0) -> R:
        """Receives the oldest message with this `tag` from `peer`, or any rank. Count and type must agree."""
        return self._call(RECV, array, None, None, peer, tag)

    def _call(
        self,
        collective: Collective,
        array: Any,
        out: Any,
        op: Op | None = None,
        root: int | None = 0,
        tag: int = 0,
        counts: Sequence[int] = (),
        out_counts: Sequence[int] = (),
    ) -> R:
        try:
            opencl = None
            source = None if array is None else Span.of_buffer(array)
            target = None if out is None else Span.of_buffer(out)
            if (source is None and array is not None) or (target is None and out is not None):
                opencl = _arrays.OpenClArrays(array, out)
                if source is None and array is not None:
                    source = _arrays.span(array, self._stream, opencl.queue)
                if target is None and out is not None:
                    target = _arrays.span(out, self._stream, opencl.queue)
            reduction = None if op is None else operator(op, source)
            call = self._native.bind(collective, source, target, reduction, root, tag, counts, out_counts)
        except Exception as error:
            self._refuse(collective, error)
            raise
        return self._submit((call, opencl if opencl and opencl.arrays else None))

    def _refuse(self, collective: Collective, error: Exception) -> None:
        self._native.refuse(collective)

    def _submit(self, bound: Bound) -> R:
        raise NotImplementedError

    def _start(self, calls: Sequence[Bound]) -> Request:
        queued = [opencl for _, opencl in calls if opencl]
        for opencl in queued:
            opencl.before()
        request = Request(self._native.start([call for call, _ in calls]))
        for opencl in queued:
            opencl.after()
        return request


class Started(Calls[Request]):
    def _submit(self, bound: Bound) -> Request:
        return self._start([bound])


class Grouped(Calls[None]):
    """Calls that start together when their block ends. If it raises, or a call is refused, none does."""

    def __init__(self, native: _native.Communicator, stream: int | None) -> None:
        super().__init__(native, stream)
        self._calls: list[Bound] = []
        self._collectives: list[Collective] = []
        self._refusal: Exception | None = None
        self._is_open = False

    def __enter__(self) -> Calls[None]:
        self._is_open = True
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        calls, collectives, refusal = self._calls, self._collectives, self._refusal
        self._calls, self._collectives, self._refusal, self._is_open = [], [], None, False
        if raised is None and refusal is None:
            self._start(calls).wait()
            return
        for collective in collectives:
            self._native.refuse(collective)
        if raised is None and refusal is not None:
            raise refusal

    def _refuse(self, collective: Collective, error: Exception) -> None:
        if self._is_open:
            self._collectives.append(collective)
            self._refusal = self._refusal or error

    def _submit(self, bound: Bound) -> None:
        if not self._is_open:
            raise explain("InvalidUsage", "a group takes calls only inside its `with` block")
        self._calls.append(bound)
        self._collectives.append(bound[0].collective)
