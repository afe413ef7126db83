"""The PyTorch backend "ccl". PyTorch imports this by itself once the package is installed."""

from . import _registration
from ._backend import ProcessGroupCCL

__all__ = ["ProcessGroupCCL"]

_registration.register()
