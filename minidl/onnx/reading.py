"""From ONNX's protocol buffers to a `Program`, refusing what is damaged, missing or too large."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import numpy_helper
from onnx.checker import ValidationError

from minidl.onnx import limits, naming
from minidl.onnx.handlers import HANDLERS
from minidl.onnx.program import Node, Program, UnsupportedError, live_nodes
from minidl_kernels import Array

OLDEST_OPSET, NEWEST_OPSET = 13, 29
FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE


def read_file(path: Path) -> Program:
    limits.check_size([path.stat().st_size // 4], limits.WEIGHTS, "it")
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise ValueError("it is damaged, cut short or not an ONNX file") from None
    program = read_model(model, path.parent)
    if "minidl" not in program.metadata:  # Keras leaves inputs behind that nothing reads
        read = {name for node in program.nodes for name in node.inputs}.union(program.outputs)
        program.inputs = {name: shape for name, shape in program.inputs.items() if name in read}
    for given in model.graph.input:
        if given.name in program.inputs and given.type.tensor_type.elem_type not in FLOATS:
            raise UnsupportedError(f"its input {given.name!r:.60} does not take floats")
    return program


def read_model(model: onnx.ModelProto, folder: Path | None = None) -> Program:
    """Weights that are stored apart are read only from within `folder`."""
    graph = model.graph
    if not (graph.output and model.opset_import):
        raise ValueError("it is damaged, cut short or not an ONNX file")
    if len(graph.node) > limits.NODES:
        raise ValueError(f"it has {len(graph.node):,} nodes, and the limit is {limits.NODES:,}")
    try:
        _check_ops(model)
        return _as_program(model, _Arrays(model, folder))
    except (ValidationError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"it is damaged: {' '.join(str(error).split()):.300}") from None


def _check_ops(model: onnx.ModelProto) -> None:
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    ops = {
        n.op_type if n.domain in ("", "ai.onnx") else f"{n.domain}.{n.op_type}"
        for n in model.graph.node
    }
    if missing := sorted(op for op in ops if op not in HANDLERS or not onnx.defs.has(op)):
        raise UnsupportedError(f"it uses ops that minidl lacks: {', '.join(missing):.2000}")
    if opset > NEWEST_OPSET or any(_has_changed_since(op, opset) for op in ops):
        raise UnsupportedError(
            f"it uses opset {opset}, and minidl reads {OLDEST_OPSET} to {NEWEST_OPSET}: export it "
            "again, or convert it with onnx.version_converter"
        )
    context = onnx.checker.C.CheckerContext()  # type: ignore[attr-defined, unused-ignore]
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}
    for node in model.graph.node:
        if node.op_type != "Constant":  # whose tensor the checker would seek in the wrong folder
            onnx.checker.check_node(node, context)


def _has_changed_since(op: str, opset: int) -> bool:
    if opset >= OLDEST_OPSET or not onnx.defs.has(op, OLDEST_OPSET):
        return False
    return bool(onnx.defs.get_schema(op, OLDEST_OPSET).since_version > opset)


class _Arrays:
    """Reads a model's tensors, once their sizes are known to be within the limit."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        attributes = (a.t for node in model.graph.node for a in node.attribute)
        total = sum(abs(math.prod(t.dims[:65])) for t in [*model.graph.initializer, *attributes])
        limits.check_size([total], limits.WEIGHTS, "its weights")
        self.folder = folder

    def read(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location == tensor.EXTERNAL and self.folder is None:
            raise ValueError(f"the weights {tensor.name!r:.60} are in a file that was not loaded")
        try:  # `onnx` refuses a location outside the folder, and links that lead out of it
            array = numpy_helper.to_array(tensor, str(self.folder))
        except (ValidationError, ValueError, OSError) as error:
            raise ValueError(f"cannot read {tensor.name!r:.60}: {error!s:.300}") from None
        if array.dtype.kind == "f" or tensor.data_type == tensor.BFLOAT16:
            return array.astype(np.float32, copy=False)
        if array.dtype.kind not in "biu":
            raise UnsupportedError(f"{tensor.name!r:.60} holds {array.dtype}, which minidl lacks")
        return array

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.read(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _as_program(model: onnx.ModelProto, arrays: _Arrays) -> Program:
    graph = model.graph
    constants = {tensor.name: arrays.read(tensor) for tensor in graph.initializer}
    inputs = {
        given.name: [d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim]
        for given in graph.input
        if given.name not in constants
        for tensor in [given.type.tensor_type]
    }
    outputs = [output.name for output in graph.output]
    read = {name for node in graph.node for name in node.input}.union(outputs)
    nodes, defined = [], {"", *constants, *inputs}
    for node in graph.node:
        if not defined.issuperset(node.input) or defined.intersection(filter(None, node.output)):
            raise ValueError(f"it is damaged: its node {node.name!r:.60} is out of order")
        defined.update(node.output)
        attributes = {a.name: arrays.attribute(a) for a in node.attribute}
        scope = naming.scope_of(node.name, {m.key: m.value for m in node.metadata_props})
        results = [name if name in read or not n else "" for n, name in enumerate(node.output)]
        nodes.append(Node(node.op_type, list(node.input), results, attributes, scope))
    if lost := set(outputs) - (defined - {""}):
        raise ValueError(f"it is damaged: nothing computes its output {min(lost)!r:.60}")
    sources = {name: name for name, a in constants.items() if a.dtype.kind == "f" and a.size > 1}
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return Program(live_nodes(nodes, outputs), inputs, outputs, constants, sources, metadata)
