"""Reduction operators."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ._errors import invalid
from ._native import Operator, Span


@dataclass(frozen=True)
class PreMulSum:
    """The sum of each rank's elements times that rank's own factor."""

    factor: float


Op: TypeAlias = str | PreMulSum | Callable[[Any, Any], Any]
"""One of "sum", "prod", "min", "max", "avg", "and", "or" and "xor", a `PreMulSum`, or a function that
combines two NumPy arrays element by element, such as `numpy.logaddexp`."""

named = functools.cache(Operator)


def operator(op: Op, span: Span | None) -> Operator:
    if isinstance(op, str):
        return named(op)
    if isinstance(op, PreMulSum):
        return Operator.premultiplied_sum(op.factor)
    if not callable(op) or span is None:
        raise invalid(f"the operator is {op!r}, not a name, a PreMulSum or a function of two arrays")
    import numpy

    dtype = numpy.dtype(span.element.name)

    def combine(total: bytes, other: bytes) -> bytes:
        left, right = numpy.frombuffer(total, dtype), numpy.frombuffer(other, dtype)
        result = numpy.asarray(op(left, right))
        if result.shape != left.shape:
            raise ValueError(f"the operator made the shape {result.shape} of two arrays of {left.shape}")
        return result.astype(dtype, casting="same_kind", copy=False).tobytes()

    return Operator.custom(combine)
