"""What goes into a captured step, and what comes out."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl import autograd, replays
from minidl.devices import backend_for
from minidl.errors import CaptureError
from minidl.storage import Device
from minidl.tensor import Tensor, adopt
from minidl_kernels import Array


class Arguments:
    """One call's arguments. Arrays and lists count as tensors on the host."""

    def __init__(self, given: Sequence[Any], named: dict[str, Any]) -> None:
        self.values, self.names = [*given, *named.values()], tuple(named)
        tensors = [x for x in self.values if isinstance(x, Tensor)]
        on_gpu = [x for x in tensors if x.backend.captures]
        linked = any(x.requires_grad or x.probabilities for x in tensors)  # to work done outside
        self.can_replay = bool(on_gpu) and not linked
        if self.can_replay:
            self.backend, wide = on_gpu[0].backend, on_gpu[0].dtype == np.float64
            self.values = [_checked(x, wide) for x in self.values]

    def signature(self) -> Hashable:
        """All that a step's Python can learn about them without reading a tensor."""
        return autograd.mode.recording, self.names, *map(_outline, self.values)

    def call(self, step: Callable[..., Any], values: Sequence[Any]) -> Any:
        """`step`, with these values in their place."""
        count = len(values) - len(self.names)
        return step(*values[:count], **dict(zip(self.names, values[count:])))


def _checked(value: Any, wide: bool) -> Any:
    if isinstance(value, np.ndarray | list):
        array = np.asarray(value)
        return Tensor(array, dtype="float64" if wide and array.dtype == np.float64 else None)
    if value is None or isinstance(value, Tensor | int | float | str | np.generic):
        return value
    raise TypeError(f"a captured step takes tensors, arrays, numbers and text, not {type(value)}")


def _outline(x: Any) -> tuple[Any, ...]:
    if isinstance(x, Tensor):
        return x.device, x.shape, x.dtype, x.role, x.preprocessing
    return type(x), x


def stand_in(x: Tensor, array: Array) -> Tensor:
    """A new tensor that is like `x`, but holds this array."""
    tensor = adopt(array, x.device)
    tensor.role, tensor.preprocessing = x.role, x.preprocessing
    return tensor


class OnHost(Tensor):
    """An argument such as the labels. Only chores may read it, for they see each call's values."""

    def __init__(self, x: Tensor) -> None:
        vars(self).update(vars(x))

    @property
    def array(self) -> Array:
        if replays.recorder():
            raise CaptureError(
                "it computes with an argument that is on the CPU: give that to a loss as it is, "
                'or first move it with .to("cuda")'
            )
        return super().array

    def to(self, device: Device | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
        if device is None or device == self.device:
            return super().to(device, dtype=dtype)
        wanted = self.dtype if dtype is None else dtype
        return adopt(replays.fresh(backend_for(device), self.shape, wanted, self.numpy), device)


def remade(result: Any, take: Callable[[Tensor], Array]) -> Any:
    """A step's result with new tensors, cut off from its graph, that hold `take(old tensor)`."""
    if type(result) in (tuple, list):
        return type(result)(remade(part, take) for part in result)
    if type(result) is dict:
        return {name: remade(part, take) for name, part in result.items()}
    if result is None:
        return None
    if not isinstance(result, Tensor):
        raise CaptureError(
            "a captured step may return tensors, also in tuples, lists and dicts, but no "
            + type(result).__name__
        )
    tensor = adopt(take(result), result.device)
    if trail := result.probabilities:
        tensor.probabilities = trail._replace(logits=remade(trail.logits, take))
    return tensor
