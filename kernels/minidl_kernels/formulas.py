"""Formulas that are made from other formulas. Each is made once, so that it is compiled once."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

# Elementwise arithmetic, written with operators and NumPy's functions (see `tracing.py`).
# A back end may call it on whole arrays, or compile it into one pass over them. It is compiled
# only once, so pass whatever varies as an argument.
Formula = Callable[..., Any]


@cache
def flush_subnormals(rule: Formula) -> Formula:
    """An update rule that also zeroes any state smaller than one last argument.

    A decaying average would otherwise become subnormal, which many CPUs compute very slowly.
    """

    def formula(*arguments: Any) -> Any:
        weight, *state = rule(*arguments[:-1])
        return weight, *(np.where(abs(value) < arguments[-1], 0, value) for value in state)

    return formula


@cache
def from_factors(rule: Formula, rank: int) -> Formula:
    """The rule, with its gradient given as `rank` columns and as many rows."""

    def formula(weight: Any, *rest: Any) -> Any:
        first, *others = (column * row for column, row in zip(rest[:rank], rest[rank:]))
        return rule(weight, sum(others, first), *rest[2 * rank :])

    return formula


@cache
def some_results(formula: Formula, start: int, stop: int | None) -> Formula:
    return lambda *operands: formula(*operands)[start:stop]


@cache
def twice(formula: Formula) -> Formula:
    """Its result two times over: to be stored, and to be summed."""
    return lambda *operands: [formula(*operands)] * 2
