"""The geometry that convolution and pooling share."""

from functools import lru_cache
from typing import NamedTuple

Pair = tuple[int, int]


class Window(NamedTuple):
    """A window that slides over an image. Every pair is (rows, columns)."""

    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)  # padding at the top and the left
    after: Pair = (0, 0)  # padding at the bottom and the right

    @property
    def taps(self) -> int:
        """How many pixels it reads."""
        return self.size[0] * self.size[1]

    def span(self, axis: int) -> int:
        """How many pixels it covers along an axis, with the gaps that dilation leaves."""
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def positions(self, length: int, axis: int) -> int:
        padded = self.before[axis] + length + self.after[axis]
        return (padded - self.span(axis)) // self.stride[axis] + 1

    @lru_cache(maxsize=1024)  # noqa: B019 (windows are small values, asked again at every step)
    def output_shape(self, image_shape: tuple[int, ...], channels: int) -> tuple[int, ...]:
        batch, height, width, _ = image_shape
        return batch, self.positions(height, 0), self.positions(width, 1), channels

    @property
    def winner_dtype(self) -> str:
        """The type that can number its taps, as max-pool does."""
        return "uint8" if self.taps <= 256 else "int32"
