"""What goes into a captured step, and what comes out."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.core import graph
from minidl.core.tensor import Tensor, apply
from minidl.errors import CaptureError
from minidl.ops.host import FromHost
from minidl.runtime.watching import is_dry_run
from minidl_kernels import Array, threads


class Arguments:
    """One call's arguments. For a replay, arrays and lists become tensors on the CPU."""

    def __init__(self, given: Sequence[Any], named: dict[str, Any]) -> None:
        self.values, self.names = [*given, *named.values()], tuple(named)
        tensors = [x for x in self.values if isinstance(x, Tensor)]
        linked = any(x.node or x.probabilities for x in tensors)  # to work done outside
        self.can_replay = bool(tensors) and not linked
        if not self.can_replay:
            return
        self.backend = next(filter(is_on_gpu, tensors), tensors[0]).backend
        if self.backend.device == "cpu":
            # The CPU reads arguments where they are, and a plain function takes anything.
            in_order = all(x.array.flags.c_contiguous for x in tensors)
            self.can_replay = self.backend.captures and in_order and all(map(_suits, self.values))
        if self.can_replay:
            self.values = list(map(_checked, self.values))

    def signature(self) -> Hashable:
        """All that a step's Python and its kernels can learn without reading a tensor."""
        settings = self.backend, threads.count(), graph.grad_mode.enabled
        return *settings, self.names, *map(_fingerprint, self.values)

    def call(self, step: Callable[..., Any], values: Sequence[Any]) -> Any:
        """`step`, with these values in their place."""
        count = len(values) - len(self.names)
        return step(*values[:count], **dict(zip(self.names, values[count:])))


def is_on_gpu(x: Any) -> bool:
    return isinstance(x, Tensor) and x.device != "cpu"


def _suits(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biu" or value.dtype == np.float32  # which a tensor keeps
    return isinstance(value, Hashable) and not isinstance(value, tuple)


def _checked(value: Any) -> Any:
    numbers = isinstance(value, list) and not any(isinstance(x, Tensor) for x in value)
    if numbers or isinstance(value, np.ndarray):
        return ArrayArgument(value)
    if isinstance(value, tuple) or not isinstance(value, Hashable):
        kind = type(value).__name__
        raise TypeError(f"a captured step cannot look inside a {kind}: pass its parts one by one")
    return value


def _fingerprint(x: Any) -> tuple[Any, ...]:
    if isinstance(x, Tensor):
        return x.device, x.shape, x.dtype, x.role, x.preprocessing
    return type(x), x


def placeholder(x: Tensor, array: Array) -> Tensor:
    """A new tensor that is like `x`, but holds this array."""
    tensor = (ArrayArgument if type(x) is ArrayArgument else Tensor).wrap(array, x.device)
    tensor.role, tensor.preprocessing = x.role, x.preprocessing
    return tensor


class ArrayArgument(Tensor):
    """An argument that was an array. A step may still use it as one, which reads its values."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self.numpy(), name)


class HostArgument(Tensor):
    """An argument such as the labels. Only host callbacks may read it: they run at each replay."""

    def __init__(self, x: Tensor) -> None:
        vars(self).update(vars(x))

    @property
    def array(self) -> Array:
        if is_dry_run():
            raise CaptureError(
                "it computes with an argument that is on the CPU: give that to a loss as it is, "
                'or first move it with .to("cuda")'
            )
        return super().array

    def to(self, device: str | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
        if device is None or device == self.device:
            return super().to(device, dtype=dtype)
        wanted = self.dtype if dtype is None else dtype
        return apply(FromHost(self.numpy, self.shape, wanted, device))


def map_tensors(result: Any, take: Callable[[Tensor], Array]) -> Any:
    """A step's result with new tensors, cut off from its graph, that hold `take(old tensor)`."""
    if type(result) in (tuple, list):
        return type(result)(map_tensors(part, take) for part in result)
    if type(result) is dict:
        return {name: map_tensors(part, take) for name, part in result.items()}
    if result is None:
        return None
    if not isinstance(result, Tensor):
        raise CaptureError(
            "a captured step may return tensors, also in tuples, lists and dicts, but no "
            + type(result).__name__
        )
    if result.device == "cpu" and result.node and not result.node.error:
        raise CaptureError("its caller may yet call backward on a result")
    tensor = Tensor.wrap(take(result), result.device)
    if trail := result.probabilities:
        factors = tuple(placeholder(x, take(x)) for x in trail.factors)
        tensor.probabilities = trail._replace(
            logits=map_tensors(trail.detach().logits, take), factors=factors
        )
    return tensor
