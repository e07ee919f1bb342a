"""What a model makes of some pictures, beside what it should have made."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidl.plots.canvas import INK, LITERAL, figure, short
from minidl.plots.pictures import draw

if TYPE_CHECKING:
    from minidl.plots.notebook import Figure

Array = NDArray[Any]
MAX_IN_LEGEND = 24


def side_by_side(
    inputs: ArrayLike,
    outputs: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    classes: Sequence[Any] | None = None,
    count: int = 8,
    title: str | None = None,
) -> "Figure":
    """A row each of inputs, outputs and targets, for the first `count` samples.

    If the outputs are class numbers, as `predict(...).labels` are, they and the targets are drawn
    as masks, with a colour for each of the `classes`. Any other label is white.
    """
    given = {"input": inputs, "output": outputs, "target": targets}
    rows = {name: np.asarray(row) for name, row in given.items() if row is not None}
    if any(row.ndim not in (3, 4) or len(row) != len(rows["input"]) for row in rows.values()):
        shapes = ", ".join(f"{name}s {row.shape}" for name, row in rows.items())
        raise ValueError(f"expected as many pictures or masks in each row, not {shapes}")
    rows = {name: row[:count] for name, row in rows.items()}
    if not (columns := len(rows["input"])):
        raise ValueError("there are no pictures to show")
    results = {name: row for name, row in rows.items() if name != "input"}
    are_masks = classes is not None or rows["output"].dtype.kind in "ib"
    painted, legend = _as_colours(results, classes) if are_masks else (_on_one_scale(results), {})
    cell, per_line = min(1.8, 11 / columns), min(8, columns)
    result = figure(
        columns * cell + 0.3, len(rows) * cell + 0.25 * -(-len(legend) // per_line), title
    )
    panels = result.subplots(len(rows), columns, squeeze=False)
    for line, (name, row) in zip(panels, (rows | painted).items()):
        for axes, picture in zip(line, row):
            draw(axes, picture)
        line[0].set_ylabel(name, fontsize=10, color=INK)
    if legend:
        _add_legend(result, legend, per_line)
    return result


def _on_one_scale(rows: dict[str, Array]) -> dict[str, Array]:
    """That of the targets, if any, so that an output's stray value does not change its shades."""
    rows = {name: row / (255 if row.dtype == np.uint8 else 1) for name, row in rows.items()}
    scale = np.nan_to_num(rows.get("target", rows["output"]), posinf=0, neginf=0)
    low, high = min(scale.min(), 0), max(scale.max(), 1)
    return {name: np.clip((row - low) / (high - low), 0, 1) for name, row in rows.items()}


def _as_colours(
    masks: dict[str, Array], classes: Sequence[Any] | None
) -> tuple[dict[str, Array], dict[int, tuple[str, Array]]]:
    """RGB pictures, and the name and colour of each label that they show."""
    from matplotlib import colormaps

    for name, mask in masks.items():
        if mask.shape[3:] not in ((), (1,)) or (mask % 1).any():
            raise ValueError(f"a mask has a class number for each pixel, unlike these {name}s")
    masks = {name: mask.reshape(mask.shape[:3]).astype(int) for name, mask in masks.items()}
    used = np.unique(np.concatenate([mask.ravel() for mask in masks.values()]))
    names = range(1 + used[used != 255].max(initial=0)) if classes is None else classes
    paired = colormaps["tab20"](np.arange(20))[:, :3]  # each strong colour, and then a pale one
    wheel = np.resize([*paired[::2], *paired[1::2]], (max(len(names) - 1, 0), 3))
    palette = np.vstack([[0.1] * 3, wheel, [1] * 3])  # dark for the background, which is class 0

    def places(labels: Array) -> Array:
        return np.where((labels >= 0) & (labels < len(names)), labels, -1)

    legend = {n: ("ignored" if n < 0 else short(names[n], 16), palette[n]) for n in places(used)}
    pictures = {name: palette[places(mask)] for name, mask in masks.items()}
    return pictures, legend if len(legend) <= MAX_IN_LEGEND else {}


def _add_legend(result: "Figure", legend: dict[int, tuple[str, Array]], columns: int) -> None:
    from matplotlib.patches import Patch

    keys = [Patch(facecolor=tuple(colour), edgecolor=INK) for _, colour in legend.values()]
    names = [name for name, _ in legend.values()]
    drawn = result.legend(keys, names, loc="outside lower center", ncols=columns, frameon=False)
    for text in drawn.get_texts():
        text.set(fontsize=9, **LITERAL)
