"""Recognise the layers that exporters spell out in several nodes, so that each runs as one op.

A pattern is (op, *patterns of its inputs), a number, or a name that stands for any value: the same
one wherever the name is repeated. A capital letter stands for a constant.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minidl.onnx.program import Node, Program, live_nodes
from minidl_kernels import Array

Found = dict[str, Any]  # what each name stands for, and for each op its nodes, innermost first


class Rewriter:
    def __init__(self, program: Program) -> None:
        self.constants, self.sources = dict(program.constants), dict(program.sources)
        self.shapes, self.images = program.shapes, program.images
        self.readers = Counter([*program.outputs, *(n for x in program.nodes for n in x.inputs)])
        self.producers: dict[str, Node] = {}

    def add(self, node: Node) -> None:
        self.producers[node.outputs[0]] = node
        for pattern, rule in RULES:
            for found in self.match(pattern, node.outputs[0], {}):
                new = rule(self, found)
                if new and self.shapes[node.outputs[0]] == self.shapes[new.outputs[0]]:
                    new = replace(new, outputs=node.outputs, scope=new.scope or node.scope)
                    self.producers[node.outputs[0]] = new
                    return

    def match(self, pattern: Any, name: str, found: Found) -> Iterator[Found]:
        if isinstance(pattern, str):
            if found.get(pattern, name) == name and pattern.isupper() == (name in self.constants):
                yield found | {pattern: name}
        elif not isinstance(pattern, tuple):
            if math.isclose(self.scalar(name), pattern, rel_tol=1e-6):
                yield found
        elif (node := self.producers.get(name)) and node.op == "Div" and pattern[0] == "Mul":
            if not isinstance(pattern[2], str | tuple):  # x / 6 for x * (1 / 6)
                yield from self.match(("Div", pattern[1], 1 / pattern[2]), name, found)
        elif node and node.op == pattern[0]:
            inputs = node.inputs[:1] if node.op in WITH_OPTIONS else node.inputs
            for each in [inputs, inputs[::-1]] if node.op in ("Add", "Mul") else [inputs]:
                for inner in self.match_all(pattern[1:], each, found):
                    yield inner | {node.op: [*inner.get(node.op, []), node]}

    def match_all(self, patterns: Sequence[Any], names: list[str], found: Found) -> Iterator[Found]:
        if not patterns and not names:
            yield found
        elif len(patterns) == len(names):
            for first in self.match(patterns[0], names[0], found):
                yield from self.match_all(patterns[1:], names[1:], first)

    def scalar(self, name: str) -> float:
        array = self.constants.get(name)
        return float(array.item()) if array is not None and array.size == 1 else math.nan

    def along(self, name: str, x: str, axis: int) -> Array | None:
        """A constant as a vector, if it has one number for each place along that axis of x."""
        array, shape = self.constants[name], self.shapes[x]
        wanted = [1] * len(shape)
        wanted[axis] = shape[axis]
        fits = [1] * (len(shape) - array.ndim) + list(array.shape) == wanted
        return array.ravel() if fits else None

    def constant(self, array: Array, like: str = "") -> str:
        name = f"\0{len(self.constants)}"
        self.constants[name], self.sources[name] = array, self.sources.get(like, "")
        return name


Rule = Callable[[Rewriter, Found], Node | None]


def recognise(program: Program) -> Program:
    """Of a folded program. A rule's node has as its output a value of the shape that it gives."""
    rewriter = Rewriter(program)
    for node in program.nodes:
        rewriter.add(node)
    nodes = live_nodes([*rewriter.producers.values()], program.outputs)
    return replace(program, nodes=nodes, constants=rewriter.constants, sources=rewriter.sources)


def _activation(op: str, **attributes: Any) -> Rule:
    return lambda _, found: Node(op, [found["x"]], [found["x"]], attributes)


def _hard_swish(rewriter: Rewriter, found: Found) -> Node | None:
    line = {"alpha": 0.2, "beta": 0.5} | found["HardSigmoid"][-1].attributes
    is_usual = math.isclose(line["alpha"], 1 / 6, rel_tol=1e-6) and line["beta"] == 0.5
    return _activation("HardSwish")(rewriter, found) if is_usual else None


def _dense(rewriter: Rewriter, found: Found) -> Node | None:
    product: Node = found["MatMul"][-1]
    weight = rewriter.constants[found["W"]]
    if weight.ndim != 2 or rewriter.readers[product.outputs[0]] > 1:
        return None
    if rewriter.along(found["B"], product.outputs[0], -1) is None:
        return None
    return replace(product, op="Dense", inputs=[found["x"], found["W"], found["B"]])


def _flatten_as_nhwc(rewriter: Rewriter, found: Found) -> Node | None:
    """Reorder a dense layer's weights once, instead of transposing every image that it is given."""
    product: Node = (found.get("Gemm") or found["MatMul"])[-1]
    (rows, w, *bias), x = product.inputs, found["x"]
    shape, weight = rewriter.shapes[x], rewriter.constants[w]
    is_flat = rewriter.shapes[rows] == (1, math.prod(shape)) and weight.ndim == 2
    if not (is_flat and x in rewriter.images) or shape[2:] == (1, 1):
        return None
    if max(rewriter.readers[rows], rewriter.readers[w]) > 1 or product.attributes.get("transA"):
        return None
    weight = weight.T if product.attributes.get("transB") else weight
    weight = weight.reshape(*shape[1:], -1).transpose(1, 2, 0, 3).reshape(weight.shape)
    flatten = replace(rewriter.producers[rows], op="FlattenNHWC", inputs=[x], attributes={})
    rewriter.producers[rows] = flatten
    options = {name: value for name, value in product.attributes.items() if name != "transB"}
    return replace(product, inputs=[rows, rewriter.constant(weight, w), *bias], attributes=options)


