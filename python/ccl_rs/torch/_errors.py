"""Our exceptions, made `DistBackendError`s too and told in the job's own ranks."""

import torch.distributed as dist

from .._errors import CLASSES, Error, explain


def _with_torch(ours: type[Error]) -> type[Error]:
    # Pickling, as `spawn` and process pools do it, needs a class that can be imported.
    members = {"__module__": "ccl_rs", "__reduce__": lambda error: (ours, error.args, vars(error))}
    return type(ours.__name__, (ours, dist.DistBackendError), members)


_CLASSES = {kind: _with_torch(ours) for kind, ours in CLASSES.items()}
_ANY_OTHER = _with_torch(Error)


class Explainer:
    """Makes the exceptions of one group."""

    def __init__(self, global_ranks: list[int]) -> None:
        self.global_ranks = global_ranks
        self.has_reported_failure = False

    def __call__(self, kind: str, message: str, rank: int | None) -> Error:
        self.has_reported_failure |= kind != "InvalidArgument"
        if kind == "Timeout":
            message = (
                message.replace(" (CCL_TIMEOUT)", "") + "; the timeout is the process group's or the call's"
            )
        if rank is not None and rank < len(self.global_ranks):
            if self.global_ranks[rank] != rank:
                message += f" (rank {rank} of this group is global rank {self.global_ranks[rank]})"
            rank = self.global_ranks[rank]
        return explain(kind, message, rank, _CLASSES.get(kind, _ANY_OTHER))
