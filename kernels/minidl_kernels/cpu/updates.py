"""An optimizer's step: its rule, compiled into one pass over each weight and its state."""

from collections.abc import Callable, Sequence

import numpy as np

from minidl_kernels import threads
from minidl_kernels.cpu.elementwise import fused_loop
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.graph import on_host, recorded
from minidl_kernels.cpu.products import dense
from minidl_kernels.formulas import flush_subnormals, from_factors
from minidl_kernels.interface import Array, Formula, Update
from minidl_kernels.reference import ReferenceBackend
from minidl_kernels.tracing import is_elementwise

GRAD_CHUNK = 1 << 20  # elements of a gradient that stay in the cache until the update reads them


def update_all(rule: Formula, changes: Sequence[Update], settings: Array) -> None:
    first = changes[0]
    if not is_elementwise(rule, first.state, settings.shape[1]):
        return _numpy_update(rule, [tuple(change) for change in changes], settings)
    rule = flush_subnormals(rule)
    for (weight, grad, state), numbers in zip(changes, _numbers(settings, first.weight.dtype)):
        if isinstance(grad, tuple):
            _update_from_factors(rule, weight, *grad, state, numbers)
        else:
            _update(rule, weight, [grad], state, numbers)


_numpy_update: Callable[..., None] = recorded(ReferenceBackend().update_all)


@on_host
def _numbers(settings: Array, dtype: np.dtype[np.floating]) -> Array:
    """With the last argument that `flush_subnormals` takes."""
    numbers = np.full((len(settings), settings.shape[1] + 1), np.finfo(dtype).tiny, dtype)
    numbers[:, :-1] = settings
    return numbers


def _update_from_factors(
    rule: Formula, weight: Array, x: Array, grad: Array, state: Sequence[Array], numbers: Array
) -> None:
    """The gradient is `x.T @ grad`, and is never stored whole."""
    if 0 < len(x) <= dense.MAX_SKINNY_ROWS and weight.shape[1] >= 64:
        terms = [*contiguous(x)[:, :, None], *contiguous(grad)]
        return _update(from_factors(rule, len(x)), weight, terms, state, numbers)
    step = max(GRAD_CHUNK // weight.shape[1], 1)
    for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
        part = dense.matmul(contiguous(x[:, rows]).T, grad)
        _update(rule, weight[rows], [part], [slot[rows] for slot in state], numbers)


def _update(
    rule: Formula, weight: Array, grads: Sequence[Array], state: Sequence[Array], numbers: Array
) -> None:
    if not weight.size:
        return
    arrays = [weight, *grads, *state]
    shapes = *[x.shape or (1,) for x in arrays], *[None] * len(numbers)
    loop = fused_loop.prepare(rule, shapes, shapes[0], weight.dtype, None, threads.count())
    assert loop
    loop(arrays, [weight, *state], numbers)
