"""Saving and loading whole models."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from minidl import nn, scales, tasks
from minidl.arity import dataset_for
from minidl.core.tensor import Tensor
from minidl.data import Data
from minidl.files import FilePath
from minidl.graphs.tracing import Tracer
from minidl.nn.module import per_input
from minidl.ops.labels import check_ignore_index
from minidl.runtime.devices import use_backend
from minidl.saving import architecture
from minidl.saving.files import read_file, write_file
from minidl.saving.load_plan import VERSION, LoadPlan, without_steps
from minidl_kernels import Array


def save(model: nn.Module, path: FilePath, *, like: Data | None = None) -> None:
    """Write the model. The dataset `like` supplies what `fit` would have learnt from it.

    The `forward` of a class of your own is traced and kept too, if it can be.
    """
    arrays, info = pack(model, like=like)
    if without_steps(info["modules"]) and info["modules"][""]["input_shape"]:
        with suppress(Exception):  # whatever its `forward` raises, the weights must be saved
            arrays, info = _with_graphs(model, info)
    write_file(path, arrays, info)


def _with_graphs(model: nn.Module, info: dict[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
    shape, rng = info["modules"][""]["input_shape"], np.random.default_rng(0)
    examples = [Tensor(rng.random((1, *each))) for each in per_input(shape)]
    tracer = Tracer(model, examples)
    tracer.check(twin := tracer.convert(model))
    arrays = {name: tensor.numpy() for name, tensor in twin.state().items()}
    info = info | {"modules": architecture.describe(twin)}
    info["modules"][""]["input_shape"] = shape
    unpack(arrays, info)  # it must load by itself
    LoadPlan(arrays, info, model)  # and still into its class
    return arrays, info


def load(path: FilePath, *, into: nn.Module | None = None) -> Any:
    """The model in the file, in evaluation mode.

    A class of your own comes back as an `nn.Graph`; or it loads `into` an instance.
    """
    if into is not None and not isinstance(into, nn.Module):
        raise TypeError(f"into takes an instance of your model, such as Net(), not {into!r:.60}")
    arrays, info = read_file(path)
    try:
        model = unpack(arrays, info, into=into)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    model.eval().mode_is_own = False  # so it still trains as a part of another model
    return model


def pack(model: nn.Module, *, like: Data | None = None) -> tuple[dict[str, Array], dict[str, Any]]:
    """A model as arrays and a JSON object. A checkpoint may add to both: `unpack` skips that."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model first and then the path, got {model!r:.60}")
    parameters = model.named_parameters()  # raises if a layer is not built yet
    arrays = {name: tensor.numpy() for name, tensor in model.state().items()}
    modules = architecture.describe(model)
    classes, preprocessing = model.classes, model.preprocessing
    task, input_range = tasks.task_of(model), model.input_range
    if like is not None:
        dataset = dataset_for(model, like)
        with suppress(ValueError, TypeError):  # a model that takes other inputs is still saved
            input_range = scales.expected_after(dataset).range
            with use_backend("reference"):  # compiles no kernel
                output = tasks.trial_output(model, dataset)
            if not (task and tasks.suits(task, output, dataset)):
                task = tasks.infer_task(output, dataset, None)
        classes, preprocessing = dataset.classes or classes, dataset.preprocessing or preprocessing
        modules[""]["input_shape"] = dataset.shape
    info = {
        "version": VERSION,
        "modules": modules,
        "trainable": [name for name, tensor in parameters.items() if tensor.requires_grad],
        "classes": None if classes is None else [np.asarray(name).tolist() for name in classes],
        "preprocessing": preprocessing and preprocessing.to_json(),
        "task": task,
        "input_range": input_range,
        "ignore_index": check_ignore_index(model.ignore_index),
    }
    try:  # find out now, while the model still exists, if the file would not load
        LoadPlan(arrays, info, model if without_steps(modules) else None)
    except ValueError as error:
        raise ValueError(f"cannot save this model: {error}") from None
    return arrays, info


def unpack(
    arrays: Mapping[str, Array], info: Mapping[str, Any], *, into: nn.Module | None = None
) -> nn.Module:
    """The reverse of `pack`. If anything is wrong, `into` is left as it was."""
    return LoadPlan(arrays, info, into).execute()
