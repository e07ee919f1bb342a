"""Compile a function once per machine.

Numba's cache notices edits only to the function's own file, and two processes that add variants
to one index can mix them up. So every variant is compiled under a name of its own, which holds a
hash of all the kernel sources and of what sets that variant apart.
"""

import contextlib
import hashlib
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.errors import NumbaError

from minidl_kernels.cpu.jit import target

lock = threading.RLock()  # held while compiling


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


_PACKAGE = Path(__file__).parents[2]
_SOURCE_HASH = _digest([path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))])


def compile_cached(compiler: Callable[..., Any], function: Any, variant: Any) -> Any:
    """`compiler(cache=...)(function)`, from the cache if it is there."""
    machine = target.FEATURES, target.VECTOR_BYTES, target.TILE_VECTORS, numba.config.CPU_NAME
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = f"{function.__name__}_minidl_{_SOURCE_HASH}_{_digest(variant, machine)}"
    folder = _cache_folder(function.__code__.co_filename)
    if folder is None:
        _log_once(
            "kernels cannot be cached, which takes a source file and a writable NUMBA_CACHE_DIR"
        )
        return compiler(cache=False)(renamed)
    pattern = f"*{renamed.__qualname__}*"
    if not any(folder.glob(pattern)):
        _log_once("compiling kernels for this CPU; each is compiled only once")
        _prune(folder)
    for _ in range(2):  # from the cache as it is, and then into a fresh entry
        try:
            return compiler(cache=True)(renamed)
        except NumbaError:  # the kernel itself is at fault
            raise
        except Exception:  # unpickling a damaged file can raise anything
            _delete(folder.glob(pattern))
    _log_once(f"kernels cannot be cached in {folder}: free some space, or set NUMBA_CACHE_DIR")
    return compiler(cache=False)(renamed)


def _cache_folder(source: str | Path) -> Path | None:
    """Where Numba would cache a function from this file, or None if it has nowhere to write."""
    probe = FunctionType((lambda: None).__code__.replace(co_filename=str(source)), globals())
    try:
        return Path(numba.njit(cache=True)(probe).stats.cache_path)
    except RuntimeError:
        return None


@cache
def _log_once(message: str) -> None:
    print(f"minidl: {message}", file=sys.stderr)


@cache
def _prune(folder: Path) -> None:
    """Delete what other versions left, also in folders where this version has no kernel."""
    others = map(_cache_folder, (_PACKAGE / "cpu").rglob("__init__.py"))
    for each in {folder, *filter(None, others)}:
        _delete(path for path in each.glob("*_minidl_*") if _SOURCE_HASH not in path.name)


def _delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
