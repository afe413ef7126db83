"""Compiles the C++ backend for the installed PyTorch, whose binary interface changes with each version.

The wheel's build runs this as a script, which prints the library's path. So it imports nothing of ours.
"""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

SOURCES = Path(__file__).with_name("csrc")
NATIVE_SONAME = "libccl_rs_python.so"
"""The name under which the package's extension module is loaded. It exports the C API."""
PACKAGES = "g++ and python3-dev on Debian and Ubuntu, or gcc-c++ and python3-devel on Red Hat and SUSE"


class BuildError(Exception):
    pass


def file_name() -> str:
    """It differs wherever one build could not stand in for another."""
    build = (torch.version.git_version, torch.compiled_with_cxx11_abi(), platform.machine())
    digest = hashlib.sha256(repr(build).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return f"libccl_torch-{torch.__version__.partition('+')[0]}-{digest.hexdigest()[:16]}.so"


def cached() -> Path:
    """The library in the user's cache. The first process that needs it compiles it, and the others wait."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # Hosts with different systems may share a home folder.
    library = cache / "ccl-rs" / "torch-backend" / "-".join(platform.libc_ver()) / file_name()
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = open(library.with_suffix(".lock"), "w")
    except OSError as error:
        raise BuildError(f"{error}; set XDG_CACHE_HOME to a folder that can be written") from None
    with lock:
        try:
            # The system gives the lock back if its holder is killed.
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            # On a file system without locks each process compiles, and each result is whole.
            pass
        if not library.exists():
            _compile(library)
    return library


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {named[0]}, which is not there" if named else "there is no C++ compiler"
    raise BuildError(f"{missing}; install {PACKAGES}")


def _compile(library: Path) -> None:
    compiler, python_headers = _compiler(), Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise BuildError(f"there is no Python.h in {python_headers}; install {PACKAGES}")
    print(
        f"ccl-rs: compiling the backend for PyTorch {torch.__version__}, once, into {library}",
        file=sys.stderr,
    )
    pytorch = Path(torch.__file__).parent
    # conda keeps PyTorch's headers and libraries in the environment's own folders.
    headers = [pytorch / "include", python_headers, Path(sys.prefix, "include")]
    flags = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden", "-s"]
    # PyTorch's headers bring code of pybind11 that is never called, but is bound to one version of Python.
    flags += ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [f"-isystem{folder}" for folder in headers] + shlex.split(os.environ.get("CXXFLAGS", ""))
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        # What it needs is loaded before it. It is linked to empty libraries of those names, to hold no path.
        needed = [NATIVE_SONAME, "libc10.so", "libtorch_cpu.so", "libtorch_python.so"]
        stubs = [os.path.join(scratch, name) for name in needed]
        for name, stub in zip(needed, stubs, strict=True):
            _run([*compiler, "-shared", "-x", "c++", os.devnull, f"-Wl,-soname,{name}", "-o", stub])
        built = os.path.join(scratch, library.name)
        _run([*compiler, *flags, str(SOURCES / "library.cpp"), "-Wl,--no-as-needed", *stubs, "-o", built])
        os.replace(built, library)


def _run(command: list[str]) -> None:
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode != 0:
        advice = "It needs C++20, as from g++ 11, which CXX can name"
        raise BuildError(f"{shlex.join(command)} failed. {advice}:\n{result.stdout[-8000:]}")


if __name__ == "__main__":
    print(cached())
