"""Check a window's arguments against an image. Kernels trust what passes here."""

import math
from typing import Any

import numpy as np

from minidl.errors import ShapeError
from minidl_kernels import Pair, Shape, Window

Size = int | Pair
Padding = str | int | Pair | tuple[Pair, Pair]

LARGEST = 2**31 - 1  # of any one size, so that products of them stay exact in a kernel


def whole(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value <= LARGEST:
        raise ValueError(f"{name} must be from {least} to {LARGEST}, not {value}")
    return int(value)


def pair(value: Any, name: str, least: int = 1) -> Pair:
    """One number, or (rows, columns)."""
    values = value if isinstance(value, tuple | list) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{name} must be one number or two, not {value!r}")
    return whole(values[0], name, least), whole(values[1], name, least)


def check_images(shape: Shape) -> None:
    if len(shape) != 4:
        hint = "; add the missing axis, as in x[None] or x[..., None]" if len(shape) == 3 else ""
        raise ShapeError(f"expected (batch, height, width, channels), got shape {shape}{hint}")
    if 0 in shape[1:]:
        raise ShapeError(f"images of shape {shape} are empty")


def layout_hint(shape: Shape) -> str:
    """For error messages about an input whose channels seem to come first."""
    if len(shape) == 4 and shape[1] in (1, 3, 4) and min(shape[2:]) > 4:
        return NCHW
    return ""


NCHW = "; this looks like NCHW, but images are NHWC: use x.transpose(0, 2, 3, 1)"


def window_over(shape: Shape, size: Size, stride: Size, padding: Padding, dilation: Size) -> Window:
    check_images(shape)
    window = Window(pair(size, "the size"), pair(stride, "stride"), pair(dilation, "dilation"))
    rows, columns = (_margins(padding, window, shape[1 + axis], axis) for axis in (0, 1))
    window = window._replace(before=(rows[0], columns[0]), after=(rows[1], columns[1]))
    if min(window.output_shape(shape, 1)[1:]) < 1:
        raise ShapeError(
            f"a window of {window.span(0)}x{window.span(1)} does not fit in images of shape "
            f"{shape} with padding {padding!r}{layout_hint(shape)}"
        )
    return window


def _margins(padding: Padding, window: Window, length: int, axis: int) -> Pair:
    """The padding before and after one axis."""
    if padding == "same":  # as in TensorFlow: ceil(length / stride) outputs, the odd pixel last
        last_start = (math.ceil(length / window.stride[axis]) - 1) * window.stride[axis]
        total = max(last_start + window.span(axis) - length, 0)
        return total // 2, total - total // 2
    if isinstance(padding, str):
        if padding != "valid":
            raise ValueError(f'padding must be "valid", "same" or numbers, not {padding!r}')
        return 0, 0
    per_axis = isinstance(padding, tuple | list) and len(padding) == 2
    if not per_axis and np.iterable(padding):
        raise ValueError(f"padding must be one number or two, not {padding!r}")
    return pair(padding[axis] if per_axis else padding, "padding", 0)  # type: ignore[index]
