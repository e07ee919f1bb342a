"""Check a model file's contents, and then make the model or fill in a given one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl import nn, scales, tasks
from minidl.core.tensor import Tensor
from minidl.data import Preprocessing
from minidl.models import set_preprocessing
from minidl.nn.graph import CONSTANT
from minidl.nn.module import per_input
from minidl.ops.labels import check_ignore_index
from minidl.saving import architecture
from minidl.saving.architecture import Entry
from minidl.saving.files import one_line
from minidl_kernels import Array, Shape

VERSION = 2  # raise it with any change that an older release would misread; go on reading them all


def without_steps(modules: Mapping[str, Entry]) -> list[str]:
    return [
        entry["custom"] for entry in modules.values() if "custom" in entry and "graph" not in entry
    ]


def _checked_range(ends: Any) -> scales.Range | None:
    if ends is None:
        return None
    low, high = map(float, ends)
    if not -np.inf < low <= high < np.inf:
        raise ValueError("its input range must be two finite numbers, the lower first")
    return low, high


@contextmanager
def _inconsistencies_reported() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"its description lacks {one_line(error)}") from None
    except (TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"its description is inconsistent ({one_line(error)})") from None
    except ValueError as error:
        raise ValueError(one_line(error)) from None


class Details:
    """What a file says of a model's inputs and outputs, checked."""

    def __init__(self, info: Mapping[str, Any], inputs: int) -> None:
        self.classes, recipe = info["classes"], info["preprocessing"]
        if self.classes is not None and not (
            isinstance(self.classes, list)
            and all(isinstance(name, str | int | float) for name in self.classes)
        ):
            raise ValueError("its classes must be a list of names or numbers")
        self.preprocessing = None if recipe is None else Preprocessing.from_json(recipe)
        if info.get("version") == 1:  # it kept neither, but a classifier's pictures have a range
            span = self.preprocessing and self.classes and scales.range_of(self.preprocessing)
            info = {"task": None, "input_range": span or None}
        spans = tuple(map(_checked_range, per_input(info["input_range"])))
        if len(spans) not in (1, inputs):
            raise ValueError(f"it has {len(spans)} input ranges, and not as many inputs")
        self.task, self.input_range = info["task"], spans if len(spans) > 1 else spans[0]
        self.ignore_index = check_ignore_index(info.get("ignore_index"))
        if self.task not in (*tasks.TASKS, None):
            raise ValueError(f"its task, {self.task!r:.60}, is unknown")

    def store_on(self, model: nn.Module) -> None:
        model.classes, model.task, model.input_range = self.classes, self.task, self.input_range
        model.ignore_index = self.ignore_index
        set_preprocessing(model, self.preprocessing)


class LoadPlan:
    """What loading will do. Making one checks everything and changes nothing."""

    def __init__(
        self, arrays: Mapping[str, Array], info: Mapping[str, Any], into: nn.Module | None
    ) -> None:
        self.arrays, self.is_new = arrays, into is None
        with _inconsistencies_reported():
            self.read_details(info)
            self.find_modules(into)
            self.match_tensors()

    def read_details(self, info: Mapping[str, Any]) -> None:
        if type(info["version"]) is not int or not 1 <= info["version"] <= VERSION:
            raise ValueError(
                f"its format is version {info['version']!r:.20}, and this release reads up to "
                f"version {VERSION}: upgrade minidl"
            )
        self.table: Mapping[str, Entry] = info["modules"]
        self.shapes = {name: architecture.input_shape(entry) for name, entry in self.table.items()}
        self.frozen = {name for name, entry in self.table.items() if entry["frozen"]}
        self.trainable = set(info["trainable"])
        self.details = Details(info, len(per_input(self.shapes[""])))

    def find_modules(self, into: nn.Module | None) -> None:
        if into is None and (custom := without_steps(self.table)):
            why = "could not be traced (md.trace says why)"
            if self.shapes[""] is None:
                why = "was not traced, since the shape of its input was unknown"
            raise ValueError(
                f"it uses the class {custom[0]!r:.60}, whose forward {why}: make the model in "
                "Python, and call md.load(path, into=model)"
            )
        self.modules = (
            architecture.assemble(self.table) if into is None else dict(into.named_modules())
        )
        self.model = self.modules[""]

    def match_tensors(self) -> None:
        """Find an array for each tensor that the model has, or will have once it is built."""
        self.existing = self.model.state()
        self.for_graphs: dict[str, Tensor] = {}
        self.new: list[tuple[Any, str, str]] = []  # layer, attribute, array
        saved = {name for entry in self.table.values() for name in entry["tensors"].values()}
        if lost := saved - self.arrays.keys():
            raise ValueError(f"the tensor {min(lost)!r} is missing")
        for name, tensor in self.existing.items():
            self.check(name if name in saved else None, name, tensor.shape, tensor.dtype.kind)
        for path, layer in self.modules.items():
            names = self.table[path]["tensors"] if path in self.table else {}
            if self.is_new and isinstance(layer, nn.Graph):
                self.add_to_graph(layer, path, names)
            if layer.built:
                continue
            weight = self.arrays[names["weight"]].shape if "weight" in names else ()
            if not (shapes := architecture.tensor_shapes(layer, weight)):
                raise ValueError(f"layer {path!r} has no weights yet: call build(shape) first")
            for kind, shape in shapes.items():
                self.check(names.get(kind), f"{path}.{kind}".lstrip("."), shape, "f")
                self.new.append((layer, kind, names[kind]))
        saved = {name for name in saved if CONSTANT not in name}  # a class's code has these
        if extra := saved - {*self.existing, *self.for_graphs} - {name for _, _, name in self.new}:
            raise ValueError(f"the model has no tensor {min(extra)!r}, which the file has")

    def add_to_graph(self, graph: nn.Graph, path: str, names: Mapping[str, str]) -> None:
        """A graph's tensors may have any shape. Its steps check them as they run."""
        parameters = self.table[path]["graph"]["parameters"]
        for kind, name in names.items():
            if name not in self.for_graphs:
                tensor = self.for_graphs[name] = self.upload(name, "cpu")
                tensor.requires_grad = kind in parameters
            graph._parts[kind] = self.for_graphs[name]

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
        tensors |= self.for_graphs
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
        self.model.device = self.model.device  # as `build` does
        self.details.store_on(self.model)
        if self.is_new:
            with _inconsistencies_reported():
                architecture.check_graphs(self.model)
        return self.model

    def upload(self, name: str, device: str) -> Tensor:
        return Tensor(self.arrays[name], dtype=self.arrays[name].dtype, device=device)
