"""What a run shows while it goes, and how it hears Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minidl.training.history import History
from minidl.training.metrics import Tally


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress_bar(title: str, total: int, verbose: bool | None) -> Iterator[Any]:
    """A tqdm bar that counts images; None unless a terminal or notebook would show it."""
    if verbose is False or not _watched():
        yield None
        return
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    layout = "{desc} {bar} {remaining} left, {rate_noinv_fmt}{postfix}"
    style = {"unit": " images", "bar_format": layout, "mininterval": 0, "miniters": 1}
    with tqdm(desc=title, total=total, leave=False, **style) as bar:
        yield bar


def show_tally(bar: Any, tally: Tally) -> None:
    if bar is None:
        return
    accuracy = "" if tally.accuracy is None else f", accuracy {tally.accuracy:.3f}"
    bar.set_postfix_str(f"loss {tally.loss:.4f}{accuracy}", refresh=False)
    bar.update(tally.samples - bar.n)


def say(message: str, verbose: bool | None) -> None:
    if _watched() if verbose is None else verbose:
        print(message, flush=True)


def epoch_line(history: History, epochs: int) -> str:
    parts = [f"{name} {values[-1]:.4f}" for name, values in history.curves().items()]
    number = f"{history.epochs:>{len(str(epochs))}}/{epochs}"
    return "  ".join([f"epoch {number}", *parts, f"{history.seconds[-1]:.1f} s"])


class Interrupts:
    """Inside `with`, Ctrl-C waits for the block's end, so that no step is left half done.

    A second Ctrl-C does not wait.
    """

    holding = pressed = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()
        if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield  # the signal is somebody else's
            return
        signal.signal(signal.SIGINT, self._hear)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _hear(self, *_: object) -> None:
        if self.pressed or not self.holding:
            raise KeyboardInterrupt
        self.pressed = True

    def __enter__(self) -> None:
        self.holding = True

    def __exit__(self, error: object, *_: object) -> None:
        self.holding = False
        if self.pressed and error is None:
            raise KeyboardInterrupt
