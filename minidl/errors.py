"""Errors that callers may want to tell apart."""


class ShapeError(ValueError):
    """Shapes that do not fit together. Layers put their name in front as it passes through."""

    layer: object = None  # the outermost module that has seen it so far
    path = ""  # from that module down to the layer at fault
    culprit = ""

    def __str__(self) -> str:
        place = f"layer {self.path} ({self.culprit})" if self.path else self.culprit
        return f"{place}: {super().__str__()}" if place else super().__str__()


class CaptureError(RuntimeError):
    """A step does something that a replay could not repeat."""


class TraceError(ValueError):
    """A forward pass does something that a list of steps could not repeat."""


class RenamedAttribute:
    """Another framework's name for something. Setting it would otherwise silently do nothing."""

    def __init__(self, advice: str) -> None:
        self.advice = advice

    def __get__(self, owner: object, _: object = None) -> "RenamedAttribute":
        if owner is None:  # read from the class, as help() does
            return self
        raise AttributeError(self.advice)

    def __set__(self, owner: object, value: object) -> None:
        raise AttributeError(self.advice)
