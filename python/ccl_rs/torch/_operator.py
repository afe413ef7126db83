"""`torch.ops.ccl.all_reduce_`: a blocking sum in place, with less in its way than `dist.all_reduce` has.

The C++ backend adds kernels for CPU and CUDA tensors. Those here serve tracing, and groups of other backends.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist

_operators = torch.library.Library("ccl", "FRAGMENT")
_deepspeed_devices: set[str] = set()


def register() -> None:
    # `torch.compile` keeps an operator in place only if it returns nothing, so it is given the second.
    _operators.define("all_reduce_(Tensor(a!) tensor, str? group_name=None) -> Tensor(a!)")
    _operators.define("_all_reduce(Tensor(a!) tensor, str? group_name) -> ()")
    _operators.impl("all_reduce_", _decomposed, "CompositeImplicitAutograd")
    _operators.impl("_all_reduce", _on_any_backend, "CompositeExplicitAutograd")
    _operators.impl("_all_reduce", lambda tensor, group_name: None, "Meta")


def _decomposed(tensor: torch.Tensor, group_name: str | None = None) -> torch.Tensor:
    torch.ops.ccl._all_reduce(tensor, group_name)
    return tensor


def _on_any_backend(tensor: torch.Tensor, group_name: str | None) -> None:
    resolve = dist.distributed_c10d._resolve_process_group
    dist.all_reduce(tensor, group=None if group_name is None else resolve(group_name))


def carry_deepspeed_inference(devices: list[str]) -> None:
    """Has DeepSpeed's `inference_all_reduce` use the operator on these devices, not its own kernels."""
    backend = getattr(sys.modules.get("deepspeed.comm.torch"), "TorchBackend", None)
    if backend is None or not hasattr(backend, "inference_all_reduce"):
        return
    if not _deepspeed_devices:
        theirs = backend.inference_all_reduce

        def inference_all_reduce(self: Any, tensor: torch.Tensor, op: Any, group: Any = None) -> Any:
            if tensor.device.type not in _deepspeed_devices:
                return theirs(self, tensor, op, group)
            if self._reduce_op(op) != dist.ReduceOp.SUM:
                return self.all_reduce(tensor, op, group)
            return torch.ops.ccl.all_reduce_(tensor, None if group is None else group.group_name)

        backend.inference_all_reduce = inference_all_reduce
    _deepspeed_devices.update(devices)
