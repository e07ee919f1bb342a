"""Checks of the arguments that users give. Kernels check nothing, and trust what passes here."""

import math
from typing import Any

import numpy as np

from minidl.errors import ShapeError
from minidl_kernels import Pair, Shape

LARGEST = 2**31 - 1  # of any one size, so that products of them stay exact in a kernel
NUMBERS = float, int, np.floating, np.integer
LONGEST_SIDE = 2**20
NCHW_HINT = "; this looks like NCHW, but images are NHWC: use x.transpose(0, 2, 3, 1)"


def check_int(value: Any, name: str, least: int = 1) -> int:
    if type(value) is not int and not isinstance(value, np.integer):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value <= LARGEST:
        raise ValueError(f"{name} must be from {least} to {LARGEST}, not {value}")
    return int(value)


def check_pair(value: Any, name: str, least: int = 1) -> Pair:
    """One number, or (rows, columns)."""
    if not isinstance(value, (tuple, list)):
        return (check_int(value, name, least),) * 2
    if len(value) != 2:
        raise ValueError(f"{name} must be one number or two, not {value!r}")
    return check_int(value[0], name, least), check_int(value[1], name, least)


def check_finite(value: Any, name: str) -> float:
    """A plain number. A tensor is refused, since it would get no gradient."""
    if not isinstance(value, NUMBERS):
        raise TypeError(f"{name} must be a number, not {value!r:.60}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def check_range(limit: float = math.inf, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < limit:
            raise ValueError(f"{name} must be at least 0 and less than {limit}, not {value}")


def check_broadcast(a: Shape, b: Shape) -> None:
    if a != b and any(m != n and 1 not in (m, n) for m, n in zip(reversed(a), reversed(b))):
        raise ShapeError(f"shapes {a} and {b} do not broadcast together")


def check_matmul(a: Shape, b: Shape) -> None:
    if not a or not b or a[-1] != b[-min(len(b), 2)]:
        raise ShapeError(f"cannot multiply matrices of shapes {a} and {b}")
    check_broadcast(a[:-2], b[:-2])


def check_images(shape: Shape) -> None:
    if len(shape) != 4:
        hint = "; add the missing axis, as in x[None] or x[..., None]" if len(shape) == 3 else ""
        raise ShapeError(f"expected (batch, height, width, channels), got shape {shape}{hint}")
    if 0 in shape[1:]:
        raise ShapeError(f"images of shape {shape} are empty")


def check_enlarged(shape: Shape) -> Shape:
    """A result may be far larger than its input, and a tiny call must not use up all memory."""
    if max(shape[1:3]) > LONGEST_SIDE or math.prod(shape[1:]) > LARGEST:
        raise ShapeError(
            f"images of shape {shape} are too large: the limits are {LONGEST_SIDE:,} pixels a side "
            f"and {LARGEST:,} values an image"
        )
    return shape


def check_filters(x_shape: Shape, w_shape: Shape, groups: int) -> None:
    check_images(x_shape)
    if len(w_shape) != 4 or 0 in w_shape:
        raise ShapeError(f"expected weights (height, width, in / groups, out), got {w_shape}")
    if w_shape[3] % groups:
        raise ShapeError(f"{w_shape[3]} filters do not divide into {groups} groups")
    channels = w_shape[2] * groups
    if x_shape[3] != channels:
        raise ShapeError(
            f"weights of shape {w_shape} expect {channels} input channels, but got images of "
            f"shape {x_shape}{NCHW_HINT if x_shape[1] == channels else ''}"
        )


def check_bias(bias: Any, outputs: int) -> None:
    if bias is not None and bias.shape != (outputs,):
        raise ShapeError(f"expected a bias of shape {(outputs,)}, got {bias.shape}")


def layout_hint(shape: Shape) -> str:
    """For error messages about an input whose channels seem to come first."""
    return NCHW_HINT if len(shape) == 4 and shape[1] in (1, 3, 4) and min(shape[2:]) > 4 else ""