def _layer_norm(rewriter: Rewriter, found: Found) -> Node | None:
    x, axes = found["x"], set()
    for mean in found["ReduceMean"]:
        given = rewriter.constants.get([*mean.inputs, ""][1], mean.attributes.get("axes", ()))
        if len(given) != 1 or not mean.attributes.get("keepdims", 1):
            return None
        axes.add(int(given[0]) % len(rewriter.shapes[x]))
    if len(axes) > 1 or not (eps := rewriter.scalar(found["E"])) > 0:
        return None
    return _norm(rewriter, found, "AxisNormalization", min(axes), axis=min(axes), epsilon=eps)


def _group_norm(rewriter: Rewriter, found: Found) -> Node | None:
    """PyTorch reshapes each group into one channel, and takes an instance norm."""
    norm, shape = found["InstanceNormalization"][-1], rewriter.shapes[found["x"]]
    batch, groups = rewriter.shapes[norm.inputs[0]][:2]
    is_plain = (rewriter.constants[found["S"]] == 1).all() and not rewriter.constants[
        found["T"]
    ].any()
    restored = rewriter.shapes[found["Reshape"][-1].outputs[0]] == shape
    if not (is_plain and restored and len(shape) > 1 and batch == shape[0]) or shape[1] % groups:
        return None
    return _norm(rewriter, found, "GroupNormalization", 1, num_groups=groups, **norm.attributes)


def _norm(rewriter: Rewriter, found: Found, op: str, channel: int, **options: Any) -> Node | None:
    inputs = [found["x"]]
    for name in found["W"], found["B"]:
        if (vector := rewriter.along(name, found["x"], channel)) is None:
            return None
        inputs.append(rewriter.constant(vector, name))
    return Node(op, inputs, [found["x"]], options)


def _into_convolution(rewriter: Rewriter, found: Found) -> Node | None:
    """Keras leaves a BatchNorm's scale and shift as arithmetic after the convolution."""
    conv: Node = found["Conv"][-1]
    last: Node = found["Transpose"][-1] if "Transpose" in found else conv
    x, w, b = [*conv.inputs, ""][:3]
    axes = [0, 1] if last is conv else last.attributes.get("perm")
    from_keras = re.search("/|^const_fold", rewriter.sources.get(found["C"], ""))
    is_shared = any(rewriter.readers[name] > 1 for name in (w, *conv.outputs, *last.outputs))
    if not (axes and from_keras) or is_shared:
        return None
    if (vector := rewriter.along(found["C"], last.outputs[0], axes.index(1))) is None:
        return None
    weight, bias = rewriter.constants[w], rewriter.constants.get(b, np.zeros_like(vector))
    weight, bias = (
        ((weight.T * vector).T, bias * vector) if "Mul" in found else (weight, bias + vector)
    )
    new = replace(conv, inputs=[x, rewriter.constant(weight, w), rewriter.constant(bias)])
    rewriter.producers[conv.outputs[0]] = new
    return new if last is conv else last


# Their further inputs are options, which a rule looks up for itself.
WITH_OPTIONS = {"Reshape", "ReduceMean", "Conv"}

RELU6 = ("Clip", ("Add", "x", 3), 0, 6)
ERF = ("Add", ("Erf", ("Mul", "x", math.sqrt(0.5))), 1)
CENTRED = ("Sub", "x", ("ReduceMean", "x"))
GROUPED = ("Reshape", ("InstanceNormalization", ("Reshape", "x"), "S", "T"))

RULES: list[tuple[Any, Rule]] = [
    (("Mul", "x", ("Sigmoid", "x")), _activation("Swish")),
    (("Mul", RELU6, 1 / 6), _activation("HardSigmoid", alpha=1 / 6)),
    (("Mul", "x", ("HardSigmoid", "x")), _hard_swish),
    (("Mul", ("Mul", "x", RELU6), 1 / 6), _activation("HardSwish")),
    (("Mul", ("Mul", "x", ERF), 0.5), _activation("Gelu")),
    (("Mul", ("Mul", "x", 0.5), ERF), _activation("Gelu")),
    (("Mul", "x", ("Mul", ERF, 0.5)), _activation("Gelu")),
    *(
        ((op, (flatten, "x"), *weights), _flatten_as_nhwc)
        for op, weights in [("Gemm", "WB"), ("Gemm", "W"), ("MatMul", "W")]
        for flatten in ("Flatten", "Reshape")
    ),
    (("Add", ("MatMul", "x", "W"), "B"), _dense),
    *(
        ((op, convolved, "C"), _into_convolution)
        for op in ("Mul", "Add")
        for convolved in [("Conv", "x"), ("Transpose", ("Conv", "x"))]
    ),
    (("Add", ("Mul", GROUPED, "W"), "B"), _group_norm),
    *(
        (("Add", ("Mul", ("Div", CENTRED, deviation), "W"), "B"), _layer_norm)
        for squares in [("Pow", CENTRED, 2), ("Mul", CENTRED, CENTRED)]
        for deviation in [("Sqrt", ("Add", ("ReduceMean", squares), "E"))]
    ),
]
