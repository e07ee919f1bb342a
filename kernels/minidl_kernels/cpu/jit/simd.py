"""A block of vector registers as an ordinary Numba value.

Numba's auto-vectoriser will not hold a block of sums in registers across a loop. These intrinsics
do, so the kernels that use them stay plain Python. Offsets and strides count elements. An argument
named `like` is a pointer that only gives the float type.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from minidl_kernels.cpu.jit import target
from minidl_kernels.cpu.jit.llvm import I64, Value, VectorBuilder

INT = types.int64


def lanes_in(dtype: Any) -> int:
    """How many values of a NumPy type fill a vector."""
    return int(target.VECTOR_BYTES // dtype.itemsize)


class Tile(types.Type):
    """`rows` by `cols` vectors."""

    def __init__(self, dtype: Any, rows: int = 1, cols: int = 1) -> None:
        self.dtype, self.rows, self.cols = dtype, rows, cols
        super().__init__(f"Tile({dtype}, {rows}, {cols})")

    def indices(self) -> Iterator[tuple[int, int]]:
        return ((i, j) for i in range(self.rows) for j in range(self.cols))

    def unpack(self, builder: Any, value: Value) -> list[Value]:
        return list(cgutils.unpack_tuple(builder, value, self.rows * self.cols))


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        vector = VectorBuilder(None, tile.dtype).type
        super().__init__(manager, tile, ir.ArrayType(vector, tile.rows * tile.cols))


def vector_codegen(dtype: Any, body: Callable[..., Iterable[Value] | None]) -> Callable[..., Value]:
    """Code for an intrinsic: `body(vectors, *arguments)` gives the vectors of a tile, or None."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        result = body(VectorBuilder(builder, dtype), *args)
        return None if result is None else cgutils.pack_array(builder, list(result))

    return emit


def _vector_address(v: VectorBuilder, start: Value, stride: Value, i: int, j: int) -> Value:
    return v.address(v.address(start, v.builder.mul(stride, I64(i))), j * v.lanes)


@intrinsic
def lanes(_: Any, pointer: Any) -> Any:
    return INT(pointer), lambda *_: I64(VectorBuilder(None, pointer.dtype).lanes)


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """pointer + offset"""
    return pointer(pointer, INT), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def distance(_: Any, start: Any, end: Any) -> Any:
    """end - start"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        first, last = (builder.ptrtoint(pointer, I64) for pointer in args)
        return builder.sdiv(builder.sub(last, first), I64(start.dtype.bitwidth // 8))

    return INT(start, start), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, like: Any, rows: Any, cols: Any) -> Any:
    tile = Tile(like.dtype, rows.literal_value, cols.literal_value)
    return tile(like, rows, cols), vector_codegen(
        tile.dtype, lambda v, *_: [v.constant(0) for _ in tile.indices()]
    )


@intrinsic
def splat(_: Any, like: Any, number: Any) -> Any:
    """A vector that holds `number` in every lane."""
    return Tile(like.dtype)(like, like.dtype), vector_codegen(
        like.dtype, lambda v, _, x: [v.splat(x)]
    )


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, rows: Any, cols: Any, stride: Any) -> Any:
    """A tile whose rows lie `stride` apart."""
    tile = Tile(pointer.dtype, rows.literal_value, cols.literal_value)

    def body(v: VectorBuilder, start: Value, _: Value, __: Value, stride: Value) -> list[Value]:
        return [v.load(_vector_address(v, start, stride, i, j)) for i, j in tile.indices()]

    return tile(pointer, rows, cols, INT), vector_codegen(tile.dtype, body)


@intrinsic(prefer_literal=True)
def load_masked(_: Any, pointer: Any, rows: Any, cols: Any, stride: Any, count: Any) -> Any:
    """As `load`, reading only the first `count` elements of each row."""
    tile = Tile(pointer.dtype, rows.literal_value, cols.literal_value)

    def body(
        v: VectorBuilder, start: Value, _: Value, __: Value, stride: Value, count: Value
    ) -> Any:
        masks = [v.prefix_mask(v.builder.sub(count, I64(j * v.lanes))) for j in range(tile.cols)]
        return [
            v.load(_vector_address(v, start, stride, i, j), masks[j]) for i, j in tile.indices()
        ]

    return tile(pointer, rows, cols, INT, INT), vector_codegen(tile.dtype, body)


@intrinsic
def store(_: Any, pointer: Any, tile: Any, stride: Any) -> Any:
    def body(v: VectorBuilder, start: Value, value: Value, stride: Value) -> None:
        for (i, j), vector in zip(tile.indices(), tile.unpack(v.builder, value)):
            v.store(_vector_address(v, start, stride, i, j), vector)

    return types.void(pointer, tile, INT), vector_codegen(tile.dtype, body)


@intrinsic
def load_vector(_: Any, like: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """One vector of `like`'s type. If `count` is less than a vector, the other lanes are 0."""

    def body(v: VectorBuilder, _: Value, start: Value, offset: Value, count: Value) -> list[Value]:
        slot, address = cgutils.alloca_once(v.builder, v.type), v.address(start, offset)
        v.full_or_masked(count, lambda mask: v.builder.store(v.load(address, mask), slot))
        return [v.builder.load(slot)]

    return Tile(like.dtype)(like, pointer, INT, INT), vector_codegen(like.dtype, body)


