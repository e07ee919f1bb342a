"""Make an `nn.Graph` of an ONNX program, by tracing the interpreter as it runs it."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl import nn
from minidl.checks import check_int
from minidl.errors import TraceError
from minidl.graphs.tracing import Tracer
from minidl.onnx import batching, patterns
from minidl.onnx.interpreter import Interpreter, blank, fold
from minidl.onnx.program import Program
from minidl.runtime.devices import use_backend
from minidl.saving.load_plan import Details
from minidl_kernels import Shape

WINDOW_OPS = {"Conv", "ConvTranspose", "MaxPool", "AveragePool"}


class QuickTracer(Tracer):
    batches = 0, 1  # enough to find the batch axis, and no node can see how long that is


def as_graph(program: Program, name: str, input_shape: Sequence[Any] | None) -> nn.Graph:
    channels_last = _has_channels_last(program)
    shapes = _input_shapes(program, channels_last, input_shape)
    details = _details(program, len(shapes))
    in_file = [s if channels_last or len(s) != 3 else (s[2], *s[:2]) for s in shapes]
    inputs = {key: blank((1, *shape)) for key, shape in zip(program.inputs, in_file)}
    single = fold(batching.for_one_example(program, in_file), inputs)
    model = Interpreter(patterns.recognise(single), channels_last)
    with use_backend("reference"):  # compiles no kernel
        model(*(np.zeros((0, *shape), np.float32) for shape in shapes))  # which makes its layers
    model.name_parts()
    batching.check_examples_apart(program, model, in_file)
    rng = np.random.default_rng(0)
    examples = [rng.random((1, *shape), np.float32) for shape in shapes]
    try:
        graph = QuickTracer(model.eval(), examples, fixed_size=True).graph()
    except TraceError as error:
        raise ValueError(f"its graph cannot be traced: {error}") from None
    graph._kind, graph.mode_is_own = name, False  # so it still trains as a part of another model
    details.store_on(graph)
    return graph


def _has_channels_last(program: Program) -> bool:
    """As in Keras's files, which transpose their input for the first convolution."""
    if "minidl" in program.metadata:
        return False
    reached, moved = set(program.inputs), False
    for node in program.nodes:
        if reached.isdisjoint(node.inputs):
            continue
        reached.update(node.outputs)
        if node.op == "Transpose" and node.attributes.get("perm") == [0, 3, 1, 2]:
            return True
        if node.op in WINDOW_OPS and not moved:
            return False
        if node.op in WINDOW_OPS:
            break
        moved |= node.op in ("Transpose", "Reshape")
    images = [lengths for lengths in program.inputs.values() if len(lengths) == 4]
    return any((last or 5) <= 4 < (first or 5) for _, first, _, last in images)


def _input_shapes(program: Program, channels_last: bool, given: Any) -> list[Shape]:
    """Of one example for each input, in minidl's layout. A picture may be given as its size."""
    if not program.inputs or not all(program.inputs.values()):
        raise ValueError("it does not state the shape of a batch for each input")
    if given is not None and not (isinstance(given, Sequence) and given):
        raise TypeError(f"input_shape must be a tuple of sizes, not {given!r}")
    several = given is not None and np.iterable(given[0])
    wishes: Any = given if several else [given] * len(program.inputs)
    if len(wishes) != len(program.inputs):
        raise ValueError(f"it has {len(program.inputs)} inputs, and got {len(wishes)} shapes")
    shapes: list[Any] = []
    for (_, *stated), wish in zip(program.inputs.values(), wishes):
        stated = stated if channels_last or len(stated) != 3 else [*stated[1:], stated[0]]
        text = str(tuple(stated)).replace("None", "any")
        shape = stated if wish is None else [check_int(n, "input_shape") for n in wish]
        shape += stated[2:] if (len(shape), len(stated)) == (2, 3) else []
        if None in shape:
            raise ValueError(
                f"it takes examples of shape {text}, so give their size: input_shape=(224, 224, 3) "
                "in md.load, or --size 224 on the command line"
            )
        if len(shape) != len(stated) or any(a not in (None, b) for a, b in zip(stated, shape)):
            raise ValueError(f"it takes examples of shape {text}, not {tuple(shape)}")
        shapes.append(tuple(shape))
    return shapes


def _details(program: Program, inputs: int) -> Details:
    """What `md.export` has said of the model. Other exporters say nothing."""
    nothing = dict.fromkeys(("classes", "task", "preprocessing", "input_range"))
    try:
        return Details(nothing | json.loads(program.metadata.get("minidl", "{}")), inputs)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"its metadata is damaged: {error!s:.200}") from None
