"""A recorded pass, by layer and with its gradients. All else in this folder reads it."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl import tasks
from minidl.core import graph
from minidl.core.graph import Node, Op
from minidl.core.tensor import Tensor
from minidl.graphs.recording import Call, Recorder, Value
from minidl.nn import Module, Sequential
from minidl.nn.built_in import Layer
from minidl.ops.probabilities import final_logits
from minidl.runtime import randomness
from minidl.runtime.devices import backend_for, use_backend
from minidl.runtime.storage import materialize
from minidl.tasks import width
from minidl_kernels import Array, get_backend

Target = int | str | None  # a class's number or name; None for the predicted one


@dataclass(eq=False)
class Step:
    """A value that depends on the input, and the op that made it."""

    name: str  # of the layer that it belongs to
    value: Array
    op: Any = None
    sources: Sequence["Step"] = ()
    operands: Sequence[Any] = field(default=(), repr=False)  # all of them, weights too

    @property
    def is_map(self) -> bool:
        return self.value.ndim == 4

    def rearrange(self, values: Array) -> Array:
        """Move other values, one for each of its input's, as this step moves its own."""
        mover = copy.copy(self.op)
        mover.backend = get_backend("reference")
        moved: Array = mover.forward(np.broadcast_to(values, self.sources[0].value.shape))
        return moved


@contextmanager
def inspecting(model: Module) -> Iterator[None]:
    """Evaluate, and leave the model and the random numbers as they were."""
    model.parameters()  # raises if a layer is unbuilt: running it would create weights
    state = randomness.get_state()
    try:
        with model.evaluating():
            yield
    finally:
        randomness.set_state(state)


