"""Automatic capture in fit, evaluate and predict.

A replay skips the step's Python, so this captures only code that is declared pure.
"""

from collections.abc import Callable
from typing import Any

from minidl.accel.capturing.captured import Captured
from minidl.core.tensor import Tensor
from minidl.errors import CaptureError
from minidl.runtime.purity import is_pure

MIN_BATCHES = 5  # batches from which a recording pays for itself


class CapturedIfPure:
    """A function that is captured if it can be, and if each module and optimizer in it is pure."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.captured: Captured | None = Captured(function, may_skip=is_pure)

    def __call__(self, x: Tensor, *rest: Tensor) -> Any:
        if self.captured and x.backend.captures:
            try:
                return self.captured(x, *rest)
            except CaptureError:
                self.captured = None
        return self.function(x, *rest)


def for_batches(forward: Callable[..., Tensor], count: int) -> Callable[..., Tensor]:
    """The quickest way to run `forward` on so many batches."""
    return CapturedIfPure(forward) if count >= MIN_BATCHES else forward
