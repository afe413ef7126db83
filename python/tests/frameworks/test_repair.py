"""The example of docs/surviving.md that trains with PyTorch."""

import re
import sys
from pathlib import Path

import ccl_rs
from pages import shell


def test_a_job_whose_ranks_are_killed_reaches_exactly_the_same_loss():
    line = "ccl run -n 2 --replace 10 python examples/python/repair.py --kill"
    folders = Path(ccl_rs.__file__).parents[1] / "bin", Path(sys.executable).parent
    calm, disturbed = (shell(line.replace("--kill", flag), *folders) for flag in ("", "--kill"))
    (loss,) = re.findall(r"loss \S+ after 200 steps", calm)
    assert "is back" not in calm
    assert "is back at step" in disturbed and loss in disturbed, disturbed
