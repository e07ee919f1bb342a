"""Figures of numbers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from minidl.plots.canvas import BLUE, GREY, INK, LITERAL, ORANGE, figure, short, tidy
from minidl.plots.pictures import draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from minidl.plots.notebook import Figure

HELD_OUT = ("validation", "valid", "val")
MAX_NAMED = 50  # classes in a confusion table; with more, names would overlap


def curves(
    history: Mapping[str, Sequence[float]], *, title: str | None = None, xlabel: str = "epoch"
) -> "Figure":
    """A panel for each quantity, in which "val_loss" or "validation loss" lies over "loss"."""
    panels: dict[str, dict[str, Sequence[float]]] = {}
    for name, values in history.items():
        first, _, rest = name.replace("_", " ").partition(" ")
        held_out = first in HELD_OUT and rest
        quantity = rest if held_out or (rest and first in ("train", "training")) else name
        if len(values):
            panel = panels.setdefault(quantity.replace("_", " "), {})
            panel["validation" if held_out else "training"] = values
    if not panels:
        raise ValueError("there are no values to plot")
    result = figure(4.4 * len(panels), 3.2, title)
    for index, (quantity, lines) in enumerate(panels.items(), 1):
        axes = result.add_subplot(1, len(panels), index)
        for label, values in lines.items():
            colour, marker = BLUE if label == "training" else ORANGE, "o" * (len(values) <= 30)
            epochs = np.arange(1, len(values) + 1)
            axes.plot(epochs, values, color=colour, marker=marker, markersize=3.5, label=label)
        axes.set_title(quantity, loc="left", fontsize=11, **LITERAL)
        axes.set_xlabel(xlabel, **LITERAL)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if "validation" in lines:
            axes.legend(frameon=False, fontsize=9)
        tidy(axes, grid="y")
    return result


def confusion(
    table: ArrayLike, classes: Sequence[Any] | None = None, *, title: str | None = None
) -> "Figure":
    """Counts as `table[true, predicted]`, each shaded by its share of the true class."""
    counts = np.asarray(table)
    if counts.ndim != 2 or counts.shape[0] != counts.shape[1] or not counts.size:
        raise ValueError(f"a confusion table is square, not of shape {counts.shape}")
    names = _names(classes, len(counts))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = min(2.8 + 0.38 * len(counts), 11)
    result = figure(side, side, title)
    axes = result.add_subplot(xlabel="predicted", ylabel="true")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    if len(counts) <= MAX_NAMED:
        size = 10 if len(counts) <= 20 else 7
        slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        style = LITERAL | (slant if max(map(len, names)) > 3 else {})
        axes.set_xticks(range(len(names)), names, fontsize=size, **style)
        axes.set_yticks(range(len(names)), names, fontsize=size, **LITERAL)
        for row, column in zip(*np.nonzero(counts)):
            ink, text = "white" if shares[row, column] > 0.55 else INK, str(counts[row, column])
            axes.text(column, row, text, ha="center", va="center", color=ink, fontsize=size)
    axes.spines[:].set_color(GREY)
    axes.tick_params(length=0)
    return result


def bars(
    values: ArrayLike,
    names: Sequence[Any] | None = None,
    *,
    title: str | None = None,
    fmt: str = "{:g}",
) -> "Figure":
    """A labelled bar for each value, such as the number of pictures in each class."""
    lengths = _row(values)
    result = figure(5.5, min(0.6 + 0.32 * len(lengths), 30), title)
    _bars(result.add_subplot(), lengths, _names(names, len(lengths)), fmt, BLUE)
    return result


def probabilities(
    values: ArrayLike,
    classes: Sequence[Any] | None = None,
    *,
    image: ArrayLike | None = None,
    top: int = 10,
    title: str | None = None,
) -> "Figure":
    """The likeliest classes for one input, beside its picture if given."""
    chances = _row(values)
    names, order = _names(classes, len(chances)), np.argsort(-chances, kind="stable")[:top]
    result = figure(5 if image is None else 7.5, max(2.8, 0.32 * len(order)), title)
    if image is None:
        axes = result.add_subplot()
    else:
        left, axes = result.subplots(1, 2, width_ratios=(2, 3))
        draw(left, image)
    colours = [BLUE] + [GREY] * (len(order) - 1)
    _bars(axes, chances[order], [names[i] for i in order], "{:.1%}", colours)
    axes.set_xlim(0, 1.18)
    return result


def _bars(axes: "Axes", values: Any, names: list[str], fmt: str, colour: Any) -> None:
    drawn = axes.barh(range(len(values)), values, height=0.7, color=colour)
    axes.bar_label(drawn, [fmt.format(value) for value in values], padding=3, fontsize=9)
    axes.set_yticks(range(len(names)), names, **LITERAL)
    axes.set(xticks=[], ylim=(len(values) - 0.4, -0.6), xmargin=0.15)
    tidy(axes)
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)


def _row(values: ArrayLike) -> Any:
    row = np.atleast_1d(np.squeeze(np.asarray(values)))
    if row.ndim != 1 or not row.size:
        raise ValueError(f"expected one row of numbers, not shape {row.shape}")
    return row


def _names(names: Sequence[Any] | None, count: int) -> list[str]:
    if names is not None and len(names) != count:
        raise ValueError(f"{len(names)} names do not go with {count} values")
    return [short(name) for name in (range(count) if names is None else names)]
