"""Capture that nobody asked for. A replay skips Python, so only minidl's own code qualifies."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from minidl.capturing import Captured
from minidl.errors import CaptureError
from minidl.nn import Module
from minidl.tensor import Tensor
from minidl.training.task import run_model

WORTHWHILE = 5  # batches from which a recording pays for itself


def is_ours(part: object) -> bool:
    """Whether minidl defines this function or object, and any function that has been set on it."""
    inner = filter(inspect.isroutine, getattr(part, "__dict__", {}).values())
    return all(str(getattr(x, "__module__", "")).startswith("minidl.") for x in (part, *inner))


class WhereSafe:
    """A function that is captured if it can be, and if it calls no module of the user's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.captured: Captured | None = Captured(function, admits=is_ours)

    def __call__(self, x: Tensor, *rest: Tensor) -> Any:
        if self.captured and x.backend.captures:
            try:
                return self.captured(x, *rest)
            except CaptureError:
                self.captured = None
        return self.function(x, *rest)


def forward_pass(model: Module, batches: int) -> Callable[[Tensor], Tensor]:
    """The model, to be run on so many batches."""
    run = partial(run_model, model)
    return WhereSafe(run) if batches >= WORTHWHILE else run
