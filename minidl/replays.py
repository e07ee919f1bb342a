"""What the engine must say so that `capture` can replay a step without running its Python.

Outside a captured step these functions only do the obvious thing, at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, Literal

from numpy.typing import DTypeLike

from minidl.errors import CaptureError
from minidl_kernels import Array, Backend, Graph, Shape

# A tensor is made, read or written. A module or an optimizer is consulted.
Use = Literal["made", "read", "written", "consulted"]
Chore = Callable[[], object]


class Watcher:
    """Follows one call of a step."""

    def note(self, what: Any, use: Use) -> None:
        raise NotImplementedError


class Recorder(Watcher):
    """Follows the call in which the device only writes its work down."""

    graph: Graph
    chores: list[Chore]  # what the host must do before each replay
    late_chores: list[Chore]  # and after those, since they cannot be taken back


watchers: dict[int, Watcher] = {}  # by thread. Nearly always empty, which is quick to test


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    watchers[get_ident()] = watcher
    try:
        yield
    finally:
        del watchers[get_ident()]


def current() -> Watcher | None:
    return watchers.get(get_ident())


def note(what: Any, use: Use) -> None:
    if watcher := current():
        watcher.note(what, use)


def refuse(reason: str) -> None:
    """What comes next could not be replayed."""
    if isinstance(current(), Recorder):
        raise CaptureError(reason)


def every_time(check: Chore) -> None:
    if isinstance(recorder := current(), Recorder):
        recorder.chores.append(check)
    else:
        check()


def fresh(
    backend: Backend, shape: Shape, dtype: DTypeLike, make: Callable[[], Array], late: bool = False
) -> Array:
    """`make()` on the device, for values that differ from step to step."""
    if not isinstance(recorder := current(), Recorder):
        return backend.upload(make(), dtype)
    if not backend.captures:
        refuse(f"part of it runs on the {backend.device}")
    with recorder.graph.paused():
        array = backend.empty(shape, dtype)
    chores = recorder.late_chores if late else recorder.chores
    chores.append(lambda: backend.overwrite(array, make()))
    return array
