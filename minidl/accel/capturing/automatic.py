"""Automatic capture in evaluate and predict.

A replay skips the step's Python, so this captures only code that is declared pure.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from minidl.accel.capturing.captured import Captured
from minidl.nn import Module
from minidl.runtime.purity import is_pure

MIN_BATCHES = 5  # batches from which a recording pays for itself
KEPT_PLANS = 3  # for a model, between calls. Each has its own copy of the prepared weights

Forward = Callable[..., Any]

_kept: "weakref.WeakKeyDictionary[Module, Captured]" = weakref.WeakKeyDictionary()


def for_batches(run: Forward, model: Module, count: int) -> Forward:
    """The quickest way to `run(model, *inputs)` in evaluation mode, on so many batches."""
    forward = partial(_evaluate, run, weakref.ref(model))
    return Captured(forward, automatic=True) if count >= MIN_BATCHES else forward


def for_calls(run: Forward, model: Module, count: int) -> Forward:
    """The same, where more calls may follow. The CPU's graphs hold no scratch, so they are kept."""
    if not is_pure(model):
        return for_batches(run, model, count)
    if model.device != "cpu":
        _kept.pop(model, None)  # they hold the weights that it had there
        return for_batches(run, model, count)
    if model not in _kept:
        _kept[model] = Captured(for_batches(run, model, 0), automatic=True, max_plans=KEPT_PLANS)
    return _kept[model]


def _evaluate(run: Forward, model: Any, *inputs: Any) -> Any:
    with model().evaluating():
        return run(model(), *inputs)
