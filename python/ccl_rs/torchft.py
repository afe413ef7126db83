"""`ProcessGroupCCL`, which takes the place of torchft's `ProcessGroupGloo`. It needs torchft."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from ._errors import Error
from .torch import _backend

__all__ = ["ProcessGroupCCL"]


class ProcessGroupCCL(ProcessGroupWrapper):
    """A group on CPU and CUDA tensors that meets anew for each of torchft's quorums."""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        name = f"torchft_quorum_{self._quorum_id}"
        backend = _backend.create(store, rank, range(world_size), self._timeout, name=name, recovers=True)
        group, kind = dist.ProcessGroup(store, rank, world_size), dist.ProcessGroup.BackendType.CUSTOM
        for device in "cpu", "cuda":
            group._register_backend(torch.device(device), kind, backend)
        group._set_default_backend(kind)
        return group

    def getBackendName(self) -> str:
        return "torchft-ccl"

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg.set_timeout(timeout)

    def errored(self) -> Exception | None:
        """A call on a GPU does not raise when it fails, so only this keeps its step from being committed."""
        if (group := self._pg) is not None:
            try:
                torch.ops.ccl._check_device_calls(group.boxed())
            except Error as error:
                return error
        return None
