"""Choose between tensors, value by value. Their ops are in core/selection.py, beside `clip`'s."""

from typing import Any

from minidl.checks import NUMBERS
from minidl.core.graph import Op
from minidl.core.selection import Maximum, Minimum, Where
from minidl.core.tensor import Tensor, apply, as_operands, as_tensor


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where the condition is true, and `b` elsewhere. All three broadcast."""
    like = next((x for x in (a, b, condition) if isinstance(x, Tensor)), None)
    condition = as_tensor(condition, like)
    if isinstance(a, NUMBERS) and isinstance(b, NUMBERS):  # NumPy would make two floats float64
        a = as_tensor(float(a), condition)
    return apply(Where(), *as_operands([condition, a, b], condition if like is None else like))


def maximum(a: Any, b: Any) -> Tensor:
    """The larger of each pair. NaN wins."""
    return _apply_to_pair(Maximum(), a, b)


def minimum(a: Any, b: Any) -> Tensor:
    """The smaller of each pair. NaN wins."""
    return _apply_to_pair(Minimum(), a, b)


def _apply_to_pair(op: Op, a: Any, b: Any) -> Tensor:
    a = a if isinstance(b, Tensor) else as_tensor(a)
    return apply(op, *as_operands([a, b], a if isinstance(a, Tensor) else b))
