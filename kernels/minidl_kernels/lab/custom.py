"""A user's kernels, as rungs."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from minidl_kernels import Backend
from minidl_kernels.lab.failures import KernelError, in_full
from minidl_kernels.lab.problem import PLAIN, Arrays, Convolution, Problem
from minidl_kernels.lab.rung import Calls, evenly_padded

# What each kernel takes. A dense layer's takes the first two, and a convolution's also its options.
OPERANDS = {
    "forward": ("x", "w"),
    "input-grad": ("grad", "w", "x_shape"),
    "weight-grad": ("grad", "x", "w_shape"),
}


@dataclass(frozen=True)
class Kernel:
    """A function for one pass. It is a rung."""

    name: str
    pass_name: str
    function: Callable[..., Any]
    is_dense: bool
    backend: Backend

    def takes(self, problem: Problem, pass_name: str) -> bool:
        suits = self.is_dense == (problem.kind == "dense")
        return suits and self.pass_name == problem.kernel_for(pass_name)

    def __call__(self, problem: Problem, arrays: Arrays) -> Calls:
        if isinstance(problem, Convolution):
            return evenly_padded(self._convolution, problem, arrays)
        return self._bind(arrays, OPERANDS[self.pass_name][:2], {})

    def _convolution(self, problem: Convolution, arrays: Arrays) -> Calls:
        if not all(isinstance(value, int) for value in problem.options.values()):
            raise NotImplementedError("the stride or the dilation differs between the axes")
        return self._bind(arrays, OPERANDS[self.pass_name], problem.options)

    def _bind(self, arrays: Arrays, names: Iterable[str], options: dict[str, int]) -> Calls:
        values = arrays._asdict() | {"x_shape": arrays.x.shape, "w_shape": arrays.w.shape}
        call = partial(self.function, *(values[name] for name in names), **options)
        # Asking for an array makes a library that defers its work do it, inside the timing.
        return {self.pass_name: lambda: self.backend.xp.asarray(call())}


def load(targets: Iterable[tuple[str, str]], backend: Backend) -> list[Kernel]:
    """From pairs of a pass and a "FILE.py:FUNCTION". Each file runs once."""
    run_file, kernels = cache(_run_file), []
    for pass_name, target in targets:
        file, _, name = target.rpartition(":")
        if not file or not name.isidentifier():
            raise ValueError(f"name a kernel as FILE.py:FUNCTION, not {target!r}")
        if not callable(function := getattr(run_file(file), name, None)):
            raise ValueError(f"{file} has no function {name}")
        is_dense = _is_dense(target, function, OPERANDS[pass_name])
        kernels.append(Kernel(target, pass_name, function, is_dense, backend))
    return kernels


def _is_dense(target: str, function: Callable[..., Any], operands: tuple[str, ...]) -> bool:
    """Its parameters say which sort of layer it is for."""
    if _accepts(function, *operands, **PLAIN):
        return False
    if _accepts(function, *operands[:2]):
        return True
    raise ValueError(
        f"{target} must take ({', '.join([*operands, '*', *PLAIN])}) for a convolution, or "
        f"({', '.join(operands[:2])}) for a dense layer"
    )


def _accepts(function: Callable[..., Any], *arguments: Any, **options: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError:
        return False
    except ValueError:  # a compiled extension's function may not state its parameters
        pass
    return True


def _run_file(file: str) -> ModuleType:
    path = Path(file).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        return _import(path.resolve())
    except Exception as error:  # Numba compiles here, if a function states its signature
        raise KernelError(f"cannot run {path}: {in_full(error)}") from error


def _import(path: Path) -> ModuleType:
    """Run a file as a module that stays importable, as Numba needs to load a cached function."""
    name = path.stem.replace(".", "_")
    while not _is_free(name, path):
        name += "_"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _is_free(name: str, path: Path) -> bool:
    """Whether a module of this name would hide no other, as a file called numpy.py might."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) == str(path)
    spec = find_spec(name)
    return spec is None or spec.origin == str(path)
