"""Take arrays from other libraries, on whichever device they are."""

from typing import Any

from numpy.typing import DTypeLike

from minidl.core.tensor import Tensor
from minidl.runtime.devices import backend_for

DEVICE_TYPES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}  # 3 is pinned memory, 13 managed


def from_dlpack(array: Any, *, dtype: DTypeLike | None = None) -> Tensor:
    """A copy of a NumPy, CuPy or PyTorch array, on the same device. Floats become float32."""
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"expected an array that supports DLPack, not {type(array).__name__}")
    kind, _ = array.__dlpack_device__()
    if kind not in DEVICE_TYPES:
        raise ValueError(f"DLPack device type {kind} is neither the CPU nor an NVIDIA GPU")
    device = DEVICE_TYPES[kind]
    return Tensor(Tensor.wrap(backend_for(device).xp.from_dlpack(array), device), dtype=dtype)
