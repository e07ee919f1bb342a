"""Figures of images."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidl.plots.canvas import GREY, INK, LITERAL, figure, short

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from minidl.plots.notebook import Figure


def draw(axes: "Axes", image: ArrayLike, signed: bool = False) -> None:
    """Show one grey, RGB or RGBA image. Values outside 0..1 are stretched to fit."""
    given = np.asarray(image)
    if not (given.ndim == 2 or (given.ndim == 3 and given.shape[2] in (1, 3, 4))) or not given.size:
        raise ValueError(f"expected (height, width) and 1, 3 or 4 channels, got {given.shape}")
    pixels = np.nan_to_num(given / (255 if given.dtype == np.uint8 else 1), posinf=0, neginf=0)
    low, high = min(pixels.min(), 0), max(pixels.max(), 1)
    if signed:
        high = np.abs(pixels).max() or 1
        low = -high
    colours = "RdBu_r" if signed else "gray"
    axes.imshow((pixels - low) / (high - low), cmap=colours, vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(color=GREY, linewidth=0.5)


def images(
    pictures: Iterable[ArrayLike],
    captions: Sequence[Any] | None = None,
    *,
    columns: int | None = None,
    colors: Sequence[str] | None = None,
    signed: bool = False,
    title: str | None = None,
) -> "Figure":
    """A captioned grid. `signed` is for weights: negative is blue, zero white and positive red."""
    shown = list(pictures)
    if not shown:
        raise ValueError("there are no pictures to show")
    if captions is not None and len(captions) != len(shown):
        raise ValueError(f"{len(captions)} captions do not go with {len(shown)} pictures")
    columns = columns or min(len(shown), max(4, math.ceil(math.sqrt(len(shown)))))
    rows, cell = math.ceil(len(shown) / columns), min(2.2, 11 / columns)
    texts = [] if captions is None else [short(text, int(cell * 13)) for text in captions]
    lines = max((len(text.splitlines()) for text in texts), default=0)
    result = figure(columns * cell, rows * (cell + 0.18 * lines), title)
    for index, picture in enumerate(shown):
        axes = result.add_subplot(rows, columns, index + 1)
        draw(axes, picture, signed)
        if texts:
            ink = INK if colors is None else colors[index]
            axes.set_title(texts[index], fontsize=9, pad=4, color=ink, **LITERAL)
    return result


def mosaic(maps: ArrayLike, columns: int = 16) -> NDArray[Any]:
    """The channels of (height, width, channels) side by side, each in 0..1, with NaN between."""
    values = np.asarray(maps, np.float32)
    values = values[0] if values.ndim == 4 and len(values) == 1 else values
    if values.ndim != 3 or not values.size:
        raise ValueError(f"expected one image's (height, width, channels), got {values.shape}")
    height, width, channels = values.shape
    low, spread = values.min((0, 1)), np.ptp(values, (0, 1))
    gap, rows = max(1, width // 24), math.ceil(channels / columns)
    tiles = np.full((height + gap, width + gap, rows * columns), np.nan, np.float32)
    tiles[:height, :width, :channels] = (values - low) / np.where(spread > 0, spread, 1)
    grid = tiles.reshape(height + gap, width + gap, rows, columns).transpose(2, 0, 3, 1)
    return grid.reshape(rows * (height + gap), -1)[:-gap, :-gap]


def feature_maps(
    maps: Mapping[str, ArrayLike], *, columns: int = 16, title: str | None = None
) -> "Figure":
    """Every channel of each named layer's output for one image, with the layer's share of zeros."""
    if not maps:
        raise ValueError("there are no feature maps to show")
    grids = [mosaic(values, columns) for values in maps.values()]
    heights = [12 * grid.shape[0] / grid.shape[1] for grid in grids]
    result = figure(12, sum(heights) + 0.35 * len(grids), title)
    panels = result.subplots(len(grids), squeeze=False, height_ratios=heights)[:, 0]
    for axes, grid, (name, given) in zip(panels, grids, maps.items()):
        values = np.asarray(given)
        shape = "x".join(map(str, values.shape[-3:]))
        caption = f"{name}: {shape}, {np.mean(values == 0):.0%} zeros"
        axes.imshow(grid, cmap="viridis", vmin=0, vmax=1)
        axes.set_title(caption, loc="left", fontsize=10, pad=3, **LITERAL)
        axes.set_axis_off()
    return result
