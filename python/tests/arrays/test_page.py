"""What docs/python.md tells users to run, and the names that they can rely on."""

import pkgutil
import sys
from pathlib import Path

import ccl_rs
import pytest
from pages import blocks, commands, shell
from ranks import ROOT, run

PAGE = "python.md"
SITE = Path(ccl_rs.__file__).parents[1]


@pytest.mark.parametrize("snippet", blocks(PAGE, "python"), ids=lambda snippet: str(len(snippet)))
def test_snippets(snippet):
    assert "assert " in snippet, "a snippet checks its own result"
    run([SITE / "bin/ccl", "run", "-n", "3", sys.executable, "-c", snippet])


def test_the_command_starts_the_example():
    (line,) = commands(PAGE, "ccl run")
    assert shell(line, SITE / "bin", Path(sys.executable).parent).count("[2. 2. 2. 2.]") == 3


def test_only_what_the_page_describes_is_public():
    page = (ROOT / "docs" / PAGE).read_text()
    modules = [module.name for module in pkgutil.iter_modules(ccl_rs.__path__)]
    assert [name for name in modules if not name.startswith(("_", "libccl_mpi_"))] == ["torch"]
    names = {
        name for it in (ccl_rs, ccl_rs.Communicator, ccl_rs.Request) for name in dir(it) if name[0] != "_"
    }
    assert {name for name in names if name not in page} == set()
    assert {name for name in dir(ccl_rs) if name[0] != "_"} == set(ccl_rs.__all__) - {"__version__"}
