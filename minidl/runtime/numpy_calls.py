"""NumPy may read a tensor. It may not compute with one in a way that drops its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.runtime.storage import Storage

# These only call the tensor's own methods, which keep the graph.
USE_METHODS = {np.transpose, np.moveaxis, np.flip}
# These give floats, but none that a gradient should flow through.
ONLY_READ = {np.zeros_like, np.ones_like, np.empty_like, np.full_like}
ONLY_READ |= {np.histogram, np.histogram2d, np.histogram_bin_edges, np.unique, np.round, np.around}
ONLY_READ |= {np.atleast_1d, np.broadcast_arrays}  # as `asarray`: Matplotlib reads through them
EQUIVALENTS = {
    "where": "mask * a + (1 - mask) * b",
    "norm": "(x**2).sum().sqrt()",
    "clip": "low + md.relu(x - low) - md.relu(x - high)",
    "var": "((x - x.mean())**2).mean()",
    "std": "((x - x.mean())**2).mean().sqrt()",
    "min": "-(-x).max()",
    **dict.fromkeys(("dot", "einsum", "inner", "outer", "tensordot"), "a @ b"),
    **dict.fromkeys(("ravel", "squeeze", "expand_dims", "reshape"), "x.reshape"),
    **dict.fromkeys(("hstack", "vstack", "dstack", "concatenate"), "md.concatenate"),
    **{name: f"x.{name}" for name in ("sum", "mean", "max", "transpose")},
    **{name: f"md.{name}" for name in ("stack", "pad")},
}


def call(
    function: Any, arguments: tuple[Any, ...], options: dict[str, Any], grad_enabled: bool
) -> Any:
    """`function(*arguments, **options)`, for a NumPy function that was given a tensor."""
    if function in USE_METHODS:
        result = function.__wrapped__(*arguments, **options)
    else:
        result = function(*_read(arguments), **dict(zip(options, _read([*options.values()]))))
    drops = function not in ONLY_READ and _holds(result, _is_float)
    if drops and grad_enabled and any_requires_grad([arguments, *options.values()]):
        name = function.__name__
        raise TypeError(
            f"{function.__module__}.{name} would drop this tensor's gradient: use "
            f"{EQUIVALENTS.get(name, 'tensor ops or an md.Function')}, or pass x.numpy() if you "
            "only want the values"
        )
    return result


def check_list(values: Any) -> None:
    """NumPy would read a list of tensors as plain numbers."""
    if isinstance(values, list | tuple) and any_requires_grad(values):
        raise TypeError(
            "a list of tensors would drop their gradients: join them with md.stack, or detach() "
            "them if you only want the values"
        )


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
