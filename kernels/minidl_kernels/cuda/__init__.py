"""NVIDIA GPUs: the kernels in `csrc/`, compiled and launched through CuPy."""

import importlib

from minidl_kernels.cuda.backend import CudaBackend


def connect() -> CudaBackend:
    """The back end, or an error that says what is missing."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise OSError(
            "the cuda device needs CuPy: pip install 'minidl[cuda13]', or 'minidl[cuda12]' if "
            "nvidia-smi reports CUDA 12"
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()  # fails if there is none
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise OSError(f"the cuda device needs an NVIDIA GPU and its driver ({error})") from error
    return CudaBackend(cupy)
