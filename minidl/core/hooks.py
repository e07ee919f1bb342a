"""Attach code to the hook in `apply`, to watch every op or to run it some other way.

    def log(run, op, inputs):
        print(op.name)
        return run(op, inputs)

`run` is whatever the hook held before, so the wrapper attached last is called first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

from minidl.core.graph import Op
from minidl.core.tensor import Hook, Tensor, hook

Run = Callable[[Op, Sequence[Any]], Tensor]
Wrapper = Callable[[Run, Op, Sequence[Any]], Tensor]


def install(wrapper: Wrapper) -> None:
    """For good, and in every thread."""
    Hook.run = MethodType(wrapper, Hook.run)  # as `partial`, but quicker to call


@contextmanager
def attached(wrapper: Wrapper) -> Iterator[None]:
    """For a while, and in this thread only."""
    previous, hook.run = hook.run, MethodType(wrapper, hook.run)
    try:
        yield
    finally:
        hook.run = previous


def any_attached() -> bool:
    return hook.run is not Hook.run
