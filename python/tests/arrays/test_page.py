"""What docs/python.md tells users to run, and the names that they can rely on."""

import inspect
import pkgutil
import re
import sys
from pathlib import Path

import ccl_rs
import pytest
from pages import blocks, commands, shell
from ranks import ROOT, run

PAGE = "python.md"
SITE = Path(ccl_rs.__file__).parents[1]
SNIPPETS = blocks(PAGE, "python") + blocks("windows.md", "python")


@pytest.mark.parametrize("snippet", SNIPPETS, ids=lambda snippet: str(len(snippet)))
def test_snippets(snippet):
    assert "assert " in snippet, "a snippet checks its own result"
    run([SITE / "bin/ccl", "run", "-n", "3", sys.executable, "-c", snippet])


@pytest.mark.parametrize("snippet", blocks("surviving.md", "python"), ids=["repair", "grow"])
def test_the_recipes_for_surviving(snippet):
    output = run([SITE / "bin/ccl", "run", "-n", "3", "--replace", "1", sys.executable, "-c", snippet])
    assert output.count("is started again") == snippet.count("os._exit") and "Traceback" not in output


def test_the_command_starts_the_example():
    (line,) = commands(PAGE, "ccl run")
    assert shell(line, SITE / "bin", Path(sys.executable).parent).count("[2. 2. 2. 2.]") == 3


def test_only_what_the_page_describes_is_public():
    page = (ROOT / "docs" / PAGE).read_text()
    modules = [module.name for module in pkgutil.iter_modules(ccl_rs.__path__)]
    assert [name for name in modules if not name.startswith(("_", "libccl_mpi_"))] == ["torch", "torchft"]
    assert {name for name in dir(ccl_rs) if name[0] != "_"} == set(ccl_rs.__all__) - {"__version__"}
    classes = [it for it in vars(ccl_rs).values() if isinstance(it, type)]
    bases = [base for it in classes for base in it.__mro__ if base.__module__.startswith("ccl_rs")]
    members = [name for base in bases for name in (*vars(base), *inspect.get_annotations(base))]
    described = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    assert {name for name in (*ccl_rs.__all__, *members) if name[0] != "_"} - described == set()
