"""Check a window's arguments against an image. Kernels trust what passes here."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from minidl.errors import ShapeError
from minidl_kernels import Pair, Shape, Window

Size = int | Pair
Padding = str | int | Pair | tuple[Pair, Pair]

LARGEST = 2**31 - 1  # of any one size, so that products of them stay exact in a kernel
MARGIN = 128  # any image may be padded this far, and a larger one by its own size
NCHW = "; this looks like NCHW, but images are NHWC: use x.transpose(0, 2, 3, 1)"


def whole(value: Any, name: str, least: int = 1) -> int:
    if type(value) is not int and not isinstance(value, np.integer):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value <= LARGEST:
        raise ValueError(f"{name} must be from {least} to {LARGEST}, not {value}")
    return int(value)


def pair(value: Any, name: str, least: int = 1) -> Pair:
    """One number, or (rows, columns)."""
    if not isinstance(value, (tuple, list)):
        return (whole(value, name, least),) * 2
    if len(value) != 2:
        raise ValueError(f"{name} must be one number or two, not {value!r}")
    return whole(value[0], name, least), whole(value[1], name, least)


def margins(padding: Any) -> str | tuple[Pair, Pair]:
    """The word "same", or (before, after) for the rows and for the columns."""
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise ValueError(f'padding must be "valid", "same" or numbers, not {padding!r}')
        return padding if padding == "same" else ((0, 0), (0, 0))
    if isinstance(padding, (tuple, list)) and len(padding) == 2:
        return pair(padding[0], "padding", 0), pair(padding[1], "padding", 0)
    return (pair(padding, "padding", 0),) * 2


def check_images(shape: Shape) -> None:
    if len(shape) != 4:
        hint = "; add the missing axis, as in x[None] or x[..., None]" if len(shape) == 3 else ""
        raise ShapeError(f"expected (batch, height, width, channels), got shape {shape}{hint}")
    if 0 in shape[1:]:
        raise ShapeError(f"images of shape {shape} are empty")


def layout_hint(shape: Shape) -> str:
    """For error messages about an input whose channels seem to come first."""
    return NCHW if len(shape) == 4 and shape[1] in (1, 3, 4) and min(shape[2:]) > 4 else ""


def window_over(shape: Shape, size: Size, stride: Size, padding: Padding, dilation: Size) -> Window:
    steps = pair(size, "the size"), pair(stride, "stride"), pair(dilation, "dilation")
    return _place(shape, margins(padding), *steps)


@lru_cache(maxsize=1024)  # every step of training asks the same questions
def _place(shape: Shape, padding: Any, size: Pair, stride: Pair, dilation: Pair) -> Window:
    check_images(shape)
    window, lengths = Window(size, stride, dilation), shape[1:3]
    sides = [_same(window, lengths[i], i) for i in (0, 1)] if padding == "same" else padding
    before, after = zip(*sides)
    padded = [length + sum(both) for length, both in zip(lengths, sides)]
    if window.span(0) > padded[0] or window.span(1) > padded[1]:
        raise ShapeError(
            f"a window of {window.span(0)}x{window.span(1)} does not fit in images of shape "
            f"{shape}, {padded[0]}x{padded[1]} with padding{layout_hint(shape)}"
        )
    # Kernels make padded copies, so without a limit a tiny call could use up all memory.
    if any(max(both) > max(length, MARGIN) for length, both in zip(lengths, sides)):
        raise ShapeError(
            f"padding of {tuple(sides)} is too much for images of shape {shape}: "
            f"the limit is {MARGIN}, or their size if that is larger"
        )
    # A step that is never taken could be any length. Shortened, no kernel sizes a buffer by it.
    stride = min(stride[0], padded[0]), min(stride[1], padded[1])
    dilation = dilation[0] if size[0] > 1 else 1, dilation[1] if size[1] > 1 else 1
    return Window(size, stride, dilation, before, after)


def _same(window: Window, length: int, axis: int) -> Pair:
    """Padding as in TensorFlow: ceil(length / stride) outputs, and the odd pixel at the end."""
    last_start = (math.ceil(length / window.stride[axis]) - 1) * window.stride[axis]
    total = max(last_start + window.span(axis) - length, 0)
    return total // 2, total - total // 2
