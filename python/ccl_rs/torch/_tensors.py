"""PyTorch's types and operators, in the library's terms."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from .._errors import InvalidArgumentError
from .._native import Element, Operator

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)

_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
OPERATORS = {ReduceOp.RedOpType.__members__[theirs]: Operator(ours) for theirs, ours in _NAMES.items()}
REAL_NUMBERS = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64}


@functools.cache
def element(dtype: torch.dtype) -> Element:
    try:
        return Element(str(dtype).removeprefix("torch."))
    except InvalidArgumentError:
        return Element.opaque(dtype.itemsize)


def operator(options: Any) -> Operator:
    op = options.reduceOp
    return OPERATORS.get(op.op) or Operator.premultiplied_sum(float(op.__getstate__()[1]))


def is_direct(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds its values, one after another."""
    return (
        type(tensor) in PLAIN_CLASSES
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """One tensor over all, if they follow each other in one storage, as those from `chunk` do."""
    first = tensors[0]
    if not all(is_direct(tensor) for tensor in tensors):
        return None
    storage, end = first.untyped_storage().data_ptr(), first.data_ptr()
    for tensor in tensors:
        if tensor.data_ptr() != end or tensor.untyped_storage().data_ptr() != storage:
            return None
        end += tensor.nbytes
    return first.data.as_strided([sum(tensor.numel() for tensor in tensors)], [1])


def copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Unseen by autograd, as what the library writes is."""
    for target, source in zip(targets, sources, strict=True):
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            (target.data if type(target) in PLAIN_CLASSES else target).copy_(source)