class Trace:
    def __init__(self, model: Module, x: Tensor) -> None:
        self.model = model
        self.steps: dict[Node, Step] = {}  # oldest first
        self.layers: dict[str, Step] = {}  # each layer's output, and each op outside any layer
        self._groups: dict[str, Step] = {}  # the output of each Sequential
        self._names = {id(module): name for name, module in model.named_modules()}
        plain = use_backend("im2col") if backend_for("cpu").fuses else nullcontext()
        with inspecting(model), plain, graph.set_grad_enabled(True):
            call = Recorder(gradients_everywhere=True).run(model, self._start(x))
        self.output: Tensor = call.result
        self._note_all(call.body, "", False)

    def _start(self, x: Tensor) -> Tensor:
        """An input that wants a gradient gives even a frozen model a graph."""
        leaf = Tensor(x, requires_grad=True, device=self.model.device)
        start = leaf.reshape(x.shape)  # no leaf, so that `forward` may say `x -= mean`
        assert start.node is not None
        start.preprocessing = x.preprocessing
        self.input = self.steps[start.node] = Step("input", start.numpy())
        return start

    def _note_all(self, calls: list[Call], inside: str, in_layer: bool) -> None:
        for call in calls:
            if isinstance(call.what, Op):
                self._note_op(call, call.what, inside, in_layer)
            else:
                self._note_module(call, call.what)

    def _note_op(self, call: Call, op: Op, inside: str, in_layer: bool) -> None:
        node = call.outputs[0].node
        if node is None or not any(source in self.steps for source in node.inputs):
            return
        # Cut the weights out of this graph, which is ours alone: their gradients are not wanted.
        node.inputs = [source if source in self.steps else None for source in node.inputs]
        op.needs_grad = tuple(source is not None for source in node.inputs)
        sources = [self.steps[source] for source in node.inputs if source]
        arrays = [x.array if isinstance(x, Value) else x for x in call.inputs]
        step = self.steps[node] = Step(inside, _on_host(call.outputs[0]), op, sources, arrays)
        if not in_layer:
            step.name = self._unused(f"{inside}.{op_name(op)}".lstrip("."))
            self.layers[step.name] = step

    def _note_module(self, call: Call, module: Module) -> None:
        name = self._unused(self._names.get(id(module), type(module).__name__))
        self._note_all(call.body, name, isinstance(module, Layer))
        if isinstance(call.result, Tensor):
            (output,) = call.outputs
            step = self.steps.get(output.node) or Step(name, _on_host(output))  # type: ignore[arg-type]
            if step.op and step.name == f"{name}.{op_name(step.op)}":  # its last op speaks for it
                del self.layers[step.name]
                step.name = name
            (self._groups if isinstance(module, Sequential) else self.layers)[name] = step

    def _unused(self, name: str) -> str:
        """A second use of a name is "name#2"."""
        uses, taken = 1, self.layers | self._groups
        while (unique := f"{name}#{uses}" if uses > 1 else name) in taken:
            uses += 1
        return unique

    def layer(self, name: str | int) -> Step:
        known = self.layers | self._groups
        if str(name) not in known:
            raise ValueError(f"no layer {name!r}: choose from {_listed(list(known))}")
        return known[str(name)]

    def node(self, step: Step) -> Node:
        for node, other in self.steps.items():
            if other is step:
                return node
        raise ValueError(f"no gradient leads from layer {step.name} back to the input")

    # Classes

    def classes(self) -> list[Any]:
        output = self.output
        if not isinstance(output, Tensor) or output.ndim not in (1, 2):
            raise ValueError("the model must return one tensor, with a row of scores per input")
        if self.is_regression:
            return list(range(width(output)))
        return tasks.known_classes(self.model, output) or list(range(tasks.class_count(output)))

    @property
    def is_regression(self) -> bool:
        """Then each output takes the place of a class, and its value that of a probability."""
        return tasks.task_of(self.model) == "regression"

    def probabilities(self) -> Array:
        output, count = self.output, len(self.classes())
        if self.is_regression:
            table = output.numpy().reshape(-1, count)
        else:
            with graph.no_grad():
                table = output.backend.download(tasks.class_probabilities(self.model.task, output))
        tasks.refuse_nan(table)
        return table

    def label(self, number: int) -> str:
        name = self.classes()[number]
        return f"output {name}" if self.is_regression else f"class {name}"

    def choose(self, target: Target) -> Array:
        """The number of the class to explain, for each input."""
        names = [str(name) for name in self.classes()]
        if target is None:
            return self.probabilities().argmax(1)  # type: ignore[no-any-return]
        if target not in (names if isinstance(target, str) else range(len(names))):
            raise ValueError(f"no class {target!r}: there are {len(names)}, {_listed(names)}")
        number = names.index(target) if isinstance(target, str) else int(target)
        return np.full(len(self.output), number)

    def score_weights(self, target: Target) -> Array:
        """A class's score is the logits times these. A single logit speaks against class 0."""
        classes, output = self.choose(target), self.output
        single = width(output) == 1 and not self.is_regression
        rows = 2 * classes - 1 if single else classes[:, None] == np.arange(width(output))
        return np.reshape(rows, output.shape).astype(output.dtype)

    # Gradients

    def gradients(self, target: Target, until: Step | None = None) -> dict[Step, Array]:
        """Of a class's score, at every step or as far back as `until`."""
        weights = self.score_weights(target)
        with graph.set_grad_enabled(True):
            scores = final_logits(self.output)
        if not self.steps.keys() & (
            [] if scores.node is None else graph.topological_order(scores.node)
        ):
            raise ValueError("no gradient leads from the model's output back to its input")
        assert scores.node is not None
        return self.backward(scores.node, weights, until)

    def backward(self, node: Node, grad: Array, until: Step | None = None) -> dict[Step, Array]:
        backend, found = backend_for(self.model.device), {}
        for reached, total in graph.backward(
            node, backend.upload(grad, grad.dtype), retain_graph=True
        ):
            if step := self.steps.get(reached):
                found[step] = backend.download(materialize(total))
                if step is until:
                    break
        return found


def _on_host(value: Value) -> Array:
    return Tensor.wrap(value.array, value.tensor.device).numpy()


def op_name(op: Op) -> str:
    """As the function that applies it is spelt: MaxPool2d is max_pool2d."""
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", op.name).lower()


def _listed(names: list[str]) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) <= 16 else [*shown[:8], "...", *shown[-8:]])
