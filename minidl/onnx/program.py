"""An ONNX graph as plain Python: nodes in order, and the arrays that they read."""

from dataclasses import dataclass, field
from typing import Any

from minidl_kernels import Array, Shape


class UnsupportedError(ValueError):
    """The file is sound, but uses an op or an option that minidl lacks."""


@dataclass(frozen=True)
class Node:
    op: str
    inputs: list[str]  # "" for one that is left out
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    scope: str = ""  # the dotted name of the layer that it was exported from, if the file says


@dataclass
class Program:
    nodes: list[Node]
    inputs: dict[str, list[int | None]]  # None for a free length
    outputs: list[str]
    constants: dict[str, Array]
    sources: dict[str, str]  # for each constant that may be a weight, the initializer behind it
    metadata: dict[str, str]
    shapes: dict[str, Shape] = field(default_factory=dict)  # of every value, once it is folded
    images: set[str] = field(default_factory=set)  # the NCHW values whose data lies as NHWC


def live_nodes(nodes: list[Node], outputs: list[str]) -> list[Node]:
    """Those that the outputs depend on."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]
