"""The half of a tensor that knows nothing of gradients: an array on a device, and reading it."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl import replays
from minidl.autograd import Pending
from minidl.devices import backend_for
from minidl.errors import ShapeError
from minidl_kernels import Array, Backend, Shape

Device = str


class Storage:
    """Values that many may share, because nobody writes to them while anybody else can see them."""

    _value: Array | Pending
    device: Device
    home: Callable[[], Any] = staticmethod(lambda: None)  # weakly, where captured steps keep it

    def __init__(self, values: Array, dtype: DTypeLike, device: Device) -> None:
        self._value, self.device = backend_for(device).upload(values, dtype), device
        if replays.watchers:
            replays.note(self, "made")

    @property
    def array(self) -> Array:
        """The device's own array, for ops to read."""
        if replays.watchers:
            replays.note(self, "read")
        value = self._value
        if isinstance(value, Pending):
            self._value = value = value.compute()
        return value

    @property
    def is_shared(self) -> bool:
        """Whether anybody else can see its array."""
        at_home = (home := self.home()) is not None and home.array is self._value
        return _references(self) > _UNSHARED + at_home

    def own_storage(self) -> Array:
        """Its array, safe to change in place: copied first if anybody else can see it."""
        if replays.watchers:
            replays.note(self, "written")
        shared, array = self.is_shared, self.array
        if shared or isinstance(array.base, type(array)) or not array.flags.c_contiguous:
            self._value = self.backend.upload(array, array.dtype)
        return self.array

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
        return read_only(self.backend.download(self.array))

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"only a tensor of one element is a number, not shape {self.shape}")
        return self.backend.download(self.array).item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        """What `from_dlpack` in NumPy, CuPy and PyTorch calls. They get a copy of their own."""
        if options.pop("copy", None) is False:
            raise BufferError("a tensor hands out only copies of its values")
        to_host = options.get("dl_device") == (1, 0)  # DLPack's name for the CPU
        return (self.numpy() if to_host else self.array).copy().__dlpack__(**options)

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
    view.flags.writeable = False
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


def _references(storage: Storage) -> int:
    return sys.getrefcount(storage._value)


def _references_of_a_sole_holder() -> int:
    """Measured, because Python versions count differently."""
    storage = Storage.__new__(Storage)
    storage._value = np.empty(1)
    return _references(storage)


_UNSHARED = _references_of_a_sole_holder()
