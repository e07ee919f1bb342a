"""Named arrays and a JSON object in one file, which is never left half written."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data.images import is_picture
from minidl.files import FilePath, check_writable, write_atomically
from minidl_kernels import Array

KEY = "minidl"  # ours, in safetensors' metadata
CHECKSUM = "minidl_checksum"  # the first key of the JSON object. Version 1 files have none
USUAL_ENTRY = 1024  # bytes of names and JSON for each tensor, generously
MAX_HEADER = 8 * 2**20  # bytes of names and JSON


def write_file(path: FilePath, arrays: Mapping[str, Any], info: Mapping[str, Any]) -> None:
    """Whatever happens meanwhile, `path` ends up holding its old contents or all of the new."""
    from safetensors.numpy import save

    refuse_picture(path)
    # safetensors copies an array's memory as it lies, which would scramble a transposed one.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    signed = {CHECKSUM: _checksum(ordered, json.loads(_as_json(info))), **info}
    contents = save(ordered, {KEY: _as_json(signed)})
    if _header_size(contents) > MAX_HEADER:
        raise ValueError(f"cannot save {path}: its metadata is over {MAX_HEADER:,} bytes")
    write_atomically(path, contents)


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
            arrays = {name: opened.get_tensor(name) for name in names}
        # A checksum shows by its key and by its value, so that damage to one cannot hide it.
        signed = CHECKSUM in info or str(next(iter(info.values()), "")).startswith("sha256:")
        if signed and info.pop(CHECKSUM, None) != _checksum(arrays, info):
            raise ValueError("it is damaged: its contents do not match their checksum")
        return arrays, info
    except RecursionError:
        raise ValueError(f"cannot load {path}: its metadata is nested too deeply") from None
    except (SafetensorError, json.JSONDecodeError, TypeError, AttributeError) as error:
        cause = f"it is cut short or damaged ({one_line(error)})"
        raise ValueError(f"cannot load {path}: {cause}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def check_destination(path: FilePath, tensors: Iterable[Any] = ()) -> None:
    """Find out before training, not after it, that a file with these tensors cannot be saved."""
    refuse_picture(path)
    check_writable(path, sum(t.size * t.dtype.itemsize + USUAL_ENTRY for t in tensors) or 1)


def refuse_picture(path: FilePath) -> None:
    """A slip of the shell's completion must not put a model in a picture's place."""
    if (target := Path(path).expanduser()).exists() and is_picture(target):
        raise FileExistsError(f"{path} is a picture: choose another name for the model")


def one_line(error: Exception) -> str:
    """A message that may quote anything from the file, made fit to print."""
    return "".join(c if c.isprintable() else " " for c in str(error)[:300])


def _checksum(arrays: Mapping[str, Array], info: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(_as_json(info).encode())
    for name, array in sorted(arrays.items()):
        stored = array.astype(array.dtype.newbyteorder("<"), copy=False)
        digest.update(_as_json([name, stored.dtype.name, stored.shape]).encode())
        digest.update(stored.reshape(-1).data)
    return f"sha256:{digest.hexdigest()}"


def _as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _header_size(contents: bytes) -> int:
    return int.from_bytes(contents[:8], "little")


def _plain(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"cannot save a {type(value).__name__} as JSON")
    return value.tolist()
