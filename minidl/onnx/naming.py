"""Give layers the names that they had before the export, such as `layer1.0.conv1` and `fc`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from minidl import nn
from minidl.onnx.program import Node, Program

MADE_UP = re.compile(r"onnx::|(val|const|_v)_|\w*?_\d+$")  # how exporters name what had no name


def scope_of(name: str, metadata: dict[str, str]) -> str:
    """The layer that a node came from, by the conventions of each exporter."""
    if scopes := metadata.get("pkg.torch.onnx.name_scopes"):  # ['', 'layer1', 'layer1.0', 'add']
        return "".join(re.findall(r"'([^']*)'", scopes)[-2:-1])
    parts = name.split("/")
    if parts[0]:  # Keras's model/layer/op, or a dotted name
        return parts[1] if len(parts) > 2 else name * ("." in name)
    # In PyTorch's older /layer1/layer1.0/conv1/Conv, a numbered part repeats the one before.
    return ".".join(a for a, b in pairwise(parts[1:]) if not b.startswith(f"{a}."))


def named_parts(
    parts: Iterable[tuple[Any, Node, str]], program: Program
) -> Iterator[tuple[str, Any]]:
    parts = list(parts)
    readers = Counter(source for _, _, source in parts)
    scopes = {*(node.scope for node in program.nodes), *readers}
    blocks = {name[:i] for name in scopes for i, letter in enumerate(name) if letter == "."}
    taken: Counter[str] = Counter()
    for part, node, source in parts:
        # An exporter stores equal tensors once, under the name of any one of them.
        name = _from_initializer(part, source if readers[source] == 1 else "")
        if not name:
            is_layer = isinstance(part, nn.Module)
            kind = type(part).__name__.lower() if is_layer else f"{node.op.lower()}_{part.role}"
            is_own = is_layer and (source or node.scope not in blocks)
            name = node.scope if is_own and node.scope else f"{node.scope}.{kind}"
        name = base = ".".join(re.findall(r"\w+", name[-200:], re.ASCII)) or "layer"
        while name in taken or hasattr(nn.Graph, name):
            taken[base] += 1
            name = f"{base}_{taken[base]}"
        taken[name] += 0
        yield name, part


def _from_initializer(part: Any, source: str) -> str:
    if "/" in source:
        scope = scope_of(source.removeprefix("ConstantFolding/"), {})
        return scope if isinstance(part, nn.Module) else ""
    if MADE_UP.match(source):
        return ""
    return source.rpartition(".")[0] if isinstance(part, nn.Module) else source
