"""The interpreter takes each example as a batch of 1. These make sure that a file allows that."""

from dataclasses import replace

import numpy as np

from minidl.core.graph import no_grad
from minidl.core.tensor import Tensor
from minidl.onnx.interpreter import Interpreter, blank, fold, run
from minidl.onnx.program import Program
from minidl.onnx.step import Parts
from minidl.onnx.values import Value, from_data
from minidl_kernels import Shape

# Where an op takes the shape of its result.
SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3}
BROADCASTING = {"Add", "Sub", "Mul", "Div", "Where", "Concat"}


def stated_batch(program: Program) -> int | None:
    return next(iter(program.inputs.values()))[0]


def _folded(program: Program, shapes: list[Shape], batch: int) -> Program:
    return fold(program, {name: blank((batch, *s)) for name, s in zip(program.inputs, shapes)})


def for_one_example(program: Program, shapes: list[Shape]) -> Program:
    """A file that was exported at a batch of 8 has that 8 in its constants. Take it out."""
    if (batch := stated_batch(program) or 1) == 1:
        return program
    whole = _folded(program, shapes, batch)
    constants, sources, nodes = dict(whole.constants), dict(whole.sources), []
    for node in whole.nodes:
        inputs = list(node.inputs)
        for position, name in enumerate(inputs):
            if (array := constants.get(name)) is None:
                continue
            if SHAPE_INPUTS.get(node.op) == position:
                first, *rest = whole.shapes[node.outputs[0]]
                array = np.array([first if first % batch else first // batch, *rest])
            elif node.op in BROADCASTING and array.ndim > 1 and len(array) == batch:
                array = array[:1] if (array == array[:1]).all() else array
            inputs[position] = name if array is constants[name] else f"\1{len(constants)}"
            constants[inputs[position]], sources[inputs[position]] = array, sources.get(name, "")
        nodes.append(replace(node, inputs=inputs))
    return replace(whole, nodes=nodes, constants=constants, sources=sources)


def check_examples_apart(program: Program, model: Interpreter, shapes: list[Shape]) -> None:
    """The file as it stands, on a batch, must give what the model gives for each example alone."""
    if (stated := stated_batch(program)) == 1:
        return
    batch, rng = stated or 2, np.random.default_rng(0)
    try:
        whole = _folded(program, shapes, batch)
    except ValueError:  # it calls its batch free, but runs only on a batch of 1
        return
    arrays = {
        name: rng.random((batch, *shape), np.float32) for name, shape in zip(program.inputs, shapes)
    }
    together = {name: replace(Value.of(x), data=Tensor(x[None])) for name, x in arrays.items()}
    apart = {}
    for name, x in arrays.items():
        order = model.input_order(x.ndim)
        apart[name] = from_data(Tensor(x.transpose(0, *order)), order, x.ndim)
    with no_grad():
        pairs = zip(run(whole, together, Parts()), run(model.program, apart, model.parts))
    for theirs, ours in pairs:
        a, b = (np.ravel(np.asarray(x.laid_out(range(x.ndim)), float)) for x in (theirs, ours))
        tolerance = 1e-3 * np.abs(a[np.isfinite(a)]).max(initial=0)
        is_batch = theirs.shape[:1] == (batch,) and a.size == b.size
        if not is_batch or not np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True):
            raise ValueError(
                "its result for one example depends on the rest of the batch, or its first axis is "
                "not a batch: export it with a batch of 1"
            )
