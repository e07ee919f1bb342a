"""A stand-in for `cupy.ndarray`. NumPy does the arithmetic, under CuPy's restrictions.

It never turns into a NumPy array or mixes with one, has only what the installed CuPy's array has,
and notes each time that the host would have to wait for the GPU.
"""

import inspect
import re
import threading
import weakref
from functools import cache, partial, partialmethod
from types import SimpleNamespace

import cupy
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

waits = []  # why the host has waited, each time

device_addresses = weakref.WeakValueDictionary()  # the arrays whose address has been asked for


class Streams(threading.local):
    """Each thread has its own current stream."""

    null = SimpleNamespace(captured=None)

    def __init__(self):
        self.stack = []

    @property
    def current(self):
        return self.stack[-1] if self.stack else self.null


streams = Streams()

ATTRIBUTES = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides")
READING = ("item", "tolist", "__bool__", "__float__", "__int__", "__repr__")
CUBLAS = ("dot", "matmul")
SIZED_BY_VALUES = ("nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress")


def wait(why):
    if streams.current.captured is not None:
        raise RuntimeError("operation not permitted when stream is capturing")
    waits.append(why)


def queue(work, arrays):
    """Do it, or write it down. Like a real graph, this one does not keep the arrays alive."""
    if (captured := streams.current.captured) is None:
        return work()
    owners = [x if x.base is None else x.base for x in arrays if isinstance(x, ndarray)]
    captured.append((work, [weakref.ref(x) for x in owners if not x.scratch]))


def unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, tuple | list):
        return type(value)(map(unwrap, value))
    return value.memory if isinstance(value, ndarray) else value


def wrap(result, source=None):
    """Even a single number stays on the device. A view keeps its owner alive, as its `base`."""
    if isinstance(result, list):
        return [wrap(part, source) for part in result]
    if not isinstance(result, np.ndarray | np.generic):
        return result
    if isinstance(source, ndarray) and np.may_share_memory(result, source.memory):
        return ndarray(result, source if source.base is None else source.base)
    return ndarray(np.asarray(result))


@cache
def signature(function):
    """CuPy's compiled functions give their signature only in their docstring's first line."""
    try:
        return inspect.signature(function)
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
        if not listed:
            return inspect.signature(lambda *args, **kwargs: None)
        untyped = re.sub(r"\w+ (?=\w)", "", listed[1])
        return inspect.signature(eval(f"lambda {untyped}: None"))


def delegate(real, function, *args, **kwargs):
    """Call NumPy's `function`, with arguments that CuPy's `real` one accepts."""
    if not isinstance(real, cupy.ufunc):
        signature(real).bind(*args, **kwargs)
    if function.__name__ in SIZED_BY_VALUES:
        wait(function.__name__)
    if function.__name__ in CUBLAS and streams.current.captured is not None:
        raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")
    plain = {key: unwrap(value) for key, value in kwargs.items()}
    call = np.errstate(all="ignore")(partial(function, *unwrap(args), **plain))
    if (out := kwargs.get("out")) is not None or function.__name__ == "fill":
        out = out[0] if isinstance(out, tuple) else out
        queue(call, [*args, out])
        return out
    result = wrap(call(), args[0])
    if streams.current.captured is not None and isinstance(result, ndarray) and result.base is None:
        queue(lambda memory=result.memory: np.copyto(memory, call()), args)
    return result


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, memory, base=None):
        self.memory, self.base = memory, base
        self.scratch = streams.current.captured is not None  # its memory belongs to a graph

    def __getattr__(self, name):
        real = getattr(cupy.ndarray, name)
        if name in ATTRIBUTES:
            return getattr(self.memory, name)
        if name.startswith("_") or not callable(real):
            raise AttributeError(name)
        return lambda *args, **kwargs: delegate(
            real, getattr(np.ndarray, name), self, *args, **kwargs
        )

    @property
    def flags(self):
        flags = self.memory.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def data(self):
        address = self.memory.ctypes.data
        device_addresses[address] = self
        return SimpleNamespace(ptr=address)

    @property
    def T(self):
        return self.transpose()

    def astype(self, dtype, order="K", *, copy=True):
        if not copy and self.dtype == dtype:
            return self
        return delegate(cupy.ndarray.astype, np.ndarray.astype, self, dtype, order)

    def __copy__(self):
        return self.copy()

    def __len__(self):
        return len(self.memory)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index):
        return wrap(self.memory[_basic(index)], self)

    def __setitem__(self, index, value):
        queue(partial(self.memory.__setitem__, _basic(index), unwrap(value)), [self, value])

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        assert method == "__call__", "CuPy's ufunc.at sums with atomics, in no fixed order"
        if not all(isinstance(x, ndarray | np.ndarray | np.generic | int | float) for x in inputs):
            return NotImplemented
        return delegate(getattr(cupy, ufunc.__name__), ufunc, *inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        module = cupy.linalg if function.__module__ == "numpy.linalg" else cupy
        return delegate(getattr(module, function.__name__), function, *args, **kwargs)

    def get(self):
        wait("get")
        return self.memory.copy()

    def set(self, arr, stream):
        """On another stream, the copy is only queued."""
        assert arr.dtype == self.dtype and arr.shape == self.shape and self.flags.c_contiguous
        assert stream.captured is None, "a graph would read the host's memory at each launch"
        if stream is streams.current:
            self.memory[...] = arr
        else:
            stream.queue.append(lambda memory=self.memory: np.copyto(memory, arr))

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device == (1, 0) and copy is not False:
            return self.get().__dlpack__(max_version=max_version)
        return self  # in place of a capsule, for `from_dlpack`


def _read(array, name):
    return getattr(array.get(), name)()


for _name in READING:
    setattr(ndarray, _name, partialmethod(_read, _name))


def _basic(index):
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        assert not isinstance(part, ndarray | np.ndarray | list), "CuPy checks no bounds here"
        if isinstance(part, slice):
            np.array([n or 0 for n in (part.start, part.stop, part.step)], np.int64)
    return parts if any(part is Ellipsis for part in parts) else (*parts, ...)
