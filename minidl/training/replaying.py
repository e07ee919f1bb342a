"""Capture that nobody asked for. A replay skips Python, so only minidl's own code qualifies."""

from collections.abc import Callable
from functools import partial
from typing import Any

from minidl.capturing import Captured
from minidl.errors import CaptureError
from minidl.nn import Module
from minidl.tasks import run_model
from minidl.tensor import Tensor

WORTHWHILE = 5  # batches from which a recording pays for itself


def is_ours(part: Any) -> bool:
    """Whether minidl defines this function; or this module or optimizer, and what it runs."""
    functions = [getattr(part, name) for name in ("forward", "step", "rule") if hasattr(part, name)]
    # Not a function's `__module__`, which a decorator copies.
    origins = [getattr(f, "__globals__", {}).get("__name__", "") for f in functions or [part]]
    origins += [type(part).__module__] * bool(functions)
    return all(origin.startswith("minidl.") for origin in origins)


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
