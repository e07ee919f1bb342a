"""Tensor: an array that remembers how it was computed."""

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from minidl import autograd, numpy_calls, operators, replays
from minidl.autograd import Node, Op, Pending
from minidl.devices import backend_for
from minidl.errors import Foreign, ShapeError
from minidl.probabilities import Probabilities, follow
from minidl.storage import Device, Storage, choose_dtype
from minidl_kernels import Array, Shape

Axis = int | Iterable[int] | None


def _binary(op: type[Op], *, reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    return lambda a, b: apply(op(), b, a) if reflected else apply(op(), a, b)


def _in_place(op: type[Op]) -> Callable[["Tensor", Any], "Tensor"]:
    return lambda a, b: a._become(apply(op(), a, b))


def _comparison(compare: np.ufunc) -> Callable[["Tensor", Any], Any]:
    def method(a: "Tensor", b: Any) -> Any:
        if b is None or isinstance(b, str):
            return NotImplemented
        a, b = together(a, b)
        operators.check_broadcast(a.shape, b.shape)
        return adopt(a.backend.xp.asarray(compare(a.array, b.array)), a.device)

    return method


class Tensor(Storage):
    """An n-dimensional array with a gradient. It copies `data`; floats become float32."""

    __array_ufunc__ = None  # makes `array + tensor` come here, instead of dropping the graph

    node: Node | None = None  # None if no gradient is wanted
    grad: "Tensor | None" = None
    role: Literal["parameter", "constant", "input", "result"] = "result"
    probabilities: Probabilities | None = None
    preprocessing: Any = None  # on a dataset's batches: how their pictures were prepared
    data = Foreign("read a tensor with numpy() or detach(), and change it with assign(values)")

    def __init__(
        self,
        data: Any,
        *,
        requires_grad: bool = False,
        dtype: DTypeLike | None = None,
        device: Device | None = None,
    ) -> None:
        origin = data.device if isinstance(data, Tensor) else None
        device = device or origin or "cpu"
        if not requires_grad:
            numpy_calls.check_list(data)
        values = data.array if origin == device else np.asarray(data)
        dtype = "float32" if dtype is None and requires_grad else dtype
        super().__init__(values, choose_dtype(values.dtype, dtype), device)
        self.role = "constant"
        self.requires_grad = requires_grad

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        return numpy_calls.call(function, arguments, options)

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        parts = [np.array2string(self.numpy(), separator=", ", prefix="Tensor(")]
        parts += [f"dtype='{self.dtype}'"] * (self.dtype != np.float32)
        parts += [f"device='{self.device}'"] * (self.device != "cpu")
        return f"Tensor({', '.join(parts + ['requires_grad=True'] * self.requires_grad)})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are new leaves: they share no node with the original."""
        return _rebuild, (self.numpy(), self.device, self.requires_grad, self.role)

    # Gradients

    @property
    def is_leaf(self) -> bool:
        return self.node is None or self.node.is_leaf

    @property
    def requires_grad(self) -> bool:
        return self.node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if not self.is_leaf:
            raise RuntimeError("requires_grad can be changed only on a leaf: use detach()")
        if wanted and self.dtype.kind != "f":
            raise TypeError(f"only floats have gradients, not {self.dtype}")
        if self.node:
            del self.node.owner
        self.node, self.grad = Node(self.shape, self.dtype) if wanted else None, None
        if wanted:
            self.role = "parameter"
            self.retain_grad()

    def retain_grad(self) -> None:
        """Have `backward` fill in `grad` here too, as it does on leaves."""
        if self.node is None:
            raise RuntimeError("this tensor has no gradient: nothing it came from requires one")
        self.node.owner = weakref.ref(self)

    def backward(self, grad: Any = None) -> None:
        """Add the gradient of this value to `grad` of every leaf behind it, and free the graph."""
        if self.node is None:
            raise RuntimeError(
                "nothing to differentiate: this tensor was computed under no_grad, or from "
                "tensors that do not require gradients"
            )
        if grad is None and self.size != 1:
            raise ShapeError(f"backward needs one number or a `grad`, but got shape {self.shape}")
        first = self.backend.full(self.shape, 1, self.dtype) if grad is None else self._fit(grad)
        for node, total in autograd.walk(self.node, first):
            if (owner := node.owner()) is not None:
                share = adopt(total, owner.device)
                owner.grad = share if owner.grad is None else owner.grad + share

    def detach(self) -> "Tensor":
        """The same values, cut off from the graph."""
        result = adopt(self.array, self.device)
        if (trail := self.probabilities) is not None:
            logits = None if trail.logits is None else trail.logits.detach()
            result.probabilities = trail._replace(logits=logits)
        return result

    # Changing values

    def assign(self, values: Any) -> None:
        """Give a leaf new values of the same shape. No gradient flows through this."""
        if not self.is_leaf:
            raise RuntimeError("only a leaf can be assigned to, not the result of a computation")
        self.replace(self._fit(values))

    def replace(self, array: Array, device: Device | None = None) -> None:
        """Make `array` this leaf's storage. Graphs that used the old values become stale."""
        if replays.watchers:
            replays.note(self, "written")
        self._value, self.device, self.probabilities = array, device or self.device, None
        if self.node is not None:
            self.node.fault = (
                "a weight has changed since the forward pass: call backward before the "
                "optimizer's step or `assign`"
            )
            self.node = Node(array.shape, array.dtype)
            self.retain_grad()

    def _fit(self, values: Any) -> Array:
        alike = isinstance(values, Tensor) and (values.dtype, values.device) == (
            self.dtype,
            self.device,
        )
        fitted: Tensor = values
        if not alike:
            with autograd.no_grad():
                fitted = Tensor(values, dtype=self.dtype, device=self.device)
        if fitted.shape != self.shape:
            raise ShapeError(f"expected values of shape {self.shape}, got {fitted.shape}")
        return fitted.array

    def _become(self, result: "Tensor") -> Self:
        """What `+=` and its kin do."""
        if replays.watchers:
            replays.note(self, "written")
        if result.shape != self.shape:
            raise ShapeError(f"in place, shape {self.shape} cannot become {result.shape}")
        if self.node and self.is_leaf:
            if autograd.mode.recording:
                raise RuntimeError("change a leaf that requires gradients under md.no_grad()")
            self.replace(result.array.astype(self.dtype, copy=False))
            return self
        if self.node and not autograd.mode.recording:  # it stays in its graph, as in PyTorch
            self._value = result.array.astype(self.dtype, copy=False)
            self.probabilities = result.probabilities
            return self
        if self.node and self.node.owner() is self and result.node:
            del self.node.owner  # a retained gradient follows the tensor to its new values
            result.node.owner = weakref.ref(self)
        self._value, self.node, self.probabilities = result.array, result.node, result.probabilities
        return self

    def to(self, device: Device | None = None, *, dtype: DTypeLike | None = None) -> "Tensor":
        """These values on another device, or as another type."""
        device = device or self.device
        if device == self.device and (dtype is None or self.dtype == dtype):
            return self
        dtype = choose_dtype(self.dtype, self.dtype if dtype is None else dtype)
        source = self if dtype.kind == "f" else adopt(self.array, self.device)
        result = apply(operators.Move(backend_for(device), dtype), source)
        result.device = device
        return result

    # Arithmetic

    __add__, __radd__ = _binary(operators.Add), _binary(operators.Add, reflected=True)
    __sub__, __rsub__ = _binary(operators.Subtract), _binary(operators.Subtract, reflected=True)
    __mul__, __rmul__ = _binary(operators.Multiply), _binary(operators.Multiply, reflected=True)
    __truediv__, __rtruediv__ = _binary(operators.Divide), _binary(operators.Divide, reflected=True)
    __rpow__ = _binary(operators.Power, reflected=True)
    __iadd__, __isub__ = _in_place(operators.Add), _in_place(operators.Subtract)
    __imul__, __itruediv__ = _in_place(operators.Multiply), _in_place(operators.Divide)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __hash__ = object.__hash__

    def __neg__(self) -> "Tensor":
        return self * -1

    def __abs__(self) -> "Tensor":
        return apply(operators.Abs(), self)

    def __pow__(self, exponent: Any) -> "Tensor":
        if isinstance(exponent, int | float) and exponent == 2:
            return apply(operators.Square(), self)
        return apply(operators.Power(), self, exponent)

    def __matmul__(self, other: Any) -> "Tensor":
        a, b = self, as_tensor(other, like=self)
        if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
            raise ShapeError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
        if b.ndim == 1:
            return (a @ b[:, None])[..., 0]
        return (a[None] @ b)[..., 0, :] if a.ndim == 1 else apply(operators.MatMul(), a, b)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return as_tensor(other, like=self) @ self

    def exp(self) -> "Tensor":
        return apply(operators.Exp(), self)

    def log(self) -> "Tensor":
        return apply(operators.Log(), self)

    def sqrt(self) -> "Tensor":
        return apply(operators.Sqrt(), self)

    def sum(self, axis: Axis = None, *, keepdims: bool = False) -> "Tensor":
        return apply(operators.Sum(axis, keepdims), self)

    def mean(self, axis: Axis = None, *, keepdims: bool = False) -> "Tensor":
        return apply(operators.Mean(axis, keepdims), self)

    def max(self, axis: Axis = None, *, keepdims: bool = False) -> "Tensor":
        return apply(operators.Max(axis, keepdims), self)

    def argmax(self, axis: int | None = None) -> "Tensor":
        axis = None if axis is None else normalize_axis_index(operator.index(axis), self.ndim)
        return adopt(self.backend.xp.asarray(self.array.argmax(axis)), self.device)

    # Rearranging

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        return apply(operators.Reshape(_integers(shape)), self)

    def transpose(self, *axes: int | Sequence[int]) -> "Tensor":
        """Put the axes in the given order; by default, reverse them."""
        return apply(operators.Transpose(_integers(axes) or tuple(range(self.ndim))[::-1]), self)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def __getitem__(self, index: Any) -> "Tensor":
        parts = index if isinstance(index, tuple) else (index,)
        return apply(operators.Index(tuple(_index_part(part) for part in parts)), self)


def adopt(value: Array | Pending, device: Device = "cpu") -> Tensor:
    """A tensor that holds `value` itself, uncopied. Nobody may write to it afterwards."""
    tensor = Tensor.__new__(Tensor)
    tensor._value, tensor.device = value, device
    if replays.watchers:
        replays.note(tensor, "made")
    return tensor


def as_tensor(value: Any, like: Tensor | None = None) -> Tensor:
    """`value` if it is a tensor. Otherwise a copy, with the device and float type of `like`."""
    if isinstance(value, Tensor):
        return value
    if like is None:
        return Tensor(value)
    return Tensor(value, dtype=like.dtype if like.dtype.kind == "f" else None, device=like.device)


def together(a: Tensor, other: Any) -> tuple[Tensor, Tensor]:
    """Both on the GPU if either is there: for labels, which wait on the CPU until they are used."""
    b = as_tensor(other, like=a)
    device = b.device if a.device == "cpu" else a.device
    return a.to(device), b.to(device)


def apply(op: Op, *inputs: Any) -> Tensor:
    """Run `op` on tensors, arrays or numbers, and add it to the graph."""
    operands = prepare(op, inputs)
    return record(op, op.forward(*arrays_of(operands)), operands)


def prepare(op: Op, inputs: Sequence[Any]) -> list[Any]:
    """Bring inputs to one device and one float type, and tell `op` what is wanted of it."""
    for first in inputs:
        if isinstance(first, Tensor):
            break
    device, dtype, recording = first.device, first._value.dtype, autograd.mode.recording
    operands, needs, alike = [], [], dtype.kind == "f" or op.rearranges
    for x in inputs:
        if isinstance(x, Tensor) or isinstance(x := _operand(x, first), Tensor):
            alike &= x is first or (x.device == device and x._value.dtype == dtype)
            needs.append(recording and x.node is not None)
        else:
            needs.append(False)
        operands.append(x)
    op.backend, op.needs = backend_for(device), tuple(needs)
    return operands if alike else _promote(op, operands)


def arrays_of(operands: Sequence[Any]) -> list[Any]:
    return [x.array if isinstance(x, Tensor) else x for x in operands]


def record(
    op: Op, value: Array | Pending, operands: Sequence[Any], node: Callable[..., Node] = Node
) -> Tensor:
    result = adopt(value, op.backend.device)
    if any(op.needs):
        sources = [x.node if needed else None for x, needed in zip(operands, op.needs)]
        result.node = node(value.shape, value.dtype, op, sources)
        if not isinstance(value, Pending) and value.size <= 16:
            result.node.value = value
    if op.rearranges or op.mixes:
        result.probabilities = follow(op, operands, result)
    if autograd.mode.witness:
        autograd.mode.witness(op, operands, result)
    return result


def _operand(value: Any, like: Tensor) -> Any:
    if isinstance(value, (float, int, np.floating, np.integer)):
        return float(value)  # a Python float takes on the array's precision
    return None if value is None else as_tensor(value, like)


def _promote(op: Op, operands: list[Any]) -> list[Any]:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if len(devices := {x.device for x in tensors}) > 1:
        places = " and ".join(sorted(devices))
        raise ValueError(f"{op.name} got tensors on {places}: move them to one device with .to()")
    widest = "float64" if any(x.dtype == np.float64 for x in tensors) else "float32"
    promoted = [x.to(dtype=widest) if isinstance(x, Tensor) else x for x in operands]
    for old, new in zip(operands, promoted):
        if new is not old:
            new.role = old.role
    return promoted


def _integers(values: Any) -> Shape:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    return tuple(values[0] if len(values) == 1 and np.iterable(values[0]) else values)


def _index_part(part: Any) -> Any:
    """Arrays are copied: the backward pass reads them, and the caller may change them first."""
    if not isinstance(part, Tensor | np.ndarray | Sequence):
        return part
    positions = np.array(part)
    return positions.astype(np.intp) if isinstance(part, Sequence) and not part else positions


def _rebuild(values: Array, device: Device, requires_grad: bool, role: Any) -> Tensor:
    tensor = Tensor(values, requires_grad=requires_grad, dtype=values.dtype, device=device)
    tensor.role = role
    return tensor
