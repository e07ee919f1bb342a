"""What goes into a captured step, and what comes out."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.accel.capturing.arrays import ArrayArgument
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
        if self.backend.device != "cpu":
            self.values = [*map(_for_gpu, self.values)]
            return
        # The CPU reads arguments where they are, and a plain function takes anything.
        self.can_replay = self.backend.captures and all(map(_suits, self.values))
        self.can_replay = self.can_replay and all(x.array.flags.c_contiguous for x in tensors)
        if self.can_replay:
            self.values = [ArrayArgument.of(x) if type(x) is np.ndarray else x for x in self.values]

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
    if type(value) is np.ndarray:
        return value.dtype.kind in "biu" or value.dtype == np.float32  # which a tensor keeps
    try:
        hash(value)
    except TypeError:
        return False
    return not isinstance(value, tuple)


def _for_gpu(value: Any) -> Any:
    numbers = isinstance(value, list) and not any(isinstance(x, Tensor) for x in value)
    if numbers or isinstance(value, np.ndarray):
        return Tensor(value)
    if not _suits(value):
        kind = type(value).__name__
        raise TypeError(f"a captured step cannot look inside a {kind}: pass its parts one by one")
    return value


def _fingerprint(x: Any) -> tuple[Any, ...]:
    if isinstance(x, Tensor):
        return type(x), x.device, x.shape, x.dtype, x.role, x.preprocessing
    return type(x), x


def placeholder(x: Tensor, array: Array) -> Tensor:
    """A new tensor that is like `x`, but holds this array."""
    tensor = Tensor.wrap(array, x.device)
    if isinstance(x, ArrayArgument):
        tensor = ArrayArgument.of(x.given, array)
    tensor.role, tensor.preprocessing = x.role, x.preprocessing
    return tensor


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


def _allows_backward(x: Tensor) -> bool:
    """Its own node does not tell: a loss goes round a softmax, so `backward` never frees it."""
    try:
        return bool(x.node and graph.topological_order(x.node))
    except RuntimeError:
        return False


def map_tensors(result: Any, take: Callable[[Tensor], Array]) -> Any:
    """A step's result with new tensors, cut off from its graph, that hold `take(old tensor)`."""
    if type(result) in (tuple, list):
        return type(result)(map_tensors(part, take) for part in result)
    if type(result) is dict:
        return {name: map_tensors(part, take) for name, part in result.items()}
    if result is None:
        return None
    if not isinstance(result, Tensor) or type(result) is ArrayArgument:
        raise CaptureError(
            "a captured step may return tensors, also in tuples, lists and dicts, but no "
            + type(result).__name__
        )
    if result.device == "cpu" and _allows_backward(result):
        raise CaptureError("its caller may yet call backward on a result")
    tensor = placeholder(result, take(result))
    if trail := result.probabilities:
        factors = tuple(placeholder(x, take(x)) for x in trail.factors)
        tensor.probabilities = trail._replace(
            logits=map_tensors(trail.detach().logits, take), factors=factors
        )
    return tensor
