"""Tell a watcher which tensors a piece of code makes, reads and writes, in ops or outside them."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, Literal

# A tensor is made, read or written. A module is consulted, when its mode is looked up. A NumPy
# array is uploaded, when a tensor is made from it.
Access = Literal["made", "read", "written", "consulted", "uploaded"]


class Watcher:
    dry_run = False  # whether kernels are only being listed, so that no value can be read yet

    def note(self, what: Any, access: Access) -> None:
        raise NotImplementedError


watchers: dict[int, Watcher] = {}  # by thread. Nearly always empty, which is quick to test


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    watchers[get_ident()] = watcher
    try:
        yield
    finally:
        del watchers[get_ident()]


def note(what: Any, access: Access) -> None:
    if watcher := watchers.get(get_ident()):
        watcher.note(what, access)


def is_dry_run() -> bool:
    return bool((watcher := watchers.get(get_ident())) and watcher.dry_run)
