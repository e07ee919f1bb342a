"""How Python functions are compiled: into a kernel, or with an address of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
from numba.core import types
from numba.extending import models, register_model

from minidl_kernels import threads
from minidl_kernels.cpu.jit import caching

Pointer = Any
MIN_PARALLEL_CYCLES = 8_000  # sharing less work than this gains nothing

_OPTIONS = {"error_model": "numpy", "_nrt": False}

# For functions that kernels call. Neither leaves a call in the machine code. A `helper` is compiled
# once and inlined by LLVM. An `inline` function is pasted into each caller before types are
# inferred, so its constant arguments stay constants, but each use is compiled anew.
helper: Any = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS
)
inline: Any = numba.njit(inline="always")


class Static(NamedTuple):
    """An argument that is compiled in. Each distinct value is a kernel of its own."""

    value: Any


class StaticType(types.Dummy):
    """A Numba type that carries a `Static` value, so that an intrinsic can read it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Static({value!r})")

    @property
    def mangling_args(self) -> tuple[str, tuple[int]]:
        return "Static", (hash(self.name) % 2**63,)  # keeps symbol names short


register_model(StaticType)(models.OpaqueModel)


def team_for(cycles: float) -> int:
    """The thread count (in OpenMP's words, the team size) for about this much work."""
    return threads.count() if cycles > MIN_PARALLEL_CYCLES else 1


@helper
def share(thread_id: int, num_threads: int, count: int) -> tuple[int, int]:
    """Where one thread's part of `count` items starts and stops."""
    return count * thread_id // num_threads, count * (thread_id + 1) // num_threads


_compiled: dict[tuple[Any, ...], Any] = {}


def compile_function(function: Callable[..., None], *argument_types: Any) -> int:
    """The address of its machine code, which is called as a C function is."""
    key, signature = (function, *argument_types), types.void(*argument_types)
    with caching.lock:
        if key not in _compiled:
            compiler = partial(numba.cfunc, signature, **_OPTIONS)
            _compiled[key] = caching.compile_cached(compiler, function, str(signature))
    return int(_compiled[key].address)
