"""The two limits on any kernel, arithmetic and memory, and a plot of results beneath them."""

from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minidl_kernels import Array, Backend, buffers
from minidl_kernels.lab.measure import times_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STREAM_FLOATS = 1 << 25  # 128 MB, more than a cache holds


class Limits(NamedTuple):
    gflops: float
    gigabytes_per_second: float  # read plus written


def _doubled(x: Any) -> Any:
    return x + x


def _arithmetic(backend: Backend) -> tuple[Callable[[], object], int]:
    if backend.device == "cpu":
        from minidl_kernels.lab import peak

        return peak.workload()
    square = backend.full((4096, 4096), 1, np.float32)  # cuBLAS keeps a GPU full with this
    return lambda: square @ square, 2 * len(square) ** 3


def measure_limits(backend: Backend, seconds: float) -> Limits:
    def best_rate(call: Callable[[], object], amount: int) -> float:
        call()  # compiles it
        return amount / min(times_of(call, backend, seconds)) / 1e9

    def bandwidth(large: Array) -> float:
        return best_rate(lambda: backend.map(_doubled, large), 2 * large.nbytes)

    gflops = best_rate(*_arithmetic(backend))
    limits = Limits(gflops, bandwidth(backend.full((STREAM_FLOATS,), 1, np.float32)))
    buffers.release()
    return limits


def plot(figure: "Figure", rows: list[dict[str, Any]], limits: Limits) -> None:
    """Each timed row at its operations per byte and its speed, under the limits' roof."""
    passes, rungs = (list(dict.fromkeys(row[key] for row in rows)) for key in ("pass", "rung"))
    panels = figure.subplots(1, len(passes), sharey=True, squeeze=False)[0]
    ridge = limits.gflops / limits.gigabytes_per_second
    spanned = [ridge, *(row["flops"] / row["bytes"] for row in rows)]
    intensities = np.array([min(spanned) / 3, ridge, max(spanned) * 3])
    roof = np.minimum(intensities * limits.gigabytes_per_second, limits.gflops)
    label = f"{limits.gigabytes_per_second:.0f} GB/s, {limits.gflops:.0f} GFLOP/s"
    for axes, pass_name in zip(panels, passes):
        axes.loglog(intensities, roof, color="black", label=label)
        for rung, marker in zip(rungs, cycle("vsDo^xP*")):
            timed = [
                r for r in rows if (r["pass"], r["rung"], r["status"]) == (pass_name, rung, "ok")
            ]
            points = [r["flops"] / r["bytes"] for r in timed], [r["gflops"] for r in timed]
            axes.plot(*points, marker, alpha=0.8, label=rung.replace("$", r"\$"))
        axes.set(title=pass_name, xlabel="operations per byte")
        axes.grid(color="#e2e8f0")
    panels[0].set_ylabel("GFLOP/s, as a direct convolution")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
