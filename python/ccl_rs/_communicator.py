"""A communicator's life: making it, making others from it, and ending it."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, Self, SupportsIndex, TypeAlias, TypeVar

from . import _native
from ._arrays import stream_handle
from ._calls import ALLGATHER, ALLGATHERV, ALLTOALLV, Bound, Calls, Grouped, Request, Started
from ._errors import AbortedError, Error, RankLostError, invalid
from ._operators import Op
from ._window import Window

T = TypeVar("T")

Settings: TypeAlias = Mapping[str, str | int | float] | None


class Store(Protocol):
    """A key-value store that all ranks reach. Give each communicator a store, or a key prefix, of its own."""

    def set(self, key: str, value: bytes, /) -> object:
        """Makes `value` visible to all ranks."""

    def get(self, key: str, /) -> bytes | None:
        """The value, or None if there is none yet. It may also wait for it."""


class Communicator(Calls[int | None]):
    """Some ranks that make the same collective calls in the same order.

    Its calls block, without the GIL; `recv` gives the rank that sent, and the others None. After any error
    but an `InvalidArgumentError` every call fails: see `shrink` and `repair`.

    Whatever makes one takes a `timeout`, the seconds to wait for a live rank (0 is for ever), and `settings`,
    which override `CCL_*` variables.
    """

    def __init__(self, native: _native.Communicator) -> None:
        if not isinstance(native, _native.Communicator):
            raise TypeError("a Communicator comes from init, or from a method such as from_unique_id")
        super().__init__(native)
        self._started, self._is_closed = Started(native), False

    @classmethod
    def from_unique_id(
        cls, id: bytes, rank: int, size: int, *, timeout: float | None = None, settings: Settings = None
    ) -> Self:
        """Meets the other ranks at what `unique_id` gave one process. Newcomers join a `grow` this way."""
        return cls(_options(timeout, settings).join_unique_id(bytes(id), rank, size))

    @classmethod
    def from_address(
        cls, address: str, rank: int, size: int, *, timeout: float | None = None, settings: Settings = None
    ) -> Self:
        """Meets the other ranks at `address`, which is "host:port". Rank 0 listens there."""
        return cls(_options(timeout, settings).join_address(address, rank, size))

    @classmethod
    def from_store(
        cls, store: Store, rank: int, size: int, *, timeout: float | None = None, settings: Settings = None
    ) -> Self:
        """Meets the other ranks through `store`, which is not used afterwards."""
        return cls(_options(timeout, settings).join_store(store, rank, size))

    @classmethod
    def from_mpi(cls, comm: Any, *, timeout: float | None = None, settings: Settings = None) -> Self:
        """The ranks of an mpi4py communicator, all of which call this."""
        if not comm or comm.Is_inter():
            raise invalid("the MPI communicator is null or an intercommunicator")
        id: bytes | Error = b""
        if comm.Get_rank() == 0:
            try:
                id = unique_id()
            except Error as error:
                id = error
        id = comm.bcast(id)
        if isinstance(id, Error):
            raise id
        return cls.from_unique_id(id, comm.Get_rank(), comm.Get_size(), timeout=timeout, settings=settings)

    @property
    def rank(self) -> int:
        """This rank, from 0."""
        return self._native.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._native.size

    @property
    def newcomers(self) -> list[int]:
        """The ranks that joined in the `grow` or `repair` that made this communicator."""
        return self._native.newcomers

    @property
    def is_newcomer(self) -> bool:
        """Whether this rank is one of the `newcomers`, which lack the others' state."""
        return self.rank in self.newcomers

    @property
    def completed_calls(self) -> int:
        """How many collectives this rank has completed: the number that errors give the last of them."""
        return self._native.completed_calls()

    @property
    def start(self) -> Calls[Request]:
        """The calls in their non-blocking form: `comm.start.allreduce(array).wait()`."""
        return self._started

    def on(self, stream: Any) -> Calls[Request]:
        """`start`, with calls on CUDA arrays ordered on `stream`."""
        return Started(self._native, stream_handle(stream))

    def group(self, stream: Any = None) -> AbstractContextManager[Calls[None]]:
        """Calls that start together at the end of a `with` block, which then waits for them.

        Sends and receives may come in any order, and small allreduces that follow each other travel as one.
        """
        return Grouped(self._native, None if stream is None else stream_handle(stream))

    def window(self, len: int) -> Window:
        """Collective: gives each rank `len` bytes, all zero, that the other ranks of its host map."""
        if not isinstance(len, SupportsIndex) or not 0 <= int(len) < 1 << 63:
            self._native.refuse(ALLGATHER)
            raise invalid(f"window: len is {len!r}, which is not a number of bytes")
        return Window(self._native.window(len), self.rank)

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Collective: the ranks of each `color` get a communicator, ordered by `key`, then by rank."""
        part = self._native.split(color, key)
        return None if part is None else Communicator(part)

    def duplicate(self) -> "Communicator":
        """Collective: a communicator of the same ranks, whose calls are independent of this one's."""
        return Communicator(self._native.duplicate())

    def set_wire(self, wire: str) -> None:
        """Collective: what later sums of floats send between hosts, "exact", "bf16" or "int8"."""
        self._native.set_wire(wire)

    def shrink(self) -> "Shrunk":
        """Makes a working communicator of the ranks that also call this. This one fails, if it has not."""
        native, survivors, last_call = self._native.shrink()
        return Shrunk(Communicator(native), survivors, last_call)

    def repair(self, id: bytes | None = None) -> "Shrunk":
        """As `shrink`, but new processes take the places of the lost ranks.

        They call `init`, as those that `ccl run --replace` starts do, or `from_unique_id` with a new `id`
        that all survivors give. If they do not come in time this raises, and the survivors can still shrink.
        """
        native, survivors, last_call = self._native.repair(None if id is None else bytes(id))
        return Shrunk(Communicator(native), survivors, last_call)

    def grow(self, id: bytes | None, size: int) -> "Communicator":
        """Collective: a communicator of `size` ranks, in which these keep their numbers.

        The further ranks call `from_unique_id` with `id`, which is new. One member that gives it is enough.
        """
        if not isinstance(size, SupportsIndex) or not 0 <= int(size) < 1 << 63:
            self._native.refuse(ALLGATHER)
            raise invalid(f"grow: size is {size!r}, which is not a number of ranks")
        if not isinstance(id, bytes | bytearray | memoryview | None):
            self._native.refuse(ALLGATHER)
            raise invalid(f"grow: id is a {type(id).__name__}, not the bytes that unique_id gave")
        return Communicator(self._native.grow(None if id is None else bytes(id), size))

    def set_timeout(self, seconds: float | None) -> None:
        """How long calls wait for a live rank before they fail. None and 0 are for ever."""
        self._native.set_timeout(seconds)

    def check(self) -> None:
        """Raises the error that has ended this communicator on any rank, if one has. It does not wait."""
        self._native.check()

    def abort(self) -> None:
        """Ends every wait on this communicator, on all ranks, with an error. Any thread may call it."""
        self._native.abort()

    def close(self) -> None:
        """Collective: waits for all ranks, checks that they made the same calls, and frees all it holds."""
        if not self._is_closed:
            try:
                self._native.finalize()
            finally:
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        """Closes the communicator. After an exception it leaves without waiting for other ranks."""
        if raised is None:
            self.close()
        self._release()

    def __repr__(self) -> str:
        return f"<ccl_rs.Communicator: rank {self.rank} of {self.size}>"

    def _release(self) -> None:
        self._is_closed = True
        self._native.release()

    def _call(
        self,
        collective: _native.Collective,
        array: Any,
        out: Any,
        op: Op | None = None,
        root: int | None = 0,
        tag: int = 0,
        counts: Sequence[int] = (),
        out_counts: Sequence[int] = (),
    ) -> int | None:
        # The general way costs several times what a small call does.
        if collective is not ALLGATHERV and collective is not ALLTOALLV:
            result: int | None = self._native.try_run(collective, array, out, op, root, tag)
            if result is not NotImplemented:
                return result
        return super()._call(collective, array, out, op, root, tag, counts, out_counts)

    def _submit(self, bound: Bound) -> int | None:
        call, opencl = bound
        return self._native.run(call) if opencl is None else self._start([bound]).wait()


