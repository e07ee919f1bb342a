"""The half of a tensor that knows nothing of gradients: an array on a device, and reading it."""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from minidl.errors import RenamedAttribute, ShapeError
from minidl.runtime import sharing, watching
from minidl.runtime.devices import backend_for
from minidl.runtime.watching import watchers
from minidl_kernels import Array, Backend, Shape


class Deferred:
    """Stands in for an array that is not computed until it is read."""

    shape: Shape
    dtype: Any

    def compute(self) -> Array:
        raise NotImplementedError


def materialize(value: Array | Deferred) -> Array:
    return value.compute() if isinstance(value, Deferred) else value


class Pieces(Deferred):
    """Some of the parts of an array that was cut along an axis. The others are zeros."""

    def __init__(
        self, backend: Backend, axis: int, cuts: list[int], parts: dict[int, Array]
    ) -> None:
        self.backend, self.axis, self.cuts, self.parts = backend, axis, cuts, parts
        part = next(iter(parts.values()))
        self.shape, self.dtype = (*part.shape[:axis], cuts[-1], *part.shape[axis + 1 :]), part.dtype

    def compute(self) -> Array:
        return self.backend.concatenate([*map(self._part, range(len(self.cuts) - 1))], self.axis)

    def _part(self, number: int) -> Array:
        if number in self.parts:
            return self.parts[number]
        shape = list(self.shape)
        shape[self.axis] = self.cuts[number + 1] - self.cuts[number]
        return self.backend.full(tuple(shape), 0, self.dtype)


def add_arrays(backend: Backend, a: Array | Deferred, b: Array | Deferred) -> Any:
    if not (isinstance(a, Deferred) or isinstance(b, Deferred)):
        return backend.map(np.add, a, b)
    if isinstance(a, Pieces) and isinstance(b, Pieces):  # each part's gradient comes only once
        return Pieces(backend, a.axis, a.cuts, a.parts | b.parts)
    return backend.map(np.add, materialize(a), materialize(b))


class Storage:
    """Values that many may share, because nobody writes to them while anybody else can see them."""

    _value: Array | Deferred
    device: str
    # A module trains its parameters, saves them and its constants, and saves nothing else.
    role: Literal["parameter", "constant", "input", "result"] = "result"
    preprocessing: Any = None  # on a dataset's batches: how their pictures were prepared
    # Weakly, an object that holds the array only to keep its address fixed for a graph.
    static_buffer: Callable[[], Any] = staticmethod(lambda: None)
    data = RenamedAttribute(
        "read a tensor with numpy() or detach(), and change it with assign(values)"
    )

    def __init__(self, data: Any, dtype: DTypeLike | None, device: str | None) -> None:
        origin = data.device if isinstance(data, Storage) else None
        self.device, self.role = device or origin or "cpu", "constant"
        values = data.array if origin == self.device else np.asarray(data)
        dtype = choose_dtype(values.dtype, dtype)
        self._value = backend_for(self.device).upload(values, dtype)
        if watchers:
            watching.note(self, "made")
            watching.note(None if origin else values, "uploaded")

    @classmethod
    def wrap(cls, value: Array | Deferred, device: str = "cpu") -> Self:
        """One that holds `value` itself, uncopied. Nobody may write to it afterwards."""
        storage = object.__new__(cls)
        storage._value, storage.device = value, device
        if watchers:
            watching.note(storage, "made")
        return storage

    @property
    def array(self) -> Array:
        """The device's own array, for ops to read."""
        if watchers:
            watching.note(self, "read")
        value = self._value
        if isinstance(value, Deferred):
            self._value = value = value.compute()
        return value

    @property
    def is_shared(self) -> bool:
        """Whether anybody else can see its array."""
        in_buffer = (buffer := self.static_buffer()) is not None and buffer.array is self._value
        return sharing.is_shared(self, "_value", known=in_buffer)

    def writable_array(self) -> Array:
        """Its array, safe to change in place: copied first if anybody else can see it."""
        if watchers:
            watching.note(self, "written")
        shared, array = self.is_shared, self.array
        if shared or isinstance(array.base, type(array)) or not array.flags.c_contiguous:
            self._value = array = self.backend.upload(array, array.dtype)
        return array

    def store(self, array: Array, device: str | None = None) -> None:
        """Hold another array. Whoever can see the old one keeps its values."""
        if watchers:
            watching.note(self, "written")
        self._value, self.device = array, device or self.device

    def conform(self, values: Any) -> Array:
        """`values`, which must have this shape, as an array of this type on this device."""
        kind = self.dtype, self.device
        if not isinstance(values, Storage) or (values.dtype, values.device) != kind:
            values = Storage(values, *kind)
        if values.shape != self.shape:
            raise ShapeError(f"expected values of shape {self.shape}, got {values.shape}")
        array: Array = values.array
        return array

    @property
    def backend(self) -> Backend:
        return backend_for(self.device)

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> int:
        return math.prod(self._value.shape)

    def numpy(self) -> Array:
        """The values as of now: read-only, and they never change later."""
        values = self.backend.download(self.array)
        in_graph = self.static_buffer() and self.device == "cpu"  # which goes on writing to it
        return read_only(values.copy() if in_graph else values)

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"only a tensor of one element is a number, not shape {self.shape}")
        return self.backend.download(self.array).item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def describe(self) -> str:
        """The values, then the type and the device unless they are the usual ones."""
        parts = [np.array2string(self.numpy(), separator=", ", prefix="Tensor(")]
        parts += [f"dtype='{self.dtype}'"] * (self.dtype != np.float32)
        parts += [f"device='{self.device}'"] * (self.device != "cpu")
        return ", ".join(parts)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        """What `from_dlpack` in NumPy, CuPy and PyTorch calls. They get a copy of their own."""
        if options.pop("copy", None) is False:
            raise BufferError("a tensor hands out only copies of its values")
        to_host = options.get("dl_device") == (1, 0)  # DLPack's name for the CPU
        return (
            (self.numpy() if to_host or self.device == "cpu" else self.array)
            .copy()
            .__dlpack__(**options)
        )

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.numpy())  # type: ignore[arg-type, unused-ignore]

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of shape () has no length")
        return self.shape[0]


def read_only(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def choose_dtype(given: np.dtype[Any], asked: DTypeLike | None) -> np.dtype[Any]:
    """The type asked for; by default float32 for floats, and its own for the rest."""
    if given.kind not in "biuf":
        raise TypeError(f"a tensor holds real numbers, not values of type {given}")
    if asked is None:
        return np.dtype(np.float32) if given.kind == "f" else given.newbyteorder("=")
    dtype = np.dtype(asked)
    if not dtype.isnative or (dtype.kind not in "biu" and dtype.char not in "fd"):
        raise TypeError(f"dtype must be float32, float64, an integer type or bool, not {dtype}")
    return dtype
