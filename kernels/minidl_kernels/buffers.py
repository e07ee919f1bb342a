"""Aligned host arrays whose memory is reused.

The operating system hands out fresh memory a page at a time, zeroed, which costs more than most
kernels do. A training step asks for the same sizes again and again, so freed blocks are kept.
"""

import contextlib
import ctypes
import math
import weakref
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from minidl_kernels.graph import recorder, recorders

ALIGNMENT = 64  # a cache line, and the widest vector
SMALLEST = 4096  # below this many bytes NumPy's own allocator is as good
WORTH_A_SEARCH = 4 << 20  # smaller blocks are not looked for among other sizes
SPARE = (
    32 << 20
)  # the pool holds at most this, plus 1.5 times the most that was ever in use at once

Block = Any  # a ctypes array of bytes

# Only atomic list and dict operations touch these, so threads and finalisers need no lock.
_idle: defaultdict[int, list[Block]] = defaultdict(list)  # by size, least recently missed first
_lent: dict[int, tuple[weakref.ref[Any], Block]] = {}
_peak = 0


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.empty`. The memory returns here when the array and all its views are gone."""
    size = _block_size(shape, dtype)  # type: ignore[arg-type]
    array = _lend(shape, dtype, size) if size else np.empty(shape, dtype)
    if recorders and (graph := recorder()):
        graph.add_scratch(array)
    return array


@lru_cache(maxsize=4096)
def _block_size(shape: tuple[int, ...], dtype: Any) -> int:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return 0 if size < SMALLEST else rounded(size)


def _lend(shape: tuple[int, ...], dtype: DTypeLike, size: int) -> NDArray[Any]:
    try:
        block = _idle[size].pop()
    except IndexError:
        block = _find(size)
    # The block is not an ndarray, so views of this array keep it, not the block, as their base.
    array: NDArray[Any] = np.ndarray(shape, dtype, block)
    watcher = weakref.ref(array, _take_back)
    _lent[id(watcher)] = watcher, block
    return array


def idle_bytes() -> int:
    return sum(size * len(blocks) for size, blocks in list(_idle.items()))


def release() -> None:
    """Hand all idle memory back to the operating system."""
    global _peak
    _idle.clear()
    _peak = 0


def _take_back(watcher: weakref.ref[Any], lent: Any = _lent, idle: Any = _idle) -> None:
    # The defaults keep both tables reachable while the interpreter shuts down.
    _, block = lent.pop(id(watcher))
    idle[len(block)].append(block)


def rounded(size: int) -> int:
    step = 1 << (size.bit_length() - 4)  # eight sizes per doubling, so that near sizes share
    return -(-size // step) * step


def _find(size: int) -> Block:
    """An idle block that is not much larger, or else a new one."""
    global _peak
    larger = size
    while size >= WORTH_A_SEARCH and (larger := rounded(larger + 1)) <= 2 * size:
        if blocks := _idle.get(larger):
            with contextlib.suppress(IndexError):  # another thread came first
                return blocks.pop()
    in_use = size + sum(len(block) for _, block in list(_lent.values()))
    _idle[size] = _idle.pop(size, [])
    _trim(SPARE + max(_peak, in_use) * 3 // 2 - in_use)
    raw: Any = np.empty(size + ALIGNMENT, np.uint8)
    _peak = max(_peak, in_use)
    return (ctypes.c_char * size).from_buffer(raw, -raw.ctypes.data % ALIGNMENT)


def _trim(limit: int) -> None:
    """Before the pool grows, drop idle blocks until they hold at most `limit` bytes."""
    excess = idle_bytes() - limit
    for size, blocks in list(_idle.items()):
        if excess <= 0:
            return
        count = min(len(blocks), -(-excess // size))
        del blocks[:count]
        excess -= count * size
