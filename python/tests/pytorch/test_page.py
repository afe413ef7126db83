"""The snippets of docs/pytorch.md, and the names that the backend adds to PyTorch's."""

import ccl_rs.torch
import torch.distributed as dist
from pages import blocks
from ranks import forked
from torch_ranks import on_ranks


def test_snippets(capfd):
    for snippet in blocks("../README.md", "python") + blocks("pytorch.md", "python"):
        forked(lambda _, snippet=snippet: exec(snippet, {}))
    lines = capfd.readouterr().out.splitlines()
    assert sum("1000" in line and "1001" in line for line in lines) > 0, lines


@on_ranks()
def test_a_group_has_no_public_state_of_ours(rank):
    assert [name for name in dir(ccl_rs.torch) if name[0] != "_"] == ["ProcessGroupCCL"]
    assert [name for name in vars(dist.group.WORLD) if name[0] != "_"] == []
