"""The snippets of docs/pytorch.md, and the names that the backend adds to PyTorch's."""

import ccl_rs.torch
from pages import blocks
from ranks import forked


def test_snippets(capfd):
    for snippet in blocks("../README.md", "python") + blocks("pytorch.md", "python"):
        forked(lambda _, snippet=snippet: exec(snippet, {}))
    lines = capfd.readouterr().out.splitlines()
    assert sum("1000" in line and "1001" in line for line in lines) > 0, lines


def test_the_module_has_one_public_name():
    assert [name for name in dir(ccl_rs.torch) if name[0] != "_"] == ["ProcessGroupCCL"]
