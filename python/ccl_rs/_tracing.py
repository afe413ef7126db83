"""Ranges in the trace."""

from collections.abc import Iterator
from contextlib import contextmanager

from ._native import Range


@contextmanager
def trace_range(name: str) -> Iterator[None]:
    """Names a `with` block, or each call of a function, in the trace that `CCL_TRACE` asks for."""
    opened = Range(name)
    try:
        yield
    finally:
        opened.end()
