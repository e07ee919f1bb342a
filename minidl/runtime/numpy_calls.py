"""NumPy may read a tensor. It may not compute with one in a way that drops its gradient."""

import inspect
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

import numpy as np

from minidl.runtime.storage import Storage

# NumPy's functions that ops can stand in for. It is filled from ops/numpy_functions.py.
DIFFERENTIABLE: dict[Any, Callable[..., Any]] = {}
# These give floats, but none that a gradient should flow through.
ONLY_READ = {np.zeros_like, np.ones_like, np.empty_like, np.full_like}
ONLY_READ |= {np.histogram, np.histogram2d, np.histogram_bin_edges, np.unique, np.round, np.around}
ONLY_READ |= {np.atleast_1d, np.broadcast_arrays}  # as `asarray`: Matplotlib reads through them
EQUIVALENTS = {
    **dict.fromkeys(("dot", "einsum", "inner", "outer", "tensordot"), "a @ b"),
    **dict.fromkeys(("hstack", "vstack", "dstack"), "np.concatenate"),
}

REDUCING_CODE = "_wrapreduction", "_mean", "_var", "norm"  # NumPy's, behind sum, mean and so on
LIST_ADVICE = (
    "a list of tensors would drop their gradients: join them with md.stack, or detach() them if "
    "you only want the values"
)

_signature = cache(inspect.signature)


def call(
    function: Any, arguments: tuple[Any, ...], options: dict[str, Any], grad_enabled: bool
) -> Any:
    """`function(*arguments, **options)`, for a NumPy function that was given a tensor."""
    if _fits_an_op(function, arguments, options):
        result = DIFFERENTIABLE[function](*arguments, **options)
        if result is not NotImplemented:
            return result
    at_risk = grad_enabled and function not in ONLY_READ
    at_risk = at_risk and any_requires_grad([arguments, *options.values()])
    if at_risk and _holds(options.get("out"), _is_float):  # as in `array += tensor`
        raise _refusal(function)
    result = function(*_read(arguments), **dict(zip(options, _read([*options.values()]))))
    if at_risk and _holds(result, _is_float):
        raise _refusal(function)
    return result


def _fits_an_op(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if function not in DIFFERENTIABLE or isinstance(function, np.ufunc):
        return function in DIFFERENTIABLE and not options
    try:
        _signature(DIFFERENTIABLE[function]).bind(*arguments, **options)
    except TypeError:
        return False
    # Ops give floats, so labels are better left to NumPy.
    return _holds(
        [arguments, *options.values()], lambda x: isinstance(x, Storage) and x.dtype.kind == "f"
    )


def _refusal(function: Any) -> TypeError:
    name = function.__name__
    how = "called in this way " * (function in DIFFERENTIABLE)
    return TypeError(
        f"NumPy's {name} {how}would drop this tensor's gradient: use "
        f"{EQUIVALENTS.get(name, 'tensor ops or an md.Function')}, or pass x.numpy() if you only "
        "want the values"
    )


def check_list(values: Any) -> None:
    """NumPy would read a list of tensors as plain numbers."""
    if isinstance(values, list | tuple) and any_requires_grad(values):
        raise TypeError(LIST_ADVICE)


def check_reader(reader: FrameType) -> None:
    """NumPy asks no tensor in a list before it computes with them. It only reads each."""
    name = reader.f_code.co_name
    if name in REDUCING_CODE and reader.f_globals.get("__name__", "").startswith("numpy."):
        raise TypeError(LIST_ADVICE)


def any_requires_grad(value: Any) -> bool:
    return _holds(value, lambda x: getattr(x, "requires_grad", False))


def _holds(value: Any, test: Callable[[Any], bool]) -> bool:
    """Whether `test` is true of the value, or of anything in its nested lists and tuples."""
    if not isinstance(value, list | tuple):
        return test(value)
    if {*map(type, value)} <= {int, float, bool}:  # far quicker than a look at each number
        return False
    return any(_holds(item, test) for item in value)


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc"


def _read(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_read, value))
    return value.numpy() if isinstance(value, Storage) else value
