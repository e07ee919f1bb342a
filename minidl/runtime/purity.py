"""Which Python is declared pure: what it does depends only on its arguments and attributes.

Pure code draws no NumPy random number, counts no calls and prints nothing. So running its kernels
again, without its Python, changes no result. The declaration is of that very object: a subclass,
a wrapper or a patched method is not pure.
"""

import inspect
from typing import Any, TypeVar

Declared = TypeVar("Declared")

_declared: dict[int, Any] = {}  # by id, since a user's callable may not be hashable


def pure(declared: Declared) -> Declared:
    """Decorates a function, or a class and all its methods."""
    methods = inspect.getmembers(declared, inspect.isfunction) if inspect.isclass(declared) else []
    _declared.update({id(part): part for part in (declared, *(method for _, method in methods))})
    return declared


def is_pure(part: Any) -> bool:
    """Of a function; or of a module or an optimizer, and the methods that do its work."""
    methods = [getattr(part, name) for name in ("forward", "step", "rule") if hasattr(part, name)]
    pieces = [type(part), *(getattr(m, "__func__", m) for m in methods)] if methods else [part]
    return all(id(piece) in _declared for piece in pieces)
