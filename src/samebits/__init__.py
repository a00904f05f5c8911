"""Find out why a PyTorch program gives different numbers on another machine, and fix it."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from samebits.version import __version__ as __version__

if sys.version_info < (3, 10):  # noqa: UP036 (a checkout can be run without pip's check)
    raise ImportError("samebits needs Python 3.10 or later, and this is Python " + sys.version.split()[0])

if TYPE_CHECKING:
    from samebits.analysis.diff import diff
    from samebits.arithmetic.emulation import emulate
    from samebits.arithmetic.exact import exact
    from samebits.arithmetic.pins import pin
    from samebits.capture.api import record
    from samebits.capture.watch import watch
    from samebits.errors import SamebitsError
    from samebits.experiments.compare.api import compare

__all__ = ["SamebitsError", "compare", "diff", "emulate", "exact", "pin", "record", "watch"]

# Loaded on first use: importing NumPy or PyTorch early would fix their thread counts before the program sets them.
_HOMES = {
    "SamebitsError": "samebits.errors",
    "compare": "samebits.experiments.compare.api",
    "diff": "samebits.analysis.diff",
    "emulate": "samebits.arithmetic.emulation",
    "exact": "samebits.arithmetic.exact",
    "pin": "samebits.arithmetic.pins",
    "record": "samebits.capture.api",
    "watch": "samebits.capture.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> "list[str]":
    return __all__
