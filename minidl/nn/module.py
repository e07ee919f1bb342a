"""Module: a piece of a network that holds its parameters."""

import functools
import reprlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, Self

import numpy as np

from minidl.checks import NCHW_HINT, check_int
from minidl.core import graph
from minidl.core.tensor import Tensor, as_tensor
from minidl.errors import RenamedAttribute, ShapeError
from minidl.nn import printing
from minidl.runtime import watching
from minidl.runtime.devices import backend_for, use_backend
from minidl_kernels import Shape

# (module, its inputs, a function that runs it on inputs) -> its output
Observer = Callable[["Module", tuple[Any, ...], Callable[..., Any]], Any]


class _Thread(threading.local):
    observer: Observer | None = None

    def __init__(self) -> None:
        self.modes: dict[int, bool] = {}  # by id, the modules inside `in_mode`


_thread = _Thread()


@contextmanager
def observe(observer: Observer | None) -> Iterator[None]:
    """Route this thread's calls of any module through `observer`."""
    previous, _thread.observer = _thread.observer, observer
    try:
        yield
    finally:
        _thread.observer = previous


def is_observed() -> bool:
    return _thread.observer is not None


def temporary_modes() -> dict[int, bool]:
    """By id, the mode of each module that this thread has inside `in_mode`."""
    return _thread.modes


def per_input(value: Any) -> tuple[Any, ...]:
    """A shape or a range, or a tuple of them for several inputs, as one for each input."""
    several = value and any(item is None or isinstance(item, tuple | list) for item in value)
    return tuple(value) if several else (value,)


