"""`md.load`, for minidl's own files and for ONNX."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from minidl import nn, saving
from minidl.files import FilePath


def is_onnx(path: FilePath) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def load(
    path: FilePath, *, into: nn.Module | None = None, input_shape: Sequence[Any] | None = None
) -> Any:
    """The model in the file, in evaluation mode.

    A class of your own comes back as an `nn.Graph`; or it loads `into` an instance. A .onnx file
    gives a Graph too, and needs an `input_shape` if it leaves the size of its pictures free.
    """
    if not is_onnx(path):
        if input_shape is not None:
            raise ValueError(f"a size can be given only for an ONNX file, which {path} is not")
        return saving.load(path, into=into)
    if into is not None:
        raise ValueError("an ONNX file gives a model of its own, so it takes no `into`")
    if not find_spec("onnx"):
        raise ModuleNotFoundError(f'{path} needs the extra "onnx": pip install onnx')
    from minidl.onnx import importing, reading

    file = Path(path).expanduser()
    try:
        return importing.as_graph(reading.read_file(file), file.name, input_shape)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
