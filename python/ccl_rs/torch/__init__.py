"""The PyTorch backend "ccl". PyTorch imports this by itself once the package is installed."""

from . import _registration
from ._backend import ProcessGroupCCL, set_wire

__all__ = ["ProcessGroupCCL", "set_wire"]

_registration.register()
