"""Trace a model, and turn each step of the trace into ONNX nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minidl.core.graph import Op
from minidl.core.tensor import Tensor
from minidl.data import Preprocessing
from minidl.data.preprocessing import normalize_steps, pixel_range
from minidl.graphs.recording import Call
from minidl.graphs.tracing import Tracer
from minidl.graphs.undoing import undone
from minidl.models import Normalize
from minidl.nn import Module
from minidl.nn.graph import CONSTANT
from minidl.nn.graph_functions import call_for
from minidl.nn.programs import Operand, Step
from minidl.onnx.exporting import arithmetic, layers, shaping
from minidl.onnx.exporting.builder import FLOAT, Builder, Value, file_order, fixed, plain
from minidl_kernels import Array, Shape

CONVERTERS = arithmetic.CONVERTERS | shaping.CONVERTERS | layers.CONVERTERS
BATCHES = 2, 5  # each step runs at both, which shows the lengths that depend on the batch size


class Translation:
    """The nodes of a model. `recipes` says, for each input, how pictures become it, if they do."""

    def __init__(
        self, model: Module, shapes: Sequence[Shape], recipes: Sequence[Preprocessing | None]
    ) -> None:
        tracer = Tracer(model, [*map(_example, shapes, recipes)], flat=True)
        self.graph = tracer.graph()
        with undone(model), self.graph.evaluating():
            program = self.graph.program()
            inputs, outputs = _names("input", len(shapes)), _names("output", len(program.results))
            self.builder = Builder([*inputs, *outputs])
            self.inputs = [
                Value(name, (None, *shape), FLOAT, file_order(len(shape) + 1), is_batch=True)
                for name, shape in zip(inputs, shapes)
            ]
            # The values that are `pixels * scale + shift`, with those three.
            self.rescaled: dict[Value, tuple[Value, Array, Array]] = {}
            self.values = [*map(self.normalized, self.inputs, recipes)]
            self.trials: list[list[Any]] = [tracer.inputs(batch) for batch in BATCHES]
            names = {id(module): name for name, module in model.named_modules()}
            layers = _layers(tracer.drafts["eval"][0].call)
            for step, spent, layer in zip(program.steps, program.spent, layers, strict=True):
                self.builder.layer = names.get(id(layer), "")
                self.values += self.convert(step, layer)
                for number in spent:
                    self.trials[0][number] = self.trials[1][number] = None
            self.outputs = dict(zip(outputs, map(self.value, program.results)))
        self.builder.finish(self.outputs)

    def normalized(self, pixels: Value, recipe: Preprocessing | None) -> Value:
        if not normalize_steps(recipe):
            return pixels
        self.builder.layer = "normalize"
        black, white = pixel_range(recipe)
        return self.rescale(pixels, white - black, black)

    def rescale(self, pixels: Value, scale: Array, shift: Array) -> Value:
        b, (scale, shift) = self.builder, np.broadcast_arrays(np.ravel(scale), np.ravel(shift))
        scaled = b.node("Mul", pixels.name, b.get(fixed(scale), pixels.order))
        name = b.node("Add", scaled, b.get(fixed(shift), pixels.order))
        result = replace(
            pixels, name=name, shape=(*pixels.shape[:3], max(pixels.shape[3], len(scale)))
        )
        self.rescaled[result] = pixels, scale, shift
        return result

    def value(self, x: Operand) -> Any:
        if isinstance(x, str):
            return fixed(self.graph[x].numpy(), "" if x.startswith(CONSTANT) else x)
        return self.values[x] if type(x) is int else None if x is None else fixed(x)

    def convert(self, step: Step, layer: Module) -> list[Value]:
        results, operands = self.run(step), [*map(self.value, step.inputs)]
        if step.function != "dropout" and all(x is None or x.array is not None for x in operands):
            weights = [x.name for x in operands if x and x.name]
            name = f"{weights[0]}/{step.function}" if weights else ""
            return [fixed(tensor.numpy(), name) for tensor in results[0]]
        if type(layer) is Normalize and operands[0] in self.rescaled and step.function != "to":
            # That layer undoes the preprocessing's own normalising, so the two become one.
            (pixels, scale, shift), row = self.rescaled[operands[0]], operands[1].array[0]
            merged = (scale, shift + row) if step.function == "add" else (scale * row, shift * row)
            return [self.rescale(pixels, *merged)]
        self.builder.expected = [*map(_described, *results)]
        converted = CONVERTERS[step.function](self.builder, *operands, **step.options)
        return converted if isinstance(converted, list) else [converted]

    def run(self, step: Step) -> list[list[Tensor]]:
        results = []
        for tensors in self.trials:
            results.append(self.graph.run_step(step, tensors))
            tensors += results[-1]
        return results


def _example(shape: Shape, recipe: Preprocessing | None) -> Tensor:
    black, white = pixel_range(recipe)
    pixels = np.random.default_rng(0).random((BATCHES[0], *shape))
    example = Tensor(black + pixels * (white - black), dtype="float32")
    example.preprocessing = recipe  # as a dataset's batch has it, for a Normalize layer to read
    return example


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{number}" for number in range(count)]


def _layers(call: Call) -> Iterator[Any]:
    """For each step, the innermost module that took it."""
    for inner in call.body:
        if not isinstance(inner.what, Op):
            yield from _layers(inner)
        elif call_for(inner.what, ()):
            yield call.what


def _described(a: Tensor, b: Tensor) -> Value:
    shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape))
    return Value(
        "",
        shape,
        FLOAT if a.dtype.kind == "f" else a.dtype,
        plain(a.ndim),
        is_batch=a.shape[:1] + b.shape[:1] == BATCHES,
    )
