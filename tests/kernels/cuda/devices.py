"""The two ways to run the CUDA back end in a test: on a GPU, and emulated."""

import importlib
import importlib.util
import shutil
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest

from minidl_kernels import get_backend
from minidl_kernels.cuda import CudaBackend


def can_emulate():
    return bool(shutil.which("g++") and importlib.util.find_spec("cupy"))


@cache
def emulated_backend():
    return CudaBackend(importlib.import_module("tests.kernels.cuda.emulated_cupy"))


@contextmanager
def emulating():
    """Make it the "cuda" device for a while."""
    with mock.patch("minidl_kernels.cuda.connect", emulated_backend):
        get_backend.cache_clear()
        try:
            yield get_backend("cuda")
        finally:
            get_backend.cache_clear()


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