@intrinsic
def store_vector(_: Any, pointer: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Store at most `count` lanes of one vector."""

    def body(v: VectorBuilder, start: Value, offset: Value, value: Value, count: Value) -> None:
        address, value = v.address(start, offset), v.builder.extract_value(value, 0)
        v.full_or_masked(count, lambda mask: v.store(address, value, mask))

    return types.void(pointer, INT, vector, INT), vector_codegen(vector.dtype, body)


@intrinsic
def mask_columns(_: Any, tile: Any, start: Any, stop: Any) -> Any:
    """Zero all but the elements from `start` to `stop` of each row."""

    def body(v: VectorBuilder, value: Value, start: Value, stop: Value) -> Iterator[Value]:
        for (_, j), vector in zip(tile.indices(), tile.unpack(v.builder, value)):
            low, high = (v.prefix_mask(v.builder.sub(n, I64(j * v.lanes))) for n in (start, stop))
            yield v.builder.select(v.builder.xor(low, high), vector, v.constant(0))

    return tile(tile, INT, INT), vector_codegen(tile.dtype, body)


@intrinsic
def axpy(_: Any, scale: Any, x: Any, y: Any) -> Any:
    """scale * x + y"""

    def body(v: VectorBuilder, scale: Value, xs: Value, ys: Value) -> list[Value]:
        factor, pairs = v.splat(scale), zip(x.unpack(v.builder, xs), x.unpack(v.builder, ys))
        return [v.call("fmuladd", factor, a, b) for a, b in pairs]

    return x(x.dtype, x, x), vector_codegen(x.dtype, body)


@intrinsic
def axpy_in_place(_: Any, pointer: Any, scale: Any, tile: Any, stride: Any) -> Any:
    """Add scale * tile to memory. It goes a vector at a time, so the rows may overlap there."""

    def body(v: VectorBuilder, start: Value, scale: Value, value: Value, stride: Value) -> None:
        factor = v.splat(scale)
        for (i, j), vector in zip(tile.indices(), tile.unpack(v.builder, value)):
            address = _vector_address(v, start, stride, i, j)
            v.store(address, v.call("fmuladd", factor, vector, v.load(address)))

    return types.void(pointer, tile.dtype, tile, INT), vector_codegen(tile.dtype, body)


@intrinsic
def add_outer_products(_: Any, tile: Any, product: Any, ahead: Any) -> Any:
    """The loop inside every matrix product. For each k below `depth`:

        tile[i, :] += a[rows[i] + depths[k]] * panel[k, :]

    `product` is (a, rows, depths, depth, panel). `ahead` is two of (pointer, stride) to prefetch.
    """

    def body(v: VectorBuilder, sums: Value, product: Value, ahead: Value) -> list[Value]:
        builder, (a, rows, depths, depth, panel) = (
            v.builder,
            cgutils.unpack_tuple(v.builder, product),
        )
        starts = [v.address(a, builder.load(v.address(rows, i))) for i in range(tile.rows)]
        totals = [cgutils.alloca_once_value(builder, x) for x in tile.unpack(builder, sums)]
        streams = [cgutils.unpack_tuple(builder, x) for x in cgutils.unpack_tuple(builder, ahead)]
        with v.loop(depth) as k:
            offset, first = (
                builder.load(v.address(depths, k)),
                builder.mul(k, I64(target.TILE_VECTORS * v.lanes)),
            )
            row = [
                v.load(v.address(v.address(panel, first), j * v.lanes)) for j in range(tile.cols)
            ]
            for (i, j), total in zip(tile.indices(), totals):
                if j == 0:
                    factor = v.splat(builder.load(v.address(starts[i], offset)))
                builder.store(v.call("fmuladd", factor, row[j], builder.load(total)), total)
            for pointer, stride in streams[: tile.cols]:  # a narrow tile has no time for two
                v.prefetch(v.address(pointer, builder.mul(k, stride)))
        return [*map(builder.load, totals)]

    return tile(tile, product, ahead), vector_codegen(tile.dtype, body)


@intrinsic
def sum_rows(_: Any, pointer: Any, rows: Any, stride: Any, count: Any) -> Any:
    """Add up a vector of each row, of which `count` lanes are read, in float64."""

    def body(v: VectorBuilder, start: Value, rows: Value, stride: Value, count: Value) -> Any:
        builder, wide, mask = v.builder, v.vector_of(ir.DoubleType()), v.prefix_mask(count)
        total = cgutils.alloca_once_value(builder, wide(None))
        with v.loop(rows) as i:
            row = v.load(v.address(start, builder.mul(i, stride)), mask)
            builder.store(builder.fadd(builder.load(total), builder.fpext(row, wide)), total)
        return [builder.fptrunc(builder.load(total), v.type)]

    return Tile(pointer.dtype)(pointer, INT, INT, INT), vector_codegen(pointer.dtype, body)


@intrinsic
def transpose_block(_: Any, source: Any, source_stride: Any, out: Any, out_stride: Any) -> Any:
    """Transpose a square, one vector on a side, by swapping ever smaller off-diagonal blocks."""

    def body(
        v: VectorBuilder, source: Value, source_stride: Value, out: Value, out_stride: Value
    ) -> None:
        n = v.lanes
        rows = [v.load(_vector_address(v, source, source_stride, i, 0)) for i in range(n)]
        for size in (n >> shift for shift in range(1, n.bit_length())):
            for i in (i for i in range(n) if not i & size):
                a, b = rows[i], rows[i + size]
                rows[i] = v.shuffle(a, b, [n + j - size if j & size else j for j in range(n)])
                rows[i + size] = v.shuffle(
                    a, b, [n + j if j & size else j + size for j in range(n)]
                )
        for i, row in enumerate(rows):
            v.store(_vector_address(v, out, out_stride, i, 0), row)

    return types.void(source, INT, source, INT), vector_codegen(source.dtype, body)


@intrinsic
def prefetch(_: Any, pointer: Any, offset: Any) -> Any:
    """Start fetching a cache line. Any address is harmless."""
    return types.void(pointer, INT), vector_codegen(
        pointer.dtype, lambda v, p, i: v.prefetch(v.address(p, i))
    )
