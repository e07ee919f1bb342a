"""Write a model as an ONNX file."""

import json
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from minidl import tasks
from minidl.data import Preprocessing
from minidl.data.preprocessing import normalize_steps
from minidl.files import FilePath, write_atomically
from minidl.nn import Module
from minidl.nn.module import per_input
from minidl.onnx.exporting.builder import Node, Value, file_order
from minidl.onnx.exporting.steps import Translation
from minidl.runtime.devices import use_backend
from minidl.saving.files import KEY, refuse_picture

OPSET, IR_VERSION = 17, 8  # those of ONNX 1.12
MAX_WEIGHTS = 2**31 - 2**24  # bytes: protobuf's limit, less room for the nodes


def export(model: Module, path: FilePath) -> None:
    """Write the model's evaluation pass as ONNX: float32 and NCHW, for any batch size.

    The file does its own normalising, so it takes a picture's pixels in 0..1.
    """
    _check_arguments(model, path)
    shapes, recipe = per_input(model.input_shape), model.preprocessing
    # A part of a model has the whole's preprocessing, but may take features and not pictures.
    recipes = [recipe if recipe and recipe.shape[2:] == s[2:] else None for s in shapes]
    with use_backend("reference"), np.errstate(all="ignore"):  # compiles no kernel
        translation = Translation(model, shapes, recipes)
    write_atomically(path, _serialized(translation, _metadata(model, recipes)))


def _check_arguments(model: Module, path: FilePath) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"expected the model first and then the path, got {model!r:.60}")
    if not find_spec("onnx"):
        raise ModuleNotFoundError('exporting needs the extra "onnx": pip install onnx')
    refuse_picture(path)
    if Path(path).suffix.lower() != ".onnx":  # or a slip could replace the model's own file
        raise ValueError(f"the name of an ONNX file must end in .onnx, and {path} does not")
    if model.input_shape is None:
        raise ValueError(
            "the model does not know its input's size: call model.build(input_shape) first"
        )


def _metadata(model: Module, recipes: list[Preprocessing | None]) -> dict[str, Any]:
    recipe, classes = model.preprocessing, model.classes
    known = per_input(model.input_range) if model.input_range else [None] * len(recipes)
    ranges = [
        (0.0, 1.0) if normalize_steps(each) or (each and not span) else span
        for each, span in zip(recipes, known)
    ]
    if any(recipes):
        inside = normalize_steps(recipe)
        recipe = replace(recipe, transform=[s for s in recipe.transform if s not in inside])
    return {
        "classes": None if classes is None else [np.asarray(name).tolist() for name in classes],
        "task": tasks.task_of(model),
        "preprocessing": recipe and recipe.to_json(),
        "input_range": ranges if len(ranges) > 1 and any(ranges) else ranges[0],
    }


def _serialized(translation: Translation, metadata: dict[str, Any]) -> bytes:
    from onnx import checker, helper, numpy_helper

    arrays = translation.builder.initializers
    if sum(array.nbytes for array in arrays.values()) > MAX_WEIGHTS:
        raise ValueError("its weights are over the 2 GB that one ONNX file can hold")
    graph = helper.make_graph(
        [*map(_node, translation.builder.nodes)],
        "minidl",
        [_signature(x.name, x) for x in translation.inputs],
        [_signature(name, y) for name, y in translation.outputs.items()],
    )
    model = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="minidl",
        producer_version=version("minidl"),
    )
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    helper.set_model_props(model, {KEY: json.dumps(metadata)})
    contents: bytes = model.SerializeToString()
    checker.check_model(contents, full_check=True)
    return contents


def _node(node: Node) -> Any:
    from onnx import helper

    attributes: dict[str, Any] = {
        key: helper.np_dtype_to_tensor_dtype(x) if isinstance(x, np.dtype) else x
        for key, x in node.attributes.items()
    }
    return helper.make_node(node.op, node.inputs, node.outputs, node.name, **attributes)


def _signature(name: str, x: Value) -> Any:
    from onnx import helper

    shape = [x.shape[axis] for axis in file_order(x.ndim)]
    shape[:1] = ["batch"] if x.is_batch else shape[:1]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
