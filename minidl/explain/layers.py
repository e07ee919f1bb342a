"""What each layer gives, receives and holds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import plots
from minidl.explain.inputs import in_batches
from minidl.explain.results import ByLayer, Result
from minidl.explain.trace import Target, Trace
from minidl.nn import Module
from minidl.plots.canvas import LITERAL, tidy
from minidl.training import GradientNorms
from minidl_kernels import Array

if TYPE_CHECKING:
    from minidl.plots.notebook import Figure

MOST_DRAWN = 64  # channels or filters of one layer


def activations(model: Module, x: Any) -> ByLayer:
    """Every layer's output, in the order of their calls, with a row for each input."""
    trace = Trace(model, next(in_batches(model, x)))
    return ByLayer({name: step.value for name, step in trace.layers.items()}, _draw_maps)


def gradients(model: Module, x: Any, target: Target = None) -> ByLayer:
    """The gradient of a class's score that reaches each layer's output, and the "input"."""
    trace = Trace(model, next(in_batches(model, x)))
    found, steps = trace.gradients(target), {"input": trace.input} | trace.layers
    return ByLayer({name: found[s] for name, s in steps.items() if s in found}, _draw_maps)


def _draw_maps(arrays: dict[str, Array]) -> "Figure":
    """The first input's maps; or for a network without any, its rows of values."""
    maps = {name: values[0] for name, values in arrays.items() if values.ndim == 4}
    rows = {name: values[0].reshape(1, -1, 1) for name, values in arrays.items()}
    cut = {
        f"{name} (first channels)" if values.shape[2] > MOST_DRAWN else name: values[
            ..., :MOST_DRAWN
        ]
        for name, values in (maps or rows).items()
    }
    return plots.feature_maps(cut, columns=16 if maps else 1)


def filters(model: Module) -> ByLayer:
    """Each convolution's weights, as (filters, height, width, input channels)."""
    weights = {
        name.removesuffix(".weight"): weight.numpy().transpose(3, 0, 1, 2)
        for name, weight in model.named_parameters().items()
        if weight.ndim == 4
    }
    if not weights:
        raise ValueError("this model has no convolution, and so no filters")
    return ByLayer(weights, _draw_filters)


def _draw_filters(banks: dict[str, Array]) -> "Figure":
    """The first layer's: in colour if it takes three channels, else each on its strongest."""
    name, bank = next(iter(banks.items()))
    shown = [
        w if w.shape[2] == 3 else w[..., np.abs(w).sum((0, 1)).argmax()] for w in bank[:MOST_DRAWN]
    ]
    columns = min(len(shown), 16 if len(shown) > 32 else 8)
    return plots.images(shown, columns=columns, signed=True, title=f"Filters of layer {name}")


@dataclass(frozen=True, eq=False)
class Sparsity(Result):
    zeros: dict[str, float]  # the share of each layer's values that are exactly 0
    dead: dict[str, Array]  # the numbers of its channels that were 0 everywhere, for every input

    def figure(self) -> "Figure":
        shares, title = list(self.zeros.values()), "Zeros and dead channels, by layer"
        figure = plots.bars(shares, list(self.zeros), fmt="{:.0%}", title=title)
        for label, dead in zip(figure.axes[0].texts, self.dead.values()):
            label.set_text(label.get_text() + f", {len(dead)} dead" * bool(len(dead)))
        return figure


def sparsity(model: Module, inputs: Any, *, batch_size: int = 16) -> Sparsity:
    """How much of each layer is silent over these inputs, which may be a whole dataset."""
    active: dict[str, Array] = {}
    sizes: dict[str, int] = {}
    for x in in_batches(model, inputs, batch_size):
        for name, step in Trace(model, x).layers.items():
            values = step.value.reshape(-1, step.value.shape[-1] if step.value.ndim > 1 else 1)
            active[name] = active.get(name, 0) + np.count_nonzero(values, axis=0)
            sizes[name] = sizes.get(name, 0) + values.size
    zeros = {name: 1 - int(counts.sum()) / sizes[name] for name, counts in active.items()}
    return Sparsity(zeros, {name: np.flatnonzero(counts == 0) for name, counts in active.items()})


def gradient_sizes(recorded: GradientNorms) -> ByLayer:
    """The length of each layer's gradient, weights and bias together, at each step of training."""
    squares: dict[str, list[Array]] = {}
    for name, norms in recorded.norms.items():
        squares.setdefault(name.rpartition(".")[0] or name, []).append(np.square(norms))
    if not squares:
        raise ValueError("no gradients were recorded: pass this among the callbacks of fit first")
    return ByLayer({name: np.sqrt(np.sum(s, axis=0)) for name, s in squares.items()}, _draw_sizes)


def _draw_sizes(sizes: dict[str, Array]) -> "Figure":
    from matplotlib import colormaps

    figure = plots.figure(7.5, max(3.6, 0.2 * len(sizes)), "Gradient size by layer")
    axes = figure.add_subplot(xlabel="step", yscale="log")
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(sizes)))
    lines = [
        axes.plot(np.arange(len(s)) + 1, s, color=c)[0] for s, c in zip(sizes.values(), colours)
    ]
    legend = figure.legend(lines, list(sizes), loc="outside right upper", frameon=False, fontsize=8)
    for text in legend.get_texts():
        text.set(**LITERAL)
    tidy(axes, grid="y")
    return figure
