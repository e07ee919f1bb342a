"""A network's modules as JSON, and back. Nothing here runs a layer or draws a weight.

The description is a flat table, keyed by the names that `named_modules` gives. Entries refer to
each other and to tensors by name, so whatever was shared stays shared.
"""

import math
from collections.abc import Mapping
from typing import Any

from minidl import models, nn
from minidl.data.pixels import MAX_SIDE
from minidl.nn.layers import Layer, Pool2D
from minidl.ops.windows import whole, window_over
from minidl.tensor import Tensor
from minidl_kernels import Shape

Entry = dict[str, Any]

MAX_DEPTH = 64
MAX_LAYERS = 10_000  # counting a shared one each time that it is used
MAX_INPUT = 4 * MAX_SIDE**2  # values in one example

# The keys are part of the file format: they must outlive any renaming of the classes.
BUILT_IN: dict[str, type[nn.Module]] = {
    "Sequential": nn.Sequential,
    "Residual": nn.Residual,
    "ResNet": models.ResNet,
    "Normalize": models.Normalize,
    "Conv2D": nn.Conv2D,
    "Dense": nn.Dense,
    "BatchNorm": nn.BatchNorm,
    "MaxPool2D": nn.MaxPool2D,
    "AvgPool2D": nn.AvgPool2D,
    "GlobalAvgPool2D": nn.GlobalAvgPool2D,
    "Dropout": nn.Dropout,
    "Flatten": nn.Flatten,
    "ReLU": nn.ReLU,
    "Tanh": nn.Tanh,
    "Sigmoid": nn.Sigmoid,
    "Softmax": nn.Softmax,
}
TYPE_NAMES = {kind: name for name, kind in BUILT_IN.items()}
PARTS = {nn.Residual: ("main", "shortcut"), models.ResNet: ("backbone", "head")}
STATISTICS = ("running_mean", "running_var")


def describe(model: nn.Module) -> dict[str, Entry]:
    modules = model.named_modules()
    names = {id(item): name for name, item in [*modules, *model.state().items()]}
    table = {}
    for name, module in modules:
        members = [(key, item) for key, item in module.members() if id(item) in names]
        entry: Entry = {
            "children": {key: names[id(m)] for key, m in members if isinstance(m, nn.Module)},
            "tensors": {key: names[id(t)] for key, t in members if isinstance(t, Tensor)},
            "frozen": bool(module.frozen),
            "input_shape": module.input_shape,
        }
        if _is_built_in(module, {key for key, _ in members}):
            entry |= {"type": TYPE_NAMES[type(module)], "arguments": _arguments(module)}
        else:
            entry["custom"] = type(module).__name__
        table[name] = entry
    return table


def _is_built_in(module: nn.Module, members: set[str]) -> bool:
    """A subclass is not, nor is a layer given more parts: its arguments would not recreate it."""
    usual = {*tensor_names(module), *PARTS.get(type(module), ())}
    if isinstance(module, nn.Sequential):
        usual = {str(position) for position in range(len(module))}
    return type(module) in TYPE_NAMES and members <= usual and "forward" not in vars(module)


def _arguments(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, nn.Residual):
        return {"activation": module.activation}
    given = module.arguments() if isinstance(module, Layer) else {}
    return {name: value for name, value in given.items() if not callable(value)}  # as init may be


def assemble(table: Mapping[str, Entry]) -> dict[str, nn.Module]:
    """Every module in the table by name, still without weights."""
    made: dict[str, nn.Module] = {}
    uses = 0

    def visit(name: str, depth: int) -> nn.Module:
        nonlocal uses
        if depth > MAX_DEPTH:
            raise ValueError(f"its modules are nested more than {MAX_DEPTH} deep")
        if (uses := uses + 1) > MAX_LAYERS:
            raise ValueError(f"it has more than {MAX_LAYERS:,} layers")
        children = {key: visit(child, depth + 1) for key, child in table[name]["children"].items()}
        if name not in made:
            made[name] = _construct(table[name], children)
        return made[name]

    visit("", 0)
    if unused := table.keys() - made.keys():
        raise ValueError(f"layer {min(unused)!r} is not part of the network")
    return made


def _construct(entry: Entry, children: dict[str, nn.Module]) -> nn.Module:
    if entry["type"] not in BUILT_IN:
        raise ValueError(f"it has a layer of unknown type {entry['type']!r}")
    kind: Any = BUILT_IN[entry["type"]]
    arguments = {name: _tuples(value) for name, value in entry["arguments"].items()}
    if kind is nn.Sequential and not arguments:  # an input_shape would make it run
        return nn.Sequential(*(children[str(position)] for position in range(len(children))))
    if kind is nn.Sequential or children.keys() - PARTS.get(kind, ()):
        raise ValueError(f"a {entry['type']} has parts or arguments that do not belong to it")
    if arguments.keys() & PARTS.get(kind, ()):
        raise ValueError(f"the parts of a {entry['type']} must be layers")
    module: nn.Module = kind(**children, **arguments)
    if isinstance(module, nn.Conv2D):
        _check_window(module.kernel_size, module.stride, module.padding, module.dilation)
    elif isinstance(module, Pool2D):
        _check_window(module.size, 1 if module.stride is None else module.stride, module.padding, 1)
    return module


def _check_window(*arguments: Any) -> None:
    """Layers leave this until they run."""
    window = window_over((1, MAX_INPUT, MAX_INPUT, 1), *arguments)
    if max(*window.before, *window.after) > MAX_SIDE:
        raise ValueError(f"it pads by more than {MAX_SIDE} pixels")


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def tensor_names(layer: nn.Module) -> tuple[str, ...]:
    """The tensors that a built-in layer has once it is built."""
    if isinstance(layer, nn.BatchNorm):
        return ("weight", "bias", *STATISTICS)
    if isinstance(layer, nn.Conv2D | nn.Dense):
        return ("weight", "bias") if layer.use_bias else ("weight",)
    return ()


def tensor_shapes(layer: nn.Module, weight: Shape) -> dict[str, Shape]:
    """Their shapes. A layer infers its input's width, so that is read from `weight`."""
    width = max(1, weight[-2:][0]) if weight else 1
    if isinstance(layer, nn.Conv2D):
        weight = (*layer.kernel_size, width, layer.filters)
    else:
        weight = (width, layer.units) if isinstance(layer, nn.Dense) else (width,)
    return {name: weight if name == "weight" else weight[-1:] for name in tensor_names(layer)}


def input_shape(entry: Entry) -> Shape | None:
    if entry["input_shape"] is None:
        return None
    shape = tuple(whole(length, "input_shape") for length in entry["input_shape"][:33])
    if len(shape) > 32 or math.prod(shape) > MAX_INPUT:
        raise ValueError(f"its input shape {shape} holds more than {MAX_INPUT:,} values")
    return shape
