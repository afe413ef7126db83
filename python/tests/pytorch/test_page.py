"""The names that the backend adds to PyTorch's."""

import ccl_rs.torch


def test_the_module_has_only_the_documented_names():
    assert [name for name in dir(ccl_rs.torch) if name[0] != "_"] == ["ProcessGroupCCL", "set_wire"]
