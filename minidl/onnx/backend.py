"""ONNX's own `Backend` interface, in ONNX's layout. Its test suite runs through this."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from minidl.core.graph import no_grad
from minidl.core.tensor import Tensor
from minidl.onnx import interpreter, patterns
from minidl.onnx.program import Program
from minidl.onnx.reading import NEWEST_OPSET, read_model
from minidl.onnx.step import Parts
from minidl.onnx.values import Value


class Prepared(BackendRep):
    def __init__(self, program: Program) -> None:
        self.program = program

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` are arrays, in order or by name."""
        names = self.program.inputs
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, Sequence) else [inputs]
            inputs = dict(zip(names, arrays, strict=True))
        values = {name: _as_value(inputs[name]) for name in names}
        fixed = {name: x.array for name, x in values.items() if x.is_constant}
        program = replace(self.program, constants=self.program.constants | fixed)
        values = {name: x for name, x in values.items() if not x.is_constant}
        with no_grad():
            program = patterns.recognise(interpreter.fold(program, values))
            outputs = [x.to_numpy() for x in interpreter.run(program, values, Parts())]
        return namedtupledict("Outputs", program.outputs)(*outputs)


def _as_value(array: Any) -> Value:
    """Floats go through minidl's ops, while integers are taken for shapes and indices."""
    value = Value.of(array)
    return replace(value, data=Tensor(value.data)) if value.data.dtype == np.float32 else value


class MinidlBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> Prepared:
        if not cls.supports_device(device):
            raise ValueError(f"this interface runs on the CPU, not on {device}: use md.load")
        return Prepared(read_model(model))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        given, wanted = (
            [onnx.ValueInfoProto(name=name) for name in names if name]
            for names in (node.input, node.output)
        )
        opset = onnx.helper.make_opsetid("", options.get("opset_version", NEWEST_OPSET))
        graph = onnx.helper.make_graph([node], "node", given, wanted)
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=[opset]), inputs, device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"


# ONNX's tools take a module with these functions for a back end.
prepare, supports_device = MinidlBackend.prepare, MinidlBackend.supports_device
run_model, run_node = MinidlBackend.run_model, MinidlBackend.run_node
