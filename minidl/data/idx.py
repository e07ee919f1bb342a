"""IDX, the format of MNIST: two zero bytes, a type, a rank, the sizes, then big-endian values."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path
from typing import overload

import numpy as np

from minidl.data.dataset import ArrayDataset
from minidl.data.pixels import Array
from minidl.files import FilePath

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAX_RANK = 8
MAX_BYTES = 2**30


@overload
def read_idx(path: FilePath) -> Array: ...
@overload
def read_idx(path: FilePath, labels: FilePath) -> ArrayDataset: ...
def read_idx(path: FilePath, labels: FilePath | None = None) -> Array | ArrayDataset:
    """The array in an IDX file, gzipped or not; with a file of `labels` too, a dataset.

    Values stay as written. In a dataset, grey images gain a channel axis.
    """
    with Path(path).expanduser().open("rb") as file:
        try:
            x = _parse(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
        except EOFError:
            raise ValueError(f"cannot read {path}: it is cut short") from None
        except (ValueError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
    if labels is None:
        return x
    y = read_idx(labels)
    if x.ndim < 2 or y.shape != x.shape[:1]:
        raise ValueError(f"{path} of shape {x.shape} does not go with {labels} of shape {y.shape}")
    return ArrayDataset(x[..., None] if x.ndim == 3 else x, y)


def _parse(file: io.BufferedIOBase) -> Array:
    zero, code, rank = struct.unpack(">HBB", _read(file, 4))
    if zero or code not in TYPES or not 0 < rank <= MAX_RANK:
        raise ValueError("it is not an IDX file")
    shape, dtype = struct.unpack(f">{rank}I", _read(file, 4 * rank)), np.dtype(TYPES[code])
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_BYTES:
        raise ValueError(f"its shape {shape} is over the limit of {MAX_BYTES:,} bytes")
    values = np.frombuffer(_read(file, math.prod(shape) * dtype.itemsize), dtype)
    if file.read(1):
        raise ValueError(f"it holds more values than its shape {shape} says")
    return values.reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read(file: io.BufferedIOBase, count: int) -> bytearray:
    """In pieces, so that memory follows what the file holds and not what its header claims."""
    data = bytearray()
    while len(data) < count:
        if not (piece := file.read(min(count - len(data), 2**20))):
            raise EOFError
        data += piece
    return data
