"""A group such as "cpu:ccl,cuda:nccl", in which another backend has some of the devices."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._backend import DEVICES, OPERATIONS
from ._group import ProcessGroupCCL
from ._operation import tensors_in


class MixedGroup(ProcessGroupCCL):
    def __init__(
        self,
        others: dist.ProcessGroup,
        store: dist.Store,
        rank: int,
        global_ranks: list[int],
        timeout: timedelta,
    ) -> None:
        theirs = {device.type: others._get_backend(device) for device in others._device_types}
        super().__init__(store, rank, global_ranks, timeout, tuple(it for it in DEVICES if it not in theirs))
        self._others, self._their_devices = others, set(theirs)
        self._backends |= theirs

    def abort(self) -> None:
        self._others.abort()
        super().abort()

    def shutdown(self) -> None:
        self._others.shutdown()
        super().shutdown()

    def split_group(self, ranks: Any, timeout: timedelta, *_: Any, **named: Any) -> Any:
        raise RuntimeError("a group in which ccl has only some devices cannot be split; use new_group")


def _by_device(name: str) -> Callable[..., Any]:
    def method(group: MixedGroup, *arguments: Any, **named: Any) -> Any:
        devices = [it for it in arguments if isinstance(it, torch.device)]
        devices += [tensor.device for tensor in tensors_in(arguments)]
        if devices and devices[0].type in group._their_devices:
            return getattr(group._others, name)(*arguments, **named)
        return getattr(ProcessGroupCCL, name)(group, *arguments, **named)

    return method


for _name in (*OPERATIONS, "_start_coalescing", "_end_coalescing"):
    setattr(MixedGroup, _name, _by_device(_name))
