"""Errors that callers may want to tell apart."""

from typing import Any


class ShapeError(ValueError):
    """Shapes that do not fit together. Layers put their name in front as it passes through."""

    layer: object = None  # the outermost module that has seen it so far
    path = ""  # from that module down to the layer at fault
    culprit = ""

    def __str__(self) -> str:
        place = f"layer {self.path} ({self.culprit})" if self.path else self.culprit
        return f"{place}: {super().__str__()}" if place else super().__str__()


def foreign(message: str) -> Any:
    """An attribute that another framework has. Setting it would otherwise do nothing, silently."""

    def refuse(*_: object) -> None:
        raise AttributeError(message)

    return property(refuse, refuse)
