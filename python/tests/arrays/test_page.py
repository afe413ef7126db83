"""The names that users can rely on."""

import inspect
import pkgutil
import re

import ccl_rs
from ranks import ROOT

PAGE = "python.md"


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
