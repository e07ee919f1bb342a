"""Join, split, pad and flatten tensors."""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minidl.checks import check_int
from minidl.core.graph import Gradients, Op, grad_mode
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl.ops.resampling import pad_with_pixels
from minidl.runtime.numpy_calls import any_requires_grad
from minidl.runtime.storage import Pieces
from minidl_kernels import Array, Pair, Window

PAD_MODES = {mode: mode for mode in ("constant", "reflect", "symmetric", "edge", "wrap")}
PAD_MODES |= {"replicate": "edge", "circular": "wrap"}  # PyTorch's names


class Concatenate(Op):
    keeps_probabilities = True

    def __init__(self, axis: int) -> None:
        self.axis, self.reads_along = axis, (axis,)

    def forward(self, *parts: Array) -> Array:
        self.cuts = [0, *accumulate(part.shape[self.axis] for part in parts)]
        return self.backend.concatenate(parts, self.axis)

    def backward(self, grad: Array) -> Gradients:
        pairs = zip(pairwise(self.cuts), self.needs_grad)
        return [self.backend.cut(grad, self.axis, *ends) if need else None for ends, need in pairs]


class Split(Op):
    """The node that the parts of a `split` share, where their gradients are joined just once."""

    rearranges = elementwise = True

    def __init__(self, indices_or_sections: Any, axis: int, parts: int) -> None:
        self.indices_or_sections = np.asarray(indices_or_sections).tolist()
        self.axis, self.parts = axis, parts

    def forward(self, x: Array) -> Array:
        return x

    def backward(self, grad: Any) -> Gradients:
        return [grad.compute()]


class Part(Op):
    rearranges = True

    def __init__(self, axis: int, cuts: list[int], number: int) -> None:
        self.axis, self.cuts, self.number = axis, cuts, number

    def forward(self, x: Array) -> Array:
        return self.backend.cut(x, self.axis, *self.cuts[self.number : self.number + 2])

    def backward(self, grad: Array) -> Any:
        return [Pieces(self.backend, self.axis, self.cuts, {self.number: grad})]


class Pad(Op):
    keeps_probabilities = True

    def __init__(self, widths: list[Pair], value: float) -> None:
        self.widths, self.value = widths, value
        self.reads_along = tuple(axis for axis, sides in enumerate(widths) if any(sides))
        if len(widths) == 4 and not any(widths[0]):  # images: as a padded window of one pixel
            before, after = zip(*widths[1:3])
            self.window = Window((1, 1), before=before, after=after)

    def forward(self, x: Array) -> Array:
        sides = list(zip(x.shape, self.widths))
        self.inside: Any = tuple(slice(before, before + n) for n, (before, _) in sides)
        y = self.backend.full(tuple(n + sum(both) for n, both in sides), self.value, x.dtype)
        self.backend.overwrite(y[(*self.inside, ...)], x)
        return y

    def backward(self, grad: Array) -> Gradients:
        return [grad[(*self.inside, ...)]]


def concatenate(tensors: Iterable[Any], axis: int = 0) -> Tensor:
    """Join along an existing axis."""
    parts = _parts(tensors)
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ShapeError(f"cannot join shapes {[x.shape for x in parts]} along axis {axis}")
    return apply(Concatenate(axis), *parts)


def stack(tensors: Iterable[Any], axis: int = 0) -> Tensor:
    """Join along a new axis."""
    parts = _parts(tensors)
    shape, axis = parts[0].shape, normalize_axis_index(axis, parts[0].ndim + 1)
    if any(x.shape != shape for x in parts):
        raise ShapeError(f"cannot stack the different shapes {[x.shape for x in parts]}")
    return concatenate([x.reshape(*shape[:axis], 1, *shape[axis:]) for x in parts], axis)


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """As `np.split`: into so many equal parts, or at each of a list of positions."""
    x, cuts = as_tensor(x), indices_or_sections
    axis = normalize_axis_index(axis, x.ndim)
    if not np.iterable(cuts):
        size, rest = divmod(x.shape[axis], check_int(cuts, "the number of parts"))
        if rest or not size:
            raise ShapeError(
                f"axis {axis} of shape {x.shape} does not split into {cuts} equal parts"
            )
        cuts = range(size, x.shape[axis], size)
    cuts = [0, *(slice(cut).indices(x.shape[axis])[1] for cut in cuts), x.shape[axis]]
    if cuts != sorted(cuts):
        raise ValueError(f"the positions to split at must be in order, not {indices_or_sections}")
    whole = apply(Split(indices_or_sections, axis, len(cuts) - 1), x)
    return [apply(Part(axis, cuts, number), whole) for number in range(len(cuts) - 1)]


def pad(x: Any, widths: Any, *, mode: str = "constant", value: float = 0) -> Tensor:
    """As in `np.pad`, `widths` is (before, after) for each axis, or for all.

    `mode` is "constant", which pads with `value`; or "reflect", "symmetric", "edge" or "wrap".
    """
    x, table = as_tensor(x), np.asarray(widths)
    if mode not in PAD_MODES:
        raise ValueError(f"unknown mode {mode!r}: choose from {list(PAD_MODES)}")
    if mode != "constant" and value:
        raise ValueError(f"mode {mode!r} pads with the tensor's own values, so it takes no `value`")
    if table.dtype.kind not in "iu" or (table < 0).any():
        raise ValueError(f"widths must be whole numbers from 0, not {widths!r}")
    if grad_mode.enabled and any_requires_grad(value):
        raise TypeError("pad would drop this gradient: use md.pad(x - value, widths) + value")
    if table.shape not in [(), (2,), (1, 2), (x.ndim, 2)]:
        raise ShapeError(f"widths {widths!r} do not give (before, after) for shape {x.shape}")
    sides = [(before, after) for before, after in np.full((x.ndim, 2), table).tolist()]
    if mode != "constant":
        return pad_with_pixels(x, sides, PAD_MODES[mode])
    return apply(Pad(sides, float(value)), x)


def flatten(x: Any) -> Tensor:
    """One row for each item of the batch."""
    x = as_tensor(x)
    if not x.shape:
        raise ShapeError("flatten needs a batch, got shape ()")
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))  # type: ignore[no-any-return]


def _parts(tensors: Iterable[Any]) -> list[Tensor]:
    values = list(tensors)
    if not values:
        raise ValueError("there are no tensors to join")
    like = next((x for x in values if isinstance(x, Tensor)), None)
    return [as_tensor(x, like) for x in values]