@dataclass(frozen=True)
class Shrunk:
    """What `Communicator.shrink` and `Communicator.repair` give."""

    communicator: Communicator
    """The survivors in their old order, and after a repair the newcomers too."""

    survivors: list[int]
    """The survivors' old ranks, in order."""

    last_call: int
    """The last collective that all survivors completed, as `completed_calls` counts."""


def _options(timeout: float | None, settings: Settings) -> _native.Options:
    return _native.Options(timeout, [(name, str(value)) for name, value in (settings or {}).items()])


def init(*, timeout: float | None = None, settings: Settings = None) -> Communicator:
    """Joins the job of whatever launched this process. Without a launcher, that is a job of one rank."""
    # The library reads the environment once, but a forked child may have been given its rank since.
    launch = {name: value for name, value in os.environ.items() if name.isascii() and value.isascii()}
    launch = {name: value for name, value in launch.items() if not name.upper().startswith("CCL_")}
    return Communicator(_options(timeout, {**launch, **(settings or {})}).init())


def unique_id() -> bytes:
    """Names a meeting place that this process keeps open. It holds the job's key: keep it out of logs."""
    return _native.unique_id()


def local(
    size: int, body: Callable[[Communicator], T], *, timeout: float | None = None, settings: Settings = None
) -> list[T]:
    """Runs `body` on `size` threads as the ranks of one communicator, and gives what each returned."""
    comms = [Communicator(native) for native in _options(timeout, settings).local(size)]
    results: dict[int, T] = {}
    failures: list[BaseException] = []

    def run(comm: Communicator) -> None:
        try:
            results[comm.rank] = body(comm)
        except BaseException as failure:
            failures.append(failure)
        finally:
            comm._release()

    threads = [threading.Thread(target=run, args=(comm,), name=f"rank {comm.rank}") for comm in comms]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException:
        for comm in comms:
            comm.abort()
        raise
    if failures:
        # A rank that raises is lost to the others, which says less than its own exception does.
        raise min(failures, key=lambda failure: isinstance(failure, RankLostError | AbortedError))
    return [results[rank] for rank in range(size)]
