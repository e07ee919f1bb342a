"""What ops must say so that `capture` can replay a step without running its Python.

Outside a captured step these functions only do the obvious thing, at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, Literal

from numpy.typing import DTypeLike

from minidl.errors import CaptureError
from minidl_kernels import Array, Backend, Graph, Shape

Use = Literal["made", "read", "written"]


class Watcher:
    """Follows one call of a step. If it has a graph, the device only writes its work down."""

    graph: Graph | None = None
    chores: list[Callable[[], object]]  # what the host must do before each replay

    def note(self, tensor: Any, use: Use) -> None:
        raise NotImplementedError


watchers: dict[int, Watcher] = {}  # by thread. Nearly always empty, which is quick to test


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    watchers[get_ident()] = watcher
    try:
        yield
    finally:
        del watchers[get_ident()]


def is_watched() -> bool:
    return get_ident() in watchers


def note(tensor: Any, use: Use) -> None:
    if watcher := watchers.get(get_ident()):
        watcher.note(tensor, use)


def recorder() -> Watcher | None:
    watcher = watchers.get(get_ident())
    return watcher if watcher and watcher.graph else None


def every_time(chore: Callable[[], object]) -> None:
    """Do something on the host, such as a check."""
    if watcher := recorder():
        watcher.chores.append(chore)
    else:
        chore()


def fresh(backend: Backend, shape: Shape, dtype: DTypeLike, make: Callable[[], Array]) -> Array:
    """`make()` on the device, for values that differ from step to step."""
    watcher = recorder()
    if not (watcher and watcher.graph):
        return backend.upload(make(), dtype)
    if not backend.captures:
        raise CaptureError(f"part of it runs on the {backend.device}")
    with watcher.graph.paused():
        array = backend.empty(shape, dtype)
    watcher.chores.append(lambda: backend.overwrite(array, make()))
    return array
