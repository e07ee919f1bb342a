"""Turn an elementwise formula into a list of steps that a back end can compile.

The formula is called once on symbols, which write down what is done to them.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minidl_kernels.formulas import Formula, flush_subnormals

ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "maximum", "minimum", "where")
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
LOGIC = ("bitwise_and", "bitwise_or", "invert")
FUNCTIONS = ("absolute", "sign", "sqrt", "exp", "log", "tanh", "erfc")

Step = tuple[Any, ...]  # ("input", 0), ("constant", 0.5), or ("add", a step, another step)


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # positions in `steps`


class Symbol(NDArrayOperatorsMixin):
    def __init__(self, steps: list[Step], *step: Any) -> None:
        self.steps, self.position = steps, len(steps)
        steps.append(step)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> "Symbol":
        return self.record(ufunc.__name__ if method == "__call__" else method, operands)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, operands: Any, keywords: Any
    ) -> "Symbol":
        if keywords:
            raise TypeError(f"a formula cannot pass keywords to np.{function.__name__}")
        return self.record(function.__name__, operands)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its values: use np.where")

    def record(self, name: str, operands: Sequence[Any]) -> "Symbol":
        if name == "power" and isinstance(operands[1], int) and operands[1] == 2:
            name, operands = "multiply", (self, self)
        if name == "log1p":  # log(1 + x), plus what rounding the sum has lost
            rounded = 1 + self
            lost = np.where((rounded > 0) & (rounded < 2), (self - (rounded - 1)) / rounded, 0)
            return np.log(rounded) + lost  # type: ignore[no-any-return]
        if name not in ARITHMETIC + COMPARISONS + LOGIC + FUNCTIONS:
            known = ", ".join(ARITHMETIC + COMPARISONS + LOGIC + FUNCTIONS)
            raise TypeError(f"a formula cannot use np.{name}; it can use {known}")
        return Symbol(self.steps, name, *(_position(self.steps, value) for value in operands))


def rounded(x: Any) -> Any:
    """Round a product before anything is added to it, as storing it in an array would."""
    if isinstance(x, Symbol) and (step := x.steps[x.position])[0] == "multiply":
        return Symbol(x.steps, "rounded_multiply", *step[1:])
    return x


def _position(steps: list[Step], value: Symbol | float) -> int:
    symbol = value if isinstance(value, Symbol) else Symbol(steps, "constant", float(value))
    return symbol.position


_by_code: dict[int, Formula] = {}


def canonical(formula: Formula) -> Formula:
    """Each run of a `lambda` line makes a new function. Give the first, for caches."""
    if type(formula) is not FunctionType or formula.__closure__ or formula.__defaults__:
        return formula
    return _by_code.setdefault(id(formula.__code__), formula)


@lru_cache(maxsize=1024)
def trace(formula: Formula, arguments: int) -> Program:
    steps: list[Step] = []
    results = formula(*(Symbol(steps, "input", i) for i in range(arguments)))
    results = results if isinstance(results, tuple | list) else [results]
    positions = tuple(_position(steps, result) for result in results)
    return Program(tuple(steps), positions)


@lru_cache(maxsize=1024)
def is_traceable(formula: Formula, arguments: int) -> bool:
    """Whether a formula uses only what can be compiled, and gives numbers rather than truths."""
    try:
        program = trace(formula, arguments)
    except (TypeError, AttributeError):  # the second is for an array's own, such as `x.sum()`
        return False
    return all(program.steps[i][0] not in COMPARISONS + LOGIC for i in program.results)


def is_elementwise(rule: Formula, state: Sequence[Any], settings: int) -> bool:
    """Whether an optimizer's rule can be compiled. One that takes a norm, say, cannot."""
    return is_traceable(flush_subnormals(rule), 2 + len(state) + settings + 1)
