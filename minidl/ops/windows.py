"""Where a sliding window lies on an image, from its size, stride, padding and dilation."""

import math
from functools import lru_cache
from typing import Any

from minidl.checks import check_images, check_pair, layout_hint
from minidl.errors import ShapeError
from minidl_kernels import Pair, Shape, Window

Size = int | Pair
Padding = str | int | Pair | tuple[Pair, Pair]

MARGIN = 128  # any image may be padded this far, and a larger one by its own size


class SameWindow(Window):
    """One whose padding was "same", and so would differ at another size of image."""


def margins(padding: Any) -> str | tuple[Pair, Pair]:
    """The word "same", or (before, after) for the rows and for the columns."""
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise ValueError(f'padding must be "valid", "same" or numbers, not {padding!r}')
        return padding if padding == "same" else ((0, 0), (0, 0))
    if isinstance(padding, (tuple, list)) and len(padding) == 2:
        return check_pair(padding[0], "padding", 0), check_pair(padding[1], "padding", 0)
    return (check_pair(padding, "padding", 0),) * 2


def window_over(shape: Shape, size: Size, stride: Size, padding: Padding, dilation: Size) -> Window:
    try:
        return _remembered(shape, size, stride, padding, dilation)
    except TypeError:  # a list cannot be remembered
        return _place(shape, size, stride, padding, dilation)


def pool_window(shape: Shape, size: Size, stride: Size | None, padding: Padding) -> Window:
    window = window_over(shape, size, size if stride is None else stride, padding, 1)
    (height, width), (top, left), (bottom, right) = window.size, window.before, window.after
    if max(top, bottom) > height // 2 or max(left, right) > width // 2:
        raise ShapeError(
            f"padding {padding} is more than half of the {height}x{width} window, "
            f"over images of shape {shape}"
        )
    return window


def _place(shape: Shape, size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    size, stride = check_pair(size, "the size"), check_pair(stride, "stride")
    dilation, padding = check_pair(dilation, "dilation"), margins(padding)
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
    # Kernels size buffers by these two, so cut short any that is too long ever to be taken.
    stride = min(stride[0], padded[0]), min(stride[1], padded[1])
    dilation = dilation[0] if size[0] > 1 else 1, dilation[1] if size[1] > 1 else 1
    return (SameWindow if padding == "same" else Window)(size, stride, dilation, before, after)


# Every step of training asks the same questions.
_remembered = lru_cache(maxsize=1024, typed=True)(_place)


def _same(window: Window, length: int, axis: int) -> Pair:
    """Padding as in TensorFlow: ceil(length / stride) outputs, and the odd pixel at the end."""
    last_start = (math.ceil(length / window.stride[axis]) - 1) * window.stride[axis]
    total = max(last_start + window.span(axis) - length, 0)
    return total // 2, total - total // 2


def check_steps(padding: Padding, **steps: Size) -> None:
    """So that a mistake is reported on the line that makes the layer."""
    margins(padding)
    for name, value in steps.items():
        check_pair(value, name)
