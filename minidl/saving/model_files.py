"""Saving and loading whole models."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from minidl import nn, scales, tasks
from minidl.arity import dataset_for
from minidl.core.tensor import Tensor
from minidl.data import Data, Preprocessing
from minidl.files import FilePath
from minidl.models import set_preprocessing
from minidl.nn.module import per_input
from minidl.ops.labels import check_ignore_index
from minidl.runtime.devices import use_backend
from minidl.saving import architecture
from minidl.saving.architecture import Entry
from minidl.saving.files import one_line, read_file, write_file
from minidl_kernels import Array, Shape

VERSION = 2  # raise it with any change that an older release would misread; go on reading them all


def save(model: nn.Module, path: FilePath, *, like: Data | None = None) -> None:
    """Write the model. The dataset `like` supplies what `fit` would have learnt from it."""
    write_file(path, *pack(model, like=like))


def load(path: FilePath, *, into: nn.Module | None = None) -> Any:
    """The model in the file, in evaluation mode. A class of your own loads `into` an instance."""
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
        _LoadPlan(arrays, info, model if _custom(modules) else None)
    except ValueError as error:
        raise ValueError(f"cannot save this model: {error}") from None
    return arrays, info


def unpack(
    arrays: Mapping[str, Array], info: Mapping[str, Any], *, into: nn.Module | None = None
) -> nn.Module:
    """The reverse of `pack`. If anything is wrong, `into` is left as it was."""
    return _LoadPlan(arrays, info, into).execute()


def _custom(modules: Mapping[str, Entry]) -> list[str]:
    return [entry["custom"] for entry in modules.values() if "custom" in entry]


def _checked_range(ends: Any) -> scales.Range | None:
    if ends is None:
        return None
    low, high = map(float, ends)
    if not -np.inf < low <= high < np.inf:
        raise ValueError("its input range must be two finite numbers, the lower first")
    return low, high


class _LoadPlan:
    """What loading will do. Making one checks everything and changes nothing."""

    def __init__(
        self, arrays: Mapping[str, Array], info: Mapping[str, Any], into: nn.Module | None
    ) -> None:
        self.arrays = arrays
        try:
            self.read_details(info)
            self.find_modules(into)
            self.match_tensors()
        except KeyError as error:
            raise ValueError(f"its description lacks {one_line(error)}") from None
        except (TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise ValueError(f"its description is inconsistent ({one_line(error)})") from None
        except ValueError as error:
            raise ValueError(one_line(error)) from None

    def read_details(self, info: Mapping[str, Any]) -> None:
        if type(info["version"]) is not int or not 1 <= info["version"] <= VERSION:
            raise ValueError(
                f"its format is version {info['version']!r:.20}, and this release reads up to "
                f"version {VERSION}: upgrade minidl"
            )
        self.table: Mapping[str, Entry] = info["modules"]
        self.shapes = {name: architecture.input_shape(entry) for name, entry in self.table.items()}
        self.frozen = {name for name, entry in self.table.items() if entry["frozen"]}
        self.trainable, self.classes = set(info["trainable"]), info["classes"]
        if self.classes is not None and not (
            isinstance(self.classes, list)
            and all(isinstance(name, str | int | float) for name in self.classes)
        ):
            raise ValueError("its classes must be a list of names or numbers")
        recipe = info["preprocessing"]
        self.preprocessing = None if recipe is None else Preprocessing.from_json(recipe)
        if info["version"] == 1:  # it kept neither, but a classifier's preprocessing has a range
            span = self.preprocessing and self.classes and scales.range_of(self.preprocessing)
            info = {"task": None, "input_range": span or None}
        spans = tuple(map(_checked_range, per_input(info["input_range"])))
        if len(spans) not in (1, len(per_input(self.shapes[""]))):
            raise ValueError(f"it has {len(spans)} input ranges, and not as many inputs")
        self.task, self.input_range = info["task"], spans if len(spans) > 1 else spans[0]
        self.ignore_index = check_ignore_index(info.get("ignore_index"))
        if self.task not in (*tasks.TASKS, None):
            raise ValueError(f"its task, {self.task!r:.60}, is unknown")

    def find_modules(self, into: nn.Module | None) -> None:
        if into is None and (custom := _custom(self.table)):
            raise ValueError(
                f"it uses the class {custom[0]!r:.60}, which is not built in: make the model in "
                "Python, and call md.load(path, into=model)"
            )
        self.modules = (
            architecture.assemble(self.table) if into is None else dict(into.named_modules())
        )
        self.model = self.modules[""]

    def match_tensors(self) -> None:
        """Find an array for each tensor that the model has, or will have once it is built."""
        self.existing = self.model.state()
        self.new: list[tuple[Any, str, str]] = []  # layer, attribute, array
        saved = {name for entry in self.table.values() for name in entry["tensors"].values()}
        if lost := saved - self.arrays.keys():
            raise ValueError(f"the tensor {min(lost)!r} is missing")
        for name, tensor in self.existing.items():
            self.check(name if name in saved else None, name, tensor.shape, tensor.dtype.kind)
        for path, layer in self.modules.items():
            if layer.built:
                continue
            names = self.table[path]["tensors"] if path in self.table else {}
            weight = self.arrays[names["weight"]].shape if "weight" in names else ()
            if not (shapes := architecture.tensor_shapes(layer, weight)):
                raise ValueError(f"layer {path!r} has no weights yet: call build(shape) first")
            for kind, shape in shapes.items():
                self.check(names.get(kind), f"{path}.{kind}".lstrip("."), shape, "f")
                self.new.append((layer, kind, names[kind]))
        if extra := saved - self.existing.keys() - {name for _, _, name in self.new}:
            raise ValueError(f"the model has no tensor {min(extra)!r}, which the file has")

    def check(self, name: str | None, place: str, shape: Shape, kind: str) -> None:
        if name is None:
            raise ValueError(f"the file has no tensor {place!r}, which the model has")
        array = self.arrays[name]
        if array.shape != shape:
            raise ValueError(f"{place!r} has shape {array.shape}, but the model needs {shape}")
        if array.dtype.kind != kind or (kind == "f" and array.itemsize < 4):
            raise ValueError(f"{place!r} holds {array.dtype}, which the model cannot use")

    def execute(self) -> nn.Module:
        tensors = dict(self.existing)
        for name, tensor in tensors.items():  # the same objects, so that optimizers follow
            tensor.replace(self.upload(name, tensor.device).array)
            tensor.grad = None
        for layer, kind, name in self.new:
            if name not in tensors:
                tensors[name] = self.upload(name, layer.device)
                tensors[name].requires_grad = kind not in layer.buffers
            setattr(layer, kind, tensors[name])
            vars(layer).setdefault("bias", None)
            layer.built = True
        for name, tensor in tensors.items():
            if tensor.role == "parameter":
                tensor.requires_grad = name in self.trainable
        for name, module in self.modules.items():
            module.frozen = name in self.frozen
            module.input_shape = self.shapes.get(name) or module.input_shape
        self.model.classes, self.model.device = self.classes, self.model.device  # as `build` does
        self.model.task, self.model.input_range = self.task, self.input_range
        self.model.ignore_index = self.ignore_index
        set_preprocessing(self.model, self.preprocessing)
        return self.model

    def upload(self, name: str, device: str) -> Tensor:
        return Tensor(self.arrays[name], dtype=self.arrays[name].dtype, device=device)
