"""all_reduce of sparse COO tensors: every rank gathers all entries and adds them up in rank order."""

from typing import Any

import torch
from torch.distributed import ReduceOp

from .._errors import explain, invalid


def allreduce(group: Any, tensor: torch.Tensor, op: ReduceOp) -> torch.Tensor:
    """It waits for the other ranks, whose numbers of entries it needs."""
    if op != ReduceOp.SUM and op != ReduceOp.AVG:
        raise invalid(f"all_reduce of a sparse tensor takes SUM or AVG, not {op.op.name}")
    mine = tensor.detach().coalesce()

    def gathered(part: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        whole = part.new_empty(sum(lengths), *part.shape[1:])
        group.allgather([whole.split(lengths)], [part]).wait()
        return whole

    layout = [mine.sparse_dim(), *mine.shape]
    headers = gathered(torch.tensor([[mine._nnz(), *layout]]), [1] * group.size()).tolist()
    for rank, (_, *theirs) in enumerate(headers):
        if theirs != layout:
            message = (
                f"all_reduce: the sparse tensor has the shape {theirs[1:]} with {theirs[0]} sparse dimensions"
            )
            here = f"{layout[1:]} with {layout[0]} on rank {group.rank()}"
            raise explain("Mismatch", f"{message} on rank {rank}, but {here}", rank)
    lengths = [header[0] for header in headers]
    indices, values = gathered(mine.indices().t(), lengths).t(), gathered(mine.values(), lengths)
    total = torch.sparse_coo_tensor(indices, values, mine.shape, check_invariants=False).coalesce()
    with torch.no_grad():
        return tensor.copy_(total / group.size() if op == ReduceOp.AVG else total)
