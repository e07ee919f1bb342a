"""Named arrays and a JSON object in one file, which is never left half written."""

import json
import os
import secrets
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data.images import FilePath
from minidl_kernels import Array

KEY = "minidl"  # ours, in safetensors' metadata
MAX_HEADER = 8 * 2**20  # bytes of names and JSON
PARTIAL = ".minidl-{}.partial"
ABANDONED_AFTER = 3600  # seconds


def write_file(path: FilePath, arrays: Mapping[str, Any], info: Mapping[str, Any]) -> None:
    """Whatever happens meanwhile, `path` ends up holding its old contents or all of the new."""
    from safetensors.numpy import save

    # safetensors copies an array's memory as it lies, which would scramble a transposed one.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    contents = save(ordered, {KEY: json.dumps(info, separators=(",", ":"), default=_plain)})
    if _header_size(contents) > MAX_HEADER:
        raise ValueError(f"cannot save {path}: its metadata is over {MAX_HEADER:,} bytes")
    try:
        _replace(Path(path).expanduser().resolve(), contents)
    except OSError as error:
        raise OSError(error.errno, f"cannot save {path}: {error.strerror}") from error


def read_file(path: FilePath) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays and the JSON object. Memory use is in proportion to the file's size."""
    from safetensors import SafetensorError, safe_open

    source = Path(path).expanduser()
    with source.open("rb") as file:
        start = file.read(9)
    try:
        if start[8:] != b"{":
            raise ValueError("it is not a safetensors file (and pickles are never opened)")
        if _header_size(start) > MAX_HEADER:
            raise ValueError(f"its metadata is over the limit of {MAX_HEADER:,} bytes")
        with safe_open(source, "numpy") as opened:  # type: ignore[no-untyped-call, unused-ignore]
            text = (opened.metadata() or {}).get(KEY)
            if text is None:
                raise ValueError("it is a safetensors file, but minidl did not write it")
            info, names = json.loads(text), opened.keys()
            if not isinstance(info, dict):
                raise ValueError("its metadata is not a JSON object")
            return {name: opened.get_tensor(name) for name in names}, info
    except RecursionError:
        raise ValueError(f"cannot load {path}: its metadata is nested too deeply") from None
    except (SafetensorError, json.JSONDecodeError, TypeError, AttributeError) as error:
        cause = f"it is cut short or damaged ({one_line(error)})"
        raise ValueError(f"cannot load {path}: {cause}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def one_line(error: Exception) -> str:
    """A message that may quote anything from the file, made fit to print."""
    return "".join(c if c.isprintable() else " " for c in str(error)[:300])


def _header_size(contents: bytes) -> int:
    return int.from_bytes(contents[:8], "little")


def _plain(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"cannot save a {type(value).__name__} as JSON")
    return value.tolist()


def _replace(target: Path, contents: bytes) -> None:
    """Write beside the target, wait for the disk, and only then rename."""
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(13, "it exists, and is not a writable file")
    target.parent.mkdir(parents=True, exist_ok=True)
    _sweep(target.parent)
    partial = target.with_name(PARTIAL.format(secrets.token_hex(8)))
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # a private file stays private; there may be none yet
                shutil.copymode(target, partial)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # make the rename last too, on systems that can
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _sweep(folder: Path) -> None:
    """Delete what killed processes left half written."""
    for partial in folder.glob(PARTIAL.format("?" * 16)):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_AFTER:
                partial.unlink()
