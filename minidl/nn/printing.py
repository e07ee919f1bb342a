"""A module as text: its class, its settings, and indented below them all that it holds."""

import inspect
from collections.abc import Iterable, Iterator
from textwrap import indent
from typing import Any

from minidl.core.tensor import Tensor

SIMPLE = int, float, str, type(None)


def tree(module: Any, members: Iterable[tuple[str, Any]]) -> str:
    name, settings = type(module).__name__, ", ".join(_settings(module))
    lines = [f"{key}: {_member(member)}" for key, member in members]
    if not lines:
        return f"{name}({settings})"
    return "\n".join([f"{name}({settings}", indent("\n".join(lines), "  "), ")"])


def _member(member: Any) -> str:
    return f"parameter of shape {member.shape}" if isinstance(member, Tensor) else repr(member)


def _settings(module: Any) -> Iterator[str]:
    """Its constructor's arguments, where it has kept them and they are not the defaults."""
    for name, parameter in inspect.signature(type(module)).parameters.items():
        value = vars(module).get(name, parameter.default)
        if _is_simple(value) and not (_is_simple(parameter.default) and value == parameter.default):
            yield f"{name}={value!r}"


def _is_simple(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len(value) <= 8 and all(map(_is_simple, value))
    return isinstance(value, SIMPLE)
