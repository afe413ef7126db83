"""Lets conjugated and negated views reach our backend as they are.

The dispatcher would pass it a copy. Collectives do not declare what they write, so the result would be lost.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

_kernels = torch.library.Library("c10d", "IMPL")


def pass_to_backend(name: str) -> None:
    """Other backends keep getting what they did."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, short = qualified.partition("::")
        if namespace != "c10d" or "." in short:
            continue
        operator = getattr(torch.ops.c10d, short).default
        for key in torch.DispatchKey.Conjugate, torch.DispatchKey.Negative:
            if not operator.has_kernel_for_dispatch_key(key):
                kernel = functools.partial(
                    _kernel, name, operator, key, torch.library.get_kernel(operator, key)
                )
                _kernels.impl(short, kernel, key.name, with_keyset=True)


def _kernel(name: str, operator: Any, key: Any, copying: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    formal = [argument.name for argument in operator._schema.arguments]
    if "process_group" in formal:
        group = dist.ProcessGroup.unbox(args[formal.index("process_group")])
        device = torch.device(
            next(it for it in tree_leaves(args) if isinstance(it, torch.Tensor)).device.type
        )
        if device in group._device_types and group._get_backend(device).name() == name:
            return operator.redispatch(keys & torch._C._dispatch_keyset_full_after(key), *args, **kwargs)
    return copying.call_boxed(keys, *args, **kwargs)
