"""Groups of integers that kernels take by value. Making one is slow, so callers keep theirs."""

from functools import lru_cache
from typing import Any

import numpy as np

from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window


class Struct:
    """A C struct whose fields, in the order given, are of type Index or are other structs."""

    def __init__(self, **fields: "int | Struct") -> None:
        self.fields = fields
        # The largest number that a kernel will count to with it, which decides the type of Index.
        self.max_index: int = max(
            x.max_index if isinstance(x, Struct) else x for x in fields.values()
        )
        self.arguments: dict[str, Array] = {}

    def record(self, index: str) -> Array:
        """A NumPy array of one record, with the same layout."""
        values = {
            name: x.record(index) if isinstance(x, Struct) else np.array([x]).astype(index)
            for name, x in self.fields.items()
        }
        layout: list[Any] = [(name, x.dtype) for name, x in values.items()]
        return np.array([tuple(x[0] for x in values.values())], layout)

    def argument(self, index: str) -> Array:
        """CuPy passes an array of one element by value, and fastest if that has no fields."""
        if index not in self.arguments:
            record = self.record(index)
            self.arguments[index] = record.view(f"V{record.itemsize}")
        return self.arguments[index]


@lru_cache(maxsize=4096)
def divisor(value: int) -> Struct:
    """n // value is (n * multiplier // 2**32 + n) >> shift for all n below 2**31."""
    value = max(value, 1)  # a length of 0 leaves nothing to divide
    shift = (value - 1).bit_length()
    struct = Struct(value=value, multiplier=2**32 * (2**shift - value) // value + 1, shift=shift)
    struct.max_index = value
    return struct


@lru_cache(maxsize=1024)
def geometry(x_shape: Shape, window: Window) -> Struct:
    """The struct of this name in `window.cu`."""
    _, height, width, channels = x_shape
    _, out_height, out_width, _ = window.output_shape(x_shape, channels)
    lengths = {"height": height, "width": width, "channels": channels}
    lengths |= {"out_height": out_height, "out_width": out_width}
    for name in "size", "stride", "dilation":
        lengths[f"{name}_y"], lengths[f"{name}_x"] = getattr(window, name)
    divisors = {name: divisor(length) for name, length in lengths.items()}
    struct = Struct(**divisors, top=window.before[0], left=window.before[1])
    struct.max_index = max(struct.max_index, window.taps)
    return struct
