"""Sum results over layers, and plot them. A row is one pass of one problem on one rung."""

from collections import defaultdict
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minidl_kernels.lab.roofline import Limits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]
TOP_RUNGS = ("cpu", "cuda", "torch", "onnxruntime")  # every kind of layer has them
# Ten colours and nine markers, so that no two rungs look alike.
COLOURS, MARKERS = [f"C{number}" for number in range(10)], "vsDo^xP*h"


class Total(NamedTuple):
    seconds: float
    flops: int


def distinct(rows: list[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def rung_names(rows: list[Row]) -> list[str]:
    """In the order of a ladder, even if the rows are from several."""
    return sorted(distinct(rows, "rung"), key=lambda name: name in TOP_RUNGS)


def totals(rows: list[Row], where: Row) -> dict[str, Total]:
    """Over the matching rows' layers, repeats included, for each rung that timed them all."""
    rows = [row for row in rows if where.items() <= row.items()]
    timed = defaultdict(list)
    for row in rows:
        if row["status"] == "ok":
            timed[row["rung"]].append(row)

    def summed(own: list[Row], key: str) -> Any:
        return sum(row[key] * max(len(row["layers"]), 1) for row in own)

    return {
        rung: Total(summed(own, "median_seconds"), summed(own, "flops"))
        for rung, own in timed.items()
        if len(own) == len(distinct(rows, "problem"))
    }


def plot_roofline(figure: "Figure", rows: list[Row], limits: Limits) -> None:
    """Each timed row at its operations per byte and its speed, under the limits' roof."""
    passes, styles = distinct(rows, "pass"), _styles(rows)
    panels = figure.subplots(1, len(passes), sharey=True, squeeze=False)[0]
    ridge = limits.gflops / limits.gigabytes_per_second
    spanned = [ridge, *(row["flops"] / row["bytes"] for row in rows)]
    intensities = np.array([min(spanned) / 3, ridge, max(spanned) * 3])
    roof = np.minimum(intensities * limits.gigabytes_per_second, limits.gflops)
    label = f"{limits.gigabytes_per_second:.0f} GB/s, {limits.gflops:.0f} GFLOP/s"
    for axes, pass_name in zip(panels, passes):
        axes.loglog(intensities, roof, color="black", label=label)
        for rung, style in styles.items():
            wanted = pass_name, rung, "ok"
            if timed := [r for r in rows if (r["pass"], r["rung"], r["status"]) == wanted]:
                points = [r["flops"] / r["bytes"] for r in timed], [r["gflops"] for r in timed]
                axes.plot(*points, linestyle="none", alpha=0.8, **style)
        axes.set(title=pass_name, xlabel="operations per byte")
    panels[0].set_ylabel("GFLOP/s, by the direct method")
    _finish(figure)


def plot_sweep(figure: "Figure", rows: list[Row], limits: Limits, swept: str) -> None:
    """Each rung's time, and below it its speed, against the size that was swept."""
    passes, values = distinct(rows, "pass"), sorted(distinct(rows, "sweep"))
    panels = figure.subplots(2, len(passes), sharex=True, sharey="row", squeeze=False)
    for (times, speeds), pass_name in zip(panels.T, passes):
        speeds.axhline(limits.gflops, color="black", label=f"peak, {limits.gflops:.0f} GFLOP/s")
        found = [totals(rows, {"pass": pass_name, "sweep": value}) for value in values]
        for rung, style in _styles(rows).items():
            if any(rung in at_value for at_value in found):  # where it has no time, a gap
                seconds, flops = np.array([f.get(rung, (np.nan, np.nan)) for f in found]).T
                times.plot(values, seconds * 1e3, **style)
                speeds.plot(values, flops / seconds / 1e9, **style)
        times.set(title=pass_name, yscale="log")
        is_wide = values[0] > 0 and values[-1] >= 8 * values[0]
        speeds.set(xlabel=swept, xscale="log" if is_wide else "linear", yscale="log")
        speeds.set_xticks(values, [str(value) for value in values])
        speeds.set_xticks([], minor=True)
    panels[0, 0].set_ylabel("median ms")
    panels[1, 0].set_ylabel("GFLOP/s, by the direct method")
    _finish(figure)


def _styles(rows: list[Row]) -> dict[str, dict[str, Any]]:
    return {
        rung: {"color": colour, "marker": marker, "label": rung.replace("$", r"\$")}
        for rung, colour, marker in zip(rung_names(rows), cycle(COLOURS), cycle(MARKERS))
    }


def _finish(figure: "Figure") -> None:
    """A grid, plain numbers, and one legend for all the panels."""
    from matplotlib.ticker import LogLocator

    lines: dict[Any, Any] = {}
    for axes in figure.axes:
        axes.grid(color="#e2e8f0")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        if high < 100 * low:  # powers of ten alone would be too few
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        lines |= {line.get_label(): line for line in axes.lines}
    figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
