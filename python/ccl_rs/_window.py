"""Memory that the ranks of a host map from each other."""

from typing import Any, Self

from . import _arrays, _native


class Window:
    """A part of the same number of bytes on each rank, which the other ranks of its host can read and write.

    It comes from `Communicator.window`. Offsets are in bytes, and `len` gives the bytes of one part.
    """

    def __init__(self, native: _native.Window, rank: int) -> None:
        self._native, self._rank = native, rank

    def __len__(self) -> int:
        return self._native.len

    @property
    def peers(self) -> list[int]:
        """The ranks that share memory with this one, itself included. One-sided calls reach only these."""
        return self._native.peers

    def part(self, peer: int | None = None) -> memoryview:
        """This rank's part, or that of `peer`, for `numpy.frombuffer` or `torch.frombuffer`."""
        return memoryview(self._native.part(self._rank if peer is None else peer))

    def put(self, array: Any, peer: int, offset: int = 0) -> None:
        """Copies `array` into the part of `peer`."""
        self._native.put(_span(array), peer, offset)

    def get(self, array: Any, peer: int, offset: int = 0) -> None:
        """Fills `array` from the part of `peer`."""
        self._native.get(_span(array), peer, offset)

    def signal(self, peer: int) -> None:
        """Lets one `wait` of `peer` end. That rank then sees all that this thread wrote before."""
        self._native.signal(peer)

    def wait(self, peer: int) -> None:
        """Waits for a signal from `peer`, and uses it up. It raises if `peer` dies or frees its window."""
        self._native.wait(peer)

    def test(self, peer: int) -> bool:
        """`wait` that does not block. Gives whether there was a signal."""
        return self._native.test(peer)

    def close(self) -> None:
        """Frees the window, once no array of a part is left. It waits for no other rank."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ccl_rs.Window: {len(self)} bytes on each rank>"


def _span(array: Any) -> _native.Span:
    return _native.Span.of_buffer(array) or _arrays.span(array, None, getattr(array, "queue", None))