class Module:
    """Subclass it, keep layers and tensors as attributes, and write `forward`."""

    _training = True
    mode_is_own = False  # whether its mode was set on it, and not on a module around it
    _device: str | None = None
    frozen = False
    built = True  # False on a layer that has yet to see the size of its input
    # With several inputs, these two are a tuple with an item for each: see `per_input`.
    input_shape: Any = None  # of one example
    input_range: Any = None  # (lowest, highest) of the values that it was trained on
    task: str | None = None  # what kind of answer its outputs are: see `tasks.TASKS`
    classes: list[Any] | None = None  # what each output stands for
    ignore_index: int | None = None  # the label that its training left out
    preprocessing: Any = None  # how a picture becomes an input: see `data.Preprocessing`
    trainable = requires_grad = RenamedAttribute(
        "to say what is trained, call freeze() or unfreeze()"
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _keeping_tensors(cls.__init__)  # type: ignore[method-assign]

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        is_tensor = len(inputs) == 1 and isinstance(inputs[0], Tensor)
        if not is_tensor or (self.input_shape and inputs[0].shape[1:] != self.input_shape):
            inputs = tuple(map(self._as_input, inputs, cycle(per_input(self.input_shape))))
        try:
            if _thread.observer is None:
                return self.forward(*inputs, **options)
            return _thread.observer(self, inputs, functools.partial(self.forward, **options))
        except ShapeError as error:
            self._locate(error)
            raise

    def _as_input(self, x: Any, expected: Shape | None) -> Any:
        if isinstance(x, np.ndarray):
            wide = x.dtype == np.float64 and any(t.dtype == x.dtype for t in self.state().values())
            x = Tensor(x, dtype="float64" if wide else None, device=self.device)
            x.role = "input"  # not saved, even if `forward` keeps it
        if expected and len(expected) == 3 and isinstance(x, Tensor):
            height, width, channels = expected
            if x.shape[1:] == (channels, height, width) != expected:
                raise ShapeError(f"expected images of shape {expected}, got {x.shape}{NCHW_HINT}")
        return x

    def _locate(self, error: ShapeError) -> None:
        names = [name for name, module in self.named_modules() if module is error.layer]
        error.culprit = error.culprit or type(self).__name__
        error.path = ".".join(filter(None, [*names[:1], error.path]))
        error.layer = self

    def build(self, input_shape: Sequence[Any], *more: Sequence[int]) -> Self:
        """Create the weights by passing a blank example through. Give a shape for each input."""
        shapes = check_shapes(input_shape, *more)
        with self.evaluating(), use_backend("reference"), observe(None):  # compiles no kernel
            self(*(np.zeros((1, *shape), np.float32) for shape in shapes))
        self.input_shape = shapes if len(shapes) > 1 else shapes[0]
        self.device = self.device  # so that no call has to look for it
        return self

    def multiply_adds(self, output_shape: Shape) -> int:
        """The work that this layer itself does to give an output of that shape."""
        return 0

    @reprlib.recursive_repr()  # a module may hold the one that holds it
    def __repr__(self) -> str:
        return printing.tree(self, self._printed_members())

    def _printed_members(self) -> Iterable[tuple[str, Any]]:
        pairs = self.members()
        return [(name, m) for name, m in pairs if isinstance(m, Module) or m.role == "parameter"]

    # What it holds

    def members(self) -> Iterator[tuple[str, Any]]:
        """Its own modules and tensors by name, including those in lists, tuples and dicts."""
        for name, value in vars(self).items():
            if isinstance(value, _HOLDERS):
                yield from _unpack(name, value)

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """Itself (named "") and every module inside it, each once, with dotted names."""
        return list(walk(self))

    def modules(self) -> list["Module"]:
        return [module for _, module in walk(self)]

    def state(self) -> dict[str, Tensor]:
        """Every tensor worth saving, each once: parameters, and constants such as statistics."""
        found: dict[int, tuple[str, Tensor]] = {}
        for path, module in self.named_modules():
            for name, value in module.members():
                if isinstance(value, Tensor) and value.role in ("parameter", "constant"):
                    found.setdefault(id(value), (_join(path, name), value))
        return dict(found.values())

    def named_parameters(self) -> dict[str, Tensor]:
        for path, module in self.named_modules():
            if not module.built:
                raise RuntimeError(
                    f"{type(module).__name__} {path} has no weights yet, because it has seen no "
                    "input: call model.build(input_shape) first, or give Sequential an input_shape"
                )
        return {name: t for name, t in self.state().items() if t.role == "parameter"}

    def parameters(self) -> list[Tensor]:
        """The tensors that training changes, frozen ones included."""
        return list(self.named_parameters().values())

    # Modes

    @property
    def training(self) -> bool:
        if watching.watchers:
            watching.note(self, "consulted")
        return _thread.modes.get(id(self), self._training)

    @training.setter
    def training(self, training: bool) -> None:
        if id(self) in _thread.modes:
            _thread.modes[id(self)] = training
        else:
            self._training, self.mode_is_own = training, True

    def train(self, training: bool = True) -> Self:
        """Switch dropout and batch statistics on."""
        for module in self.modules():
            module.training = training
            if module is not self and id(module) not in _thread.modes:
                module.mode_is_own = False
        return self

    def eval(self) -> Self:
        return self.train(False)

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Train or evaluate for a while, in this thread only, so that threads can share a model."""
        modules, before = self.modules(), _thread.modes
        _thread.modes = before | {id(module): training for module in modules}
        try:
            self.train(training)  # which a subclass may have overridden
            yield
        finally:
            _thread.modes = before

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with self.in_mode(False), graph.no_grad():
            yield

    def freeze(self, frozen: bool = True) -> Self:
        """Keep its weights and BatchNorm statistics as they are. That saves their gradients too."""
        if isinstance(frozen, str | Module):
            raise TypeError("freeze holds the whole module still: call it on the layer you mean")
        for module in self.modules():
            module.frozen = frozen
        for tensor in self.state().values():
            if tensor.role == "parameter":
                tensor.requires_grad = not frozen
        return self

    def unfreeze(self) -> Self:
        return self.freeze(False)

    @property
    def device(self) -> str:
        """Where it was moved or built. Until then, where the modules inside it are."""
        return self._device or next((m._device for _, m in walk(self) if m._device), "cpu")

    @device.setter
    def device(self, device: str) -> None:
        self._device = device

    def to(self, device: str | None = None, *, dtype: str | None = None) -> Self:
        """Move it, in place. The tensors stay the same objects, so optimizers follow."""
        backend_for(device or self.device)  # fails here, with nothing moved, if there is none
        for module in self.modules():
            if device:
                module.device = device
            for _, tensor in module.members():
                if isinstance(tensor, Tensor) and tensor.is_leaf:
                    _move(tensor, device, dtype)
        return self


def check_shapes(first: Any, *more: Any) -> list[Shape]:
    """A shape for each input, whether they come one by one or as a model's `input_shape`."""
    for shape in first, *more:
        if not np.iterable(shape):
            raise TypeError(f"input_shape must be a tuple of sizes, not {shape!r}")
    first = tuple(first)
    shapes = first if first and not more and all(map(np.iterable, first)) else (first, *more)
    return [tuple(check_int(length, "input_shape") for length in shape) for shape in shapes]


def held_in_eval(model: Module) -> list[Module]:
    """What stays in evaluation mode during training, because the user has singled parts out."""
    chosen = [part for part in model.modules()[1:] if part.mode_is_own]
    if model.mode_is_own and any(part.training for part in chosen):
        chosen = [model]  # model.eval(), then head.train()
    held = {id(m): m for part in chosen for m in part.modules() if not m.training}
    everything = model.mode_is_own and all(id(module) in held for module in model.modules()[1:])
    return [] if everything else list(held.values())


def _move(tensor: Tensor, device: str | None, dtype: str | None) -> None:
    moved = tensor.to(device, dtype=dtype if tensor.dtype.kind == "f" else None)
    if moved is tensor:
        return
    tensor.replace(moved.array, device)
    if tensor.grad is not None:
        tensor.grad = as_tensor(tensor.grad, like=tensor).to(device, dtype=tensor.dtype)


def _keeping_tensors(init: Callable[..., None]) -> Any:
    """Results that `forward` leaves on a module are not saved. Those of `__init__` must be."""

    @functools.wraps(init)
    def wrapped(self: Module, *arguments: Any, **options: Any) -> None:
        init(self, *arguments, **options)
        for name, tensor in Module.members(self):
            if isinstance(tensor, Tensor) and tensor.role == "result":
                if tensor.requires_grad:
                    raise ValueError(
                        f"{name} is computed from a parameter, so it would never be trained: "
                        "compute it in forward, or scale the array before making the tensor"
                    )
                tensor.role = "constant"

    return wrapped


def walk(root: Module) -> Iterator[tuple[str, Module]]:
    """As `named_modules`, but it looks no further than its caller does."""
    seen, todo = set(), [("", root)]
    while todo:
        path, module = todo.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            inner = [(_join(path, n), m) for n, m in module.members() if isinstance(m, Module)]
            todo += reversed(inner)


_HOLDERS = (Module, Tensor, list, tuple, dict)


def _unpack(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Module | Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict) and name != "classes":
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, _HOLDERS):
                yield from _unpack(f"{name}.{key}", item)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
