"""pip builds the last commit from a Git URL, in an environment that has nothing else."""

import os
import sys

import pytest
from pages import commands, shell
from ranks import ROOT, run

PAGE = "python.md"


@pytest.mark.skipif("TEST_FROM_GIT" not in os.environ, reason="a second build; TEST_FROM_GIT=1 runs it")
def test_pip_installs_from_git(tmp_path):
    run([sys.executable, "-m", "venv", tmp_path])
    (install,), (start,) = commands(PAGE, "pip install"), commands(PAGE, "ccl run")
    quickly = {"MATURIN_PEP517_ARGS": "--profile dev", "CARGO_TARGET_DIR": ROOT / "target/python/from-git"}
    shell(f"{install} numpy", tmp_path / "bin", PYTHONPATH="", **quickly)
    assert shell(start, tmp_path / "bin", PYTHONPATH="").count("[2. 2. 2. 2.]") == 3
