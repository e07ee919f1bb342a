"""What a run shows while it goes, and how it hears Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minidl.training.history import History
from minidl.training.metrics import RunningMetrics


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress_bar(title: str, total: int, verbose: bool | None) -> Iterator[Any]:
    """A tqdm bar that counts images; None unless a terminal or notebook would show it."""
    if verbose is False or not _is_interactive():
        yield None
        return
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    layout = "{desc} {bar} {remaining} left, {rate_noinv_fmt}{postfix}"
    style = {"unit": " images", "bar_format": layout, "mininterval": 0, "miniters": 1}
    with tqdm(desc=title, total=total, leave=False, **style) as bar:
        yield bar


def show_metrics(bar: Any, metrics: RunningMetrics) -> None:
    if bar is None:
        return
    accuracy = "" if metrics.accuracy is None else f", accuracy {metrics.accuracy:.3f}"
    bar.set_postfix_str(f"loss {metrics.loss:.4f}{accuracy}", refresh=False)
    bar.update(metrics.samples - bar.n)


def print_line(message: str, verbose: bool | None) -> None:
    if _is_interactive() if verbose is None else verbose:
        print(message, flush=True)


def epoch_line(history: History, epochs: int) -> str:
    parts = [f"{name} {values[-1]:.4f}" for name, values in history.curves().items()]
    number = f"{history.epochs:>{len(str(epochs))}}/{epochs}"
    return "  ".join([f"epoch {number}", *parts, f"{history.seconds[-1]:.1f} s"])


class DeferredInterrupts:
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
        signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_signal(self, *_: object) -> None:
        if self.pressed or not self.holding:
            raise KeyboardInterrupt
        self.pressed = True

    def __enter__(self) -> None:
        self.holding = True

    def __exit__(self, error: object, *_: object) -> None:
        self.holding = False
        if self.pressed and error is None:
            raise KeyboardInterrupt
