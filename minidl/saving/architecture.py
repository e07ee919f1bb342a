"""A network's modules as JSON, and back. Nothing here runs a layer or draws a weight.

The description is a flat table, keyed by the names that `named_modules` gives. Entries refer to
each other and to tensors by name, so whatever was shared stays shared.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from minidl import nn
from minidl.checks import check_int
from minidl.core.tensor import Tensor
from minidl.data.pixels import MAX_SIDE
from minidl.nn.built_in import BUILT_IN, BuiltIn
from minidl.nn.graph import is_described
from minidl.nn.module import per_input
from minidl.nn.programs import as_tuples
from minidl_kernels import Shape

Entry = dict[str, Any]

MAX_DEPTH = 64
MAX_LAYERS = 10_000  # counting a shared one each time that it is used
MAX_RUN = 100_000  # steps of graphs in one forward pass
MAX_INPUT = 4 * MAX_SIDE**2  # values in one example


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
        if isinstance(module, BuiltIn) and is_described(module):
            arguments = {k: v for k, v in module.arguments().items() if not callable(v)}  # no init
            entry |= {"type": type(module).__name__, "arguments": arguments}
        elif isinstance(module, nn.Graph) and is_described(module):
            entry |= {"custom": module._kind, "graph": module.to_json()}
        else:
            entry["custom"] = type(module).__name__
        table[name] = entry
    return table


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
    if "graph" in entry:
        return nn.Graph.from_json(entry["custom"], children, entry["graph"])
    if entry["type"] not in BUILT_IN:
        raise ValueError(f"it has a layer of unknown type {entry['type']!r}")
    arguments = {name: as_tuples(value) for name, value in entry["arguments"].items()}
    module = BUILT_IN[entry["type"]].assemble(children, arguments)
    if children.keys() - module.child_names():
        raise ValueError(f"a {entry['type']} has parts or arguments that do not belong to it")
    if arguments.keys() & module.child_names():
        raise ValueError(f"the parts of a {entry['type']} must be layers")
    window = module.window_on((1, MAX_INPUT, MAX_INPUT, 1))  # a layer checks this only as it runs
    if window and max(*window.before, *window.after) > MAX_SIDE:
        raise ValueError(f"it pads by more than {MAX_SIDE} pixels")
    return module


def check_graphs(model: nn.Module) -> None:
    """That all that their steps name exists, and that one call cannot take too many steps."""

    @cache
    def steps(module: nn.Module) -> int:
        if not isinstance(module, nn.Graph):
            return 1 + sum(steps(m) for _, m in module.members() if isinstance(m, nn.Module))
        counts = [0]
        for program in module.programs():
            layers = [module[name] for name in [*program.called(), *module._held]]
            tensors = [module[name] for name in program.names()]
            if not all(isinstance(m, nn.Module) for m in layers) or not all(
                isinstance(t, Tensor) for t in tensors
            ):
                raise ValueError("a graph takes a layer for a tensor, or a tensor for a layer")
            counts.append(len(program.steps) + sum(map(steps, layers)))
        return max(counts)

    if max(map(steps, model.modules())) > MAX_RUN:
        raise ValueError(f"a call would take more than {MAX_RUN:,} steps")


def tensor_shapes(layer: nn.Module, weight: Shape) -> dict[str, Shape]:
    """What an unbuilt layer will hold. The width of its input is read from `weight`."""
    if not isinstance(layer, BuiltIn):
        return {}
    return layer.tensor_shapes(max(1, weight[layer.input_axis :][0]) if weight else 1)


def input_shape(entry: Entry) -> Shape | tuple[Shape, ...] | None:
    if entry["input_shape"] is None:
        return None
    shapes = tuple(map(_checked_shape, per_input(entry["input_shape"])))
    if len(shapes) > 1 and "custom" not in entry:
        raise ValueError(f"it gives a built-in layer {len(shapes)} inputs")
    return shapes if len(shapes) > 1 else shapes[0]


def _checked_shape(given: Any) -> Shape:
    shape = tuple(check_int(length, "input_shape") for length in given[:33])
    if len(shape) > 32 or math.prod(shape) > MAX_INPUT:
        raise ValueError(f"its input shape {shape} holds more than {MAX_INPUT:,} values")
    return shape
