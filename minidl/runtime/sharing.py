"""Whether anybody else can see an array, so that it must be copied before it is changed.

The answer comes from Python's reference count. Without the global interpreter lock another thread
may be changing that count, so there every array counts as shared, and is copied.
"""

import sys
import sysconfig
from types import SimpleNamespace
from typing import Any

COUNTS_ARE_EXACT = sys.implementation.name == "cpython" and not sysconfig.get_config_var(
    "Py_GIL_DISABLED"
)


def is_shared(holder: Any, attribute: str, known: int = 0) -> bool:
    """Whether more refer to this attribute's value than `holder`, and so many `known` others."""
    return not COUNTS_ARE_EXACT or _count(holder, attribute) > _SOLE_HOLDER + known


def _count(holder: Any, attribute: str) -> int:
    return sys.getrefcount(getattr(holder, attribute))


# Measured, because Python versions differ in the references that the call itself adds.
_SOLE_HOLDER = _count(SimpleNamespace(value=object()), "value") if COUNTS_ARE_EXACT else 0
