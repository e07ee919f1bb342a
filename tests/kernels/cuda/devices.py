"""The two ways to run the CUDA back end in a test: on a GPU, and emulated."""

import importlib
import importlib.util
import shutil
from functools import cache

import pytest

from minidl import devices
from minidl_kernels import get_backend
from minidl_kernels.cuda import CudaBackend


def can_emulate():
    return bool(shutil.which("g++") and importlib.util.find_spec("cupy"))


@cache
def emulated_backend():
    return CudaBackend(importlib.import_module("tests.kernels.cuda.emulated_cupy"))


def emulate(monkeypatch, backend=None):
    """Make it the "cuda" device until the test ends."""
    backend = backend or emulated_backend()
    monkeypatch.setattr(
        devices, "get_backend", lambda name: backend if name == "cuda" else get_backend(name)
    )
    return backend


@cache
def _why_no_gpu():
    try:
        get_backend("cuda")
    except OSError as error:
        return str(error)
    return None


def real_backend():
    if reason := _why_no_gpu():
        pytest.skip(reason)
    return get_backend("cuda")
