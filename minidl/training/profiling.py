"""Where the time of a training step goes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from minidl.arity import input_count, split_inputs
from minidl.checks import check_int
from minidl.core import graph
from minidl.core.graph import Node
from minidl.core.tensor import Tensor, as_tensor
from minidl.nn import Module, observe
from minidl.runtime import randomness
from minidl.runtime.storage import materialize
from minidl.tasks import run_model
from minidl.terminal import format_table


class LayerTime(NamedTuple):
    name: str
    kind: str
    forward: float  # seconds, without those of the layers inside it
    backward: float


@dataclass(frozen=True, repr=False)
class Profile:
    """Print it for a table. `forward` and `backward` are the whole model's, run as in training."""

    layers: list[LayerTime]
    forward: float
    backward: float

    def __repr__(self) -> str:
        forward = sum(layer.forward for layer in self.layers)
        backward = sum(layer.backward for layer in self.layers)
        rows = [["layer", "type", "forward ms", "backward ms", "share"]]
        for name, kind, there, back in [*self.layers, ("layer by layer", "", forward, backward)]:
            share = (there + back) / (forward + backward)
            rows.append([name, kind, f"{there * 1e3:.2f}", f"{back * 1e3:.2f}", f"{share:.0%}"])
        rows.append(["fused", "", f"{self.forward * 1e3:.2f}", f"{self.backward * 1e3:.2f}", ""])
        note = "Each layer is timed on its own. Training runs neighbours together, as in 'fused'."
        return f"{format_table(rows, text_columns=2)}\n{note}"


def profile(model: Module, batch: Any, *, repeats: int = 5) -> Profile:
    """Median times of each layer on `batch` (inputs, or an `(x, y)` pair), in training mode.

    Deferred work is forced within the layer that asked for it. The model is left as it was.
    """
    one = [batch[0] if isinstance(batch, tuple) else batch]
    given = split_inputs(model, batch) if input_count(model) > 1 else one
    x = [as_tensor(item).to(model.device).detach() for item in given]
    if not all(module.built for module in model.modules()):
        model.build(*(item.shape[1:] for item in x))
    runs = range(1 + check_int(repeats, "repeats"))  # the first compiles kernels, and is dropped
    with _state_restored(model), model.in_mode(True), graph.set_grad_enabled(True):
        apart = [_Timer(model, by_layer=True).run(x) for _ in runs][1:]
        fused = [_Timer(model, by_layer=False).run(x) for _ in runs][1:]

    def times(timers: list[_Timer], module: Module) -> tuple[float, float]:
        return median(c.forward[module] for c in timers), median(c.backward[module] for c in timers)

    names = {module: name for name, module in model.named_modules()}
    layers = [
        LayerTime(names.get(module, ""), type(module).__name__, *times(apart, module))
        for module in apart[0].active_modules
    ]
    return Profile(layers, *times(fused, model))


@contextmanager
def _state_restored(model: Module) -> Iterator[None]:
    """Training mode draws dropout masks and moves BatchNorm's statistics."""
    random = randomness.get_state()
    constants = [(t, t.array) for t in model.state().values() if t.role == "constant"]
    try:
        yield
    finally:
        randomness.set_state(random)
        for tensor, array in constants:
            tensor.replace(array)


class _Timer:
    """One pass forward and back. Each stretch of time goes to the innermost module at work."""

    def __init__(self, model: Module, by_layer: bool) -> None:
        self.model, self.by_layer = model, by_layer
        self.forward: dict[Module, float] = defaultdict(float)
        self.backward: dict[Module, float] = defaultdict(float)
        self.callers = [model]
        self.active_modules: dict[Module, None] = {}  # those that computed something, in order
        self.module_of: dict[Node, Module] = {}

    def run(self, x: list[Tensor]) -> "_Timer":
        self.backend, self.mark = x[0].backend, 0.0
        self.lap()
        with observe(self.time_call if self.by_layer else None):
            output = run_model(self.model, *x)
        self.finish(output)
        self.forward[self.model] += self.lap()
        if output.node is not None:
            self.time_backward(output.node, self.backend.upload(_random_grad(output), output.dtype))
        self.module_of.clear()
        return self

    def lap(self) -> float:
        self.backend.download(self.backend.empty((1,), np.float32))  # waits for a GPU's queue
        previous, self.mark = self.mark, perf_counter()
        return self.mark - previous

    def finish(self, value: Any) -> None:
        if isinstance(value, Tensor):
            _ = value.array

    def time_call(self, module: Module, inputs: tuple[Any, ...], call: Callable[..., Any]) -> Any:
        self.charge(inputs)
        self.callers.append(module)
        known = len(self.active_modules)
        output = call(*inputs)
        self.charge(output if isinstance(output, tuple | list) else [output])
        if len(self.active_modules) == known and len(module.modules()) == 1:
            self.active_modules[module] = (
                None  # a frozen layer leaves no node to show that it worked
            )
        self.callers.pop()
        return output

    def charge(self, values: Any) -> None:
        """Charge the current module with `values`, and with the part of the graph behind them."""
        module = self.callers[-1]
        for value in values:
            self.finish(value)
        self.forward[module] += self.lap()
        todo = [getattr(value, "node", None) for value in values]
        while todo:
            if (node := todo.pop()) and not node.is_leaf and node not in self.module_of:
                self.module_of[node], self.active_modules[module] = module, None
                todo += node.inputs
        self.lap()

    def time_backward(self, root: Node, grad: Any) -> None:
        """Each node is given before its op runs, so a lap belongs to the node before."""
        users = {source: m for node, m in self.module_of.items() for source in node.inputs}
        module = self.model
        self.lap()
        for node, node_grad in graph.backward(root, grad):
            self.backward[module] += self.lap()
            module = self.module_of.get(node) or users.get(node) or self.model
            materialize(node_grad)
        self.backward[module] += self.lap()


def _random_grad(output: Tensor) -> Any:
    """A stand-in for a loss's gradient. Equal values would cancel in a softmax."""
    return np.random.default_rng(0).standard_normal(output.shape)
