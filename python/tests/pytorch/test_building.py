"""The wheel carries the backend for this PyTorch. For any other, it is compiled once, at first use."""

import re
import subprocess
import sys
from pathlib import Path

import ccl_rs
import pytest
import torch
import torch.distributed as dist
from ranks import forked

PACKAGE = Path(ccl_rs.__file__).parent

# It stands in for a slow compiler. The real one builds the wheel's library by the same command.
COMPILER = """#!/bin/sh
for output; do :; done
case "$*" in
    *library.cpp*) echo compiled >> "$0.log"; sleep 0.5; cp '{library}' "$output";;
    *) : > "$output";;
esac
"""


def loaded():
    (path,) = set(re.findall(r"/\S*libccl_torch-\S*", Path("/proc/self/maps").read_text()))
    return Path(path)


def carried():
    (library,) = PACKAGE.glob(f"torch/libccl_torch-{torch.__version__.partition('+')[0]}-*.so")
    return library


def on_another_pytorch(_):
    torch.version.git_version = "another"
    dist.init_process_group("ccl")
    dist.all_reduce(total := torch.ones(1))
    assert total == dist.get_world_size() and PACKAGE not in loaded().parents


def test_the_wheels_own_needs_no_compiler(tmp_path):
    def body(_):
        dist.init_process_group("ccl")
        assert loaded() == carried()

    forked(body, 1, CXX="/nonexistent", XDG_CACHE_HOME=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_it_serves_every_version_of_python():
    """Beyond the stable ABI it takes one function, which every version exports alike."""
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", carried()], text=True).split()
    stable = """Py_AddPendingCall Py_DecRef Py_IsInitialized PyErr_Fetch PyErr_Restore PyEval_RestoreThread
        PyEval_SaveThread PyExc_RuntimeError PyGILState_Ensure PyGILState_Release PyImport_ImportModule
        PyObject_CallMethod _PyObject_CallMethod_SizeT PyObject_IsTrue _Py_Dealloc""".split()
    assert {name for name in symbols if re.match("_?Py", name)} - set(stable) == {"PyGILState_Check"}


def test_ranks_that_start_together_compile_once(tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(COMPILER.format(library=carried()))
    compiler.chmod(0o755)
    for size in 4, 1:
        forked(on_another_pytorch, size, CXX=compiler, XDG_CACHE_HOME=tmp_path)
    assert compiler.with_suffix(".log").read_text() == "compiled\n"


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PATH": "/nonexistent", "CXX": ""}, r"no C\+\+ compiler; install g\+\+"),
        ({"CXX": "false"}, "false .* failed"),
        ({"XDG_CACHE_HOME": sys.executable}, "set XDG_CACHE_HOME"),
    ],
)
def test_the_error_says_what_is_missing(tmp_path, variables, words):
    def body(rank):
        with pytest.raises(ccl_rs.Error, match=words):
            on_another_pytorch(rank)

    forked(body, 1, **{"XDG_CACHE_HOME": tmp_path} | variables)
