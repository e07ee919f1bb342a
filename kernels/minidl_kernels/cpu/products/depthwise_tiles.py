"""The unrolled inner steps of `depthwise.py`, on a tile: a vector of channels of a few pixels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numba.core import cgutils, types
from numba.extending import intrinsic

from minidl_kernels.cpu.jit.llvm import I64, Value, VectorBuilder
from minidl_kernels.cpu.jit.simd import INT, Tile, vector_codegen


class Stencil(NamedTuple):
    """How one row of a filter links a row of the source to a tile. It is compiled in."""

    size: int
    stride: int
    dilation: int
    is_transposed: bool  # the source is the output's gradient, and the tile is the input's
    pixels: int
    group: int  # channels in one
    lanes: int  # that are in use: all, unless there are fewer channels

    def terms(self) -> list[tuple[int, int, int]]:
        """(column of the source, tap, pixel of the tile) for each multiply-add."""
        pairs = [(tap, pixel) for tap in range(self.size) for pixel in range(self.pixels)]
        if not self.is_transposed:
            return [(pixel * self.stride + tap * self.dilation, tap, pixel) for tap, pixel in pairs]
        shifted = [(pixel - tap * self.dilation, tap, pixel) for tap, pixel in pairs]
        return [(x // self.stride, tap, pixel) for x, tap, pixel in shifted if x % self.stride == 0]

    def columns(self) -> list[int]:
        return sorted({column for column, _, _ in self.terms()})

    def mask(self, v: VectorBuilder) -> Value:
        return None if self.lanes == v.lanes else v.prefix_mask(I64(self.lanes))

    def products(
        self, v: VectorBuilder, inputs: Value, member: int
    ) -> Iterator[tuple[Value, int, int]]:
        """(vector of the source, tap, pixel), with one `member` of each group in all its lanes."""
        corner, offsets = cgutils.unpack_tuple(v.builder, inputs)
        order = [lane - lane % self.group + member for lane in range(v.lanes)]
        for i, column in enumerate(self.columns()):
            x = v.load(v.address(corner, v.builder.load(v.address(offsets, i))), self.mask(v))
            x = v.shuffle(x, x, order)
            yield from ((x, tap, pixel) for at, tap, pixel in self.terms() if at == column)

    def weights(self, v: VectorBuilder, w: Value, channels: Value, member: int) -> list[Value]:
        """The address of each tap's weights for that member."""
        rows = range(member, self.size * self.group, self.group)
        return [v.address(w, v.builder.mul(channels, I64(row))) for row in rows]


@intrinsic
def add_taps(_: Any, stencil: Any, tile: Any, inputs: Any, w: Any, channels: Any) -> Any:
    """Add to a tile what one row of the filters gives. `inputs` is (pointer, table of offsets)."""
    s = stencil.value

    def body(v: VectorBuilder, _: Value, sums: Value, inputs: Value, *where: Value) -> Any:
        totals = tile.unpack(v.builder, sums)
        for member in range(s.group):
            taps = [v.load(address, s.mask(v)) for address in s.weights(v, *where, member)]
            for x, tap, pixel in s.products(v, inputs, member):
                totals[pixel] = v.call("fmuladd", x, taps[tap], totals[pixel])
        return totals

    return tile(stencil, tile, inputs, w, INT), vector_codegen(tile.dtype, body)


@intrinsic
def add_weight_grads(_: Any, stencil: Any, tile: Any, inputs: Any, dw: Any, channels: Any) -> Any:
    """Add to one row of the filters' gradient what a tile of the output's gradient gives."""
    s = stencil.value

    def body(v: VectorBuilder, _: Value, grads: Value, inputs: Value, *where: Value) -> None:
        pixels = tile.unpack(v.builder, grads)
        for member in range(s.group):
            totals = [v.constant(0)] * s.size
            for x, tap, pixel in s.products(v, inputs, member):
                totals[tap] = v.call("fmuladd", x, pixels[pixel], totals[tap])
            for address, total in zip(s.weights(v, *where, member), totals):
                v.store(address, v.builder.fadd(v.load(address, s.mask(v)), total), s.mask(v))

    return types.void(stencil, tile, inputs, dw, INT), vector_codegen(tile.dtype, body)


@intrinsic
def load_pixels(_: Any, stencil: Any, pointer: Any, stride: Any, stop: Any, first_lane: Any) -> Any:
    """A tile, with zeros from pixel `stop` on, and in the lanes before `first_lane`."""
    s, tile = stencil.value, Tile(pointer.dtype, stencil.value.pixels)

    def body(
        v: VectorBuilder, _: Value, start: Value, stride: Value, stop: Value, first: Value
    ) -> Any:
        builder, skipped = v.builder, v.prefix_mask(first)
        for i in range(s.pixels):
            exists = builder.icmp_signed("<", I64(i), stop)
            pixel = v.address(start, builder.select(exists, builder.mul(stride, I64(i)), I64(0)))
            value = builder.select(skipped, v.constant(0), v.load(pixel, s.mask(v)))
            yield builder.select(exists, value, v.constant(0))

    return tile(stencil, pointer, INT, INT, INT), vector_codegen(tile.dtype, body)


@intrinsic
def store_pixels(
    _: Any, stencil: Any, tile: Any, pointer: Any, stride: Any, start: Any, stop: Any
) -> Any:
    """Store a tile's pixels from `start` to `stop`."""

    def body(
        v: VectorBuilder, _: Value, sums: Value, out: Value, stride: Value, *ends: Value
    ) -> None:
        builder = v.builder
        for i, value in enumerate(tile.unpack(builder, sums)):
            started, ended = (builder.icmp_signed(">=", I64(i), end) for end in ends)
            with builder.if_then(builder.and_(started, builder.not_(ended)), likely=True):
                v.store(v.address(out, builder.mul(stride, I64(i))), value, stencil.value.mask(v))

    return types.void(stencil, tile, pointer, INT, INT, INT), vector_codegen(tile.dtype, body)
