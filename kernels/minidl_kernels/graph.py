"""What a back end provides if it can record its work."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import get_ident
from typing import Any


class Graph(ABC):
    """Work that a device writes down once, and can then repeat."""

    @abstractmethod
    def recording(self) -> AbstractContextManager[None]:
        """New arrays are scratch space, which each launch reuses. A GPU computes nothing yet."""

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """Work as usual for a moment, in the middle of recording."""

    @abstractmethod
    def launch(self) -> None: ...


# By thread, the CPU's graph that is being recorded. Nearly always empty, which is quick to test.
recorders: dict[int, Any] = {}


def recorder() -> Any:
    return recorders.get(get_ident())


@contextmanager
def recorded_by(graph: Graph | None) -> Iterator[None]:
    previous = recorder()
    _set_recorder(graph)
    try:
        yield
    finally:
        _set_recorder(previous)


def _set_recorder(graph: Graph | None) -> None:
    if graph:
        recorders[get_ident()] = graph
    else:
        recorders.pop(get_ident(), None)
