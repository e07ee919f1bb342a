"""Arrays seen as the operands of a matrix product. The structs are those of `operands.cu`."""

from typing import NamedTuple

from minidl_kernels.cuda.runtime.launch import pack_width
from minidl_kernels.cuda.runtime.structs import Struct, divisor
from minidl_kernels.interface import Shape
from minidl_kernels.window import Window


class Operand(NamedTuple):
    """One group's matrix."""

    rows: int
    columns: int
    pack: int
    struct: Struct
    transposed: bool = False

    @property
    def T(self) -> "Operand":
        return Operand(self.columns, self.rows, self.pack, self.struct, not self.transposed)


def patches(x_shape: Shape, window: Window, groups: int) -> Operand:
    """The im2col matrix of images."""
    _, *positions, _ = window.output_shape(x_shape, 0)
    return _patches(x_shape, positions, window, groups)


def flipped_patches(x_shape: Shape, filters: int, window: Window, groups: int) -> Operand:
    """For each pixel of the input, the outputs that read it, tap by tap. The stride must be 1."""
    (dilation_y, dilation_x), (top, left) = window.dilation, window.before
    flipped = Window(window.size, dilation=(-dilation_y, -dilation_x), before=(-top, -left))
    return _patches(window.output_shape(x_shape, filters), list(x_shape[1:3]), flipped, groups)


def pixels(count: int, channels: int, groups: int) -> Operand:
    """A plain matrix as a left operand: the patches of a 1x1 window."""
    return patches((count, 1, 1, channels), Window((1, 1)), groups)


def matrix(rows: int, columns: int, groups: int) -> Operand:
    """A plain matrix as a right operand. Each group has its own columns."""
    return _matrix(rows, 1, columns // groups, columns)


def filters_by_channel(w_shape: Shape, groups: int) -> Operand:
    """A row for each input channel, with its weights for every tap and filter."""
    height, width, channels, filters = w_shape
    return _matrix(channels, height * width, filters // groups, filters)


def _matrix(rows: int, runs: int, run: int, row_stride: int) -> Operand:
    strides = {"group_stride": run, "row_stride": row_stride, "run_stride": rows * row_stride}
    struct = Struct(rows=rows, columns=runs * run, **strides, run=divisor(run))
    return Operand(rows, runs * run, pack_width(run), struct)


def _patches(shape: Shape, positions: list[int], window: Window, groups: int) -> Operand:
    batch, height, width, channels = shape
    group_channels = channels // groups
    rows, columns = batch * positions[0] * positions[1], window.taps * group_channels
    struct = Struct(
        rows=rows,
        columns=columns,
        group_stride=group_channels,
        height=height,
        width=width,
        channels=channels,
        out_height=divisor(positions[0]),
        out_width=divisor(positions[1]),
        size_x=divisor(window.size[1]),
        group_channels=divisor(group_channels),
        stride_y=window.stride[0],
        stride_x=window.stride[1],
        dilation_y=window.dilation[0],
        dilation_x=window.dilation[1],
        top=window.before[0],
        left=window.before[1],
    )
    # A coordinate must stay far too small to cancel OUTSIDE in `operands.cu`.
    struct.max_index = max(struct.max_index, 16 * max(height, width, *positions))
    return Operand(rows, columns, pack_width(group_channels), struct)
