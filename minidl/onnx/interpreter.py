"""Run an ONNX graph with minidl's ops, as a module that `md.trace` can record."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minidl import nn
from minidl.core.graph import no_grad
from minidl.core.tensor import Tensor
from minidl.onnx import limits, naming
from minidl.onnx.handlers import HANDLERS
from minidl.onnx.program import Node, Program, UnsupportedError, live_nodes
from minidl.onnx.step import Parts, Step
from minidl.onnx.values import Value, from_data
from minidl.runtime.devices import use_backend
from minidl_kernels import Shape

NHWC = 2, 3, 1  # the order of an NCHW value's axes in minidl, after the batch
# What a node with senseless inputs or attributes makes its handler raise.
FAULTS = ValueError, TypeError, LookupError, ArithmeticError, AttributeError
LAYER_OPS = "Conv", "Gemm", "MatMul", "Dense", "Normalization"


class Interpreter(nn.Module):
    """It takes and gives NHWC. The file's weights become its layers during its first run."""

    def __init__(self, program: Program, channels_last: bool) -> None:
        self.program, self.channels_last, self.parts = program, channels_last, Parts()
        self.named: dict[str, Any] = {}

    def name_parts(self) -> None:
        """Call it after the first run."""
        self.named = dict(naming.named_parts(self.parts.made.values(), self.program))

    def members(self) -> Iterator[tuple[str, Any]]:
        return iter(self.named.items())

    def forward(self, *inputs: Tensor) -> Any:
        values = {}
        for name, x in zip(self.program.inputs, inputs, strict=True):
            values[name] = from_data(x, self.input_order(x.ndim), x.ndim)
        results = run(self.program, values, self.parts)
        outputs = tuple(value.laid_out(self.output_order(value)) for value in results)
        return outputs if len(outputs) > 1 else outputs[0]

    def input_order(self, ndim: int) -> Sequence[int]:
        return NHWC if ndim == 4 and not self.channels_last else range(1, ndim)

    def output_order(self, value: Value) -> Sequence[int]:
        if value.is_constant:
            raise ValueError("one of its outputs does not depend on the input")
        if value.shape[:1] != (1,):  # the graph has squeezed out its batch of 1
            return range(value.ndim)
        is_nchw = value.ndim == 4 and (value.order == NHWC or not self.channels_last)
        return NHWC if is_nchw else range(1, value.ndim)


def run(program: Program, inputs: Mapping[str, Value], parts: Parts) -> list[Value]:
    """The outputs of a folded program."""
    values = _constants(program) | dict(inputs)
    last_reader = {name: node for node in program.nodes for name in node.inputs}
    after_layer: set[str] = set()
    for node in program.nodes:
        step = Step(node, parts, not after_layer.isdisjoint(node.inputs))
        if step.after_layer or any(word in node.op for word in LAYER_OPS):
            after_layer.update(node.outputs)
        values.update(zip(node.outputs, _handle(step, [values.get(n) for n in node.inputs])))
        for name in set(node.inputs).difference(program.outputs, [""]):
            if last_reader[name] is node:
                del values[name]
    return [values[name] for name in program.outputs]


def fold(program: Program, inputs: Mapping[str, Value]) -> Program:
    """Compute all that is constant for inputs of these shapes, and find every value's shape.

    Each node runs first on a batch of no examples. That takes no time and no memory, so the size
    of a result is checked before it is made.
    """
    values = _constants(program) | {name: _emptied(x) for name, x in inputs.items()}
    room = limits.FOLDED + 4 * sum(array.size for array in program.constants.values())
    nodes, folded, activations = [], 0, 0
    with use_backend("reference"), no_grad(), np.errstate(all="ignore"):
        for node in program.nodes:
            given = [values.get(name) for name in node.inputs]
            is_constant = all(x.is_constant for x in given if x)
            trial = [x and _emptied(x) for x in given] if is_constant else given
            results = _handle(Step(node, Parts(), False), trial)
            size = sum(result.size for result in results)
            if is_constant or results[0].is_constant:
                folded += size * (node.op not in ("Constant", "Identity"))  # which make nothing
                limits.check_size([folded], room, f"with {node.op}, its constants")
                results = _as_constants(node, given)
            else:
                limits.check_size([size], what=f"the result of {node.op}")
                limits.check_size([activations := activations + size], limits.ACTIVATIONS, "it")
                nodes.append(node)
            values.update(zip(node.outputs, results))
    nodes = live_nodes(nodes, program.outputs)
    needed = {name for node in nodes for name in node.inputs} | {*program.outputs}
    constants = {name: x for name, x in values.items() if x.is_constant and name in needed}
    return replace(
        program,
        nodes=nodes,
        constants={name: x.array for name, x in constants.items()},
        sources={name: x.source for name, x in constants.items() if x.source},
        shapes={name: x.shape for name, x in values.items()},
        images={name for name, x in values.items() if x.order == NHWC and x.shape[0] == 1},
    )


def blank(shape: Shape) -> Value:
    """An input of this shape for `fold`, which needs no examples."""
    limits.check_size(shape, what="its input")
    return from_data(Tensor(np.zeros((0, *shape), np.float32)), range(len(shape)), len(shape))


def _constants(program: Program) -> dict[str, Value]:
    pairs = program.constants.items()
    return {name: Value.of(array, program.sources.get(name, "")) for name, array in pairs}


def _emptied(value: Value) -> Value:
    return replace(value, data=value.data[:0])


def _as_constants(node: Node, inputs: list[Value | None]) -> list[Value]:
    """Floats that are computed from a weight, such as a resized position embedding, stay one."""
    source = next((x.source for x in inputs if x and x.source), "")
    arrays = [result.to_numpy() for result in _handle(Step(node, Parts(), False), inputs)]
    return [Value.of(a, source if a.dtype.kind == "f" and a.size > 1 else "") for a in arrays]


def _handle(step: Step, inputs: list[Value | None]) -> list[Value]:
    node, handler = step.node, HANDLERS[step.op]
    place = f"{node.op} at {node.scope or node.outputs[0]!r:.80}"
    try:
        if unknown := node.attributes.keys() - inspect.signature(handler).parameters.keys():
            raise UnsupportedError(f"the attribute {min(unknown)}")
        result = handler(step, *inputs, **node.attributes)
        results = result if isinstance(result, list) else [result]
        if any(node.outputs[len(results) :]):
            raise UnsupportedError("further outputs")
        if _loses_integers(node.op, inputs, results[0]):
            raise UnsupportedError("arithmetic on integer values that depend on the input")
        return results
    except UnsupportedError as error:
        raise UnsupportedError(f"{place}: minidl does not support {error}") from None
    except FAULTS as error:
        raise ValueError(f"{place}: {error!s:.300}") from error


def _loses_integers(op: str, inputs: list[Value | None], result: Value) -> bool:
    """minidl's arithmetic gives floats, which a later division would not round as ONNX does."""
    if result.is_constant or op.startswith("Cast") or result.data.dtype.kind != "f":
        return False
    typical = inputs[-1 if op == "Where" else 0]
    return typical is not None and typical.data.dtype.kind in "iu"
