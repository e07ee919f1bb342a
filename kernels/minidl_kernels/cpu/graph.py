"""Write down a step's launches while it runs, and run them again without its Python.

Each array that a launch uses must be accounted for, as one of these:

    an input     given anew for each replay
    scratch      made during the step. A replay borrows memory for it, and hands that back
    fixed        at one address for good: a weight, or an array that is small or outlives the step
    a constant   fixed, and never written. What follows from constants alone is computed only once

NumPy's work is written down too if it goes through `recorded`. Any other array came from code that
a replay would skip, so the graph then has a `problem`, and must not be launched.
"""

import ctypes
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from itertools import accumulate
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.jit import thread_pool
from minidl_kernels.cpu.jit.launch import TABLE, Launch, address_of
from minidl_kernels.graph import Graph, recorded_by, recorder, recorders
from minidl_kernels.interface import Array

Function = TypeVar("Function", bound=Callable[..., Any])
Kind = Literal["input", "scratch", "fixed", "constant"]


class Region:
    """The memory of one array and its views. It moves with `block`, unless that is None."""

    def __init__(self, owner: Array, kind: Kind, block: int | None = None) -> None:
        self.owner, self.kind, self.block = weakref.ref(owner), kind, block
        self.address, self.size = _address(owner), owner.nbytes


class View(NamedTuple):
    """An array in a region, which holding the array itself would keep in use."""

    region: Region
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    def array(self, blocks: Sequence[int]) -> Array:
        """Given the address of each block."""
        region = self.region
        address = region.address if region.block is None else blocks[region.block]
        memory: Any = (ctypes.c_char * region.size).from_address(address)
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)


class CpuGraph(Graph):
    def __init__(self) -> None:
        self.problem: str | None = None
        self.regions: dict[int, Region] = {}  # by the id of the owner, as long as that lives
        self.kept: list[Any] = []
        self.sizes: list[int] = []  # of the blocks of memory, the inputs' first
        self.tenants: dict[int, Region] = {}  # each scratch block's latest, the most recent last
        self.jobs, self.num_threads = array("q"), 1
        self.tables: list[tuple[int, int]] = []  # in `jobs`: a slot, and the table it points to
        self.pointers: list[tuple[int, Region]] = []  # in `jobs`: each address of an array
        self.steps: list[Any] = []  # a host step, or [first word, count] of some jobs

    # What arrays are

    def add_input(self, x: Array) -> None:
        """Before any scratch. The caller holds it until the recording ends."""
        self.regions[id(x)] = Region(x, "input", len(self.sizes))
        self.sizes.append(x.nbytes)

    def add_fixed(self, x: Array, kind: Kind = "fixed", keep: bool = True) -> None:
        self.regions[id(_owner(x))] = Region(_owner(x), kind)
        self.kept += [x] * keep

    def add_scratch(self, x: Array) -> None:
        if x.nbytes < buffers.SMALLEST:
            return self.add_fixed(x)
        size = buffers.rounded(x.nbytes)
        free = (n for n, tenant in reversed(self.tenants.items()) if tenant.owner() is None)
        fitting = [n for n in free if size <= self.sizes[n] <= 2 * size]
        block = min(fitting, key=self.sizes.__getitem__, default=len(self.sizes))
        self.sizes += [size] * (not fitting)
        self.tenants.pop(block, None)
        self.regions[id(x)] = self.tenants[block] = Region(x, "scratch", block)

    def region_of(self, x: Array) -> Region | None:
        region = self.regions.get(id(owner := _owner(x)))
        return region if region and region.owner() is owner else None

    def is_constant(self, x: Array) -> bool:
        return bool((region := self.region_of(x)) and region.kind == "constant")

    def account_for(self, x: Array) -> Region:
        if x.size and not self.region_of(x):
            self.problem = self.problem or "it computes with NumPy, outside minidl's ops"
        return self.region_of(x) or Region(x, "constant")

    # Recording

    @contextmanager
    def recording(self) -> Iterator[None]:
        with recorded_by(self):
            yield
        self._link()

    def paused(self) -> AbstractContextManager[None]:
        return recorded_by(None)

    def add_job(self, launch: Launch, job: "array[int]", arrays: Sequence[Array]) -> None:
        start = len(self.jobs)
        slots = *launch.array_slots, *range(TABLE, len(job))
        self.pointers += [(start + slot, self.account_for(x)) for slot, x in zip(slots, arrays)]
        self.tables += [(start + launch.table_slot, start + TABLE)] if launch.table_slot else []
        self.jobs.extend(job)
        self.kept.append(launch)
        self.num_threads = max(self.num_threads, launch.num_threads)
        if not self.steps or not isinstance(self.steps[-1], list):
            self.steps.append([start, 0])
        self.steps[-1][1] += 1

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call it now and in each replay. It gives arrays, or else None and works in place."""
        views = _replaced(arguments, np.ndarray, self._view)
        with self.paused():
            result = function(*arguments)
        new = [(i, x) for i, x in enumerate(_arrays(result)) if not self.region_of(x)]
        for _, x in new:
            self.add_fixed(x)
        if new or result is None:  # or else it only made views
            self.steps.append(HostStep(function, views, new))
        return result

    def _view(self, x: Array) -> View | Array:
        region = self.account_for(x)
        if not x.size or region.kind == "constant":
            return x
        return View(region, _address(x) - region.address, x.shape, x.dtype, x.strides)

    def _link(self) -> None:
        """Settle which arrays move, and where their addresses are."""
        for region in self.regions.values():
            if region.kind == "scratch" and (owner := region.owner()) is not None:
                region.block = None
                self.kept.append(owner)
        self.words = np.array(self.jobs, np.int64)
        for slot, table in self.tables:
            self.words[slot] = _address(self.words) + 8 * table
        moving = [(i, region) for i, region in self.pointers if region.block is not None]
        self.slots = np.array([i for i, _ in moving], np.intp)
        self.blocks = np.array([region.block for _, region in moving], np.intp)
        self.offsets = self.words[self.slots] - np.array([r.address for _, r in moving], np.int64)
        self.steps = list(map(self._runner, self.steps))
        self.regions, self.tenants, self.pointers = {}, {}, []

    def _runner(self, step: Any) -> Callable[[list[int]], None]:
        if isinstance(step, HostStep):
            return step.runner()
        start, count = step
        run = partial(thread_pool.run, _address(self.words) + 8 * start, count, self.num_threads)
        return lambda _: run()

    # Replaying

    def launch(self, *inputs: Array) -> None:
        sizes = self.sizes[len(inputs) :]
        if 0 < sum(sizes) <= buffers.SPARE:  # borrowing one long block is quicker than many
            scratch = [buffers.empty((sum(sizes),), np.uint8)]
            starts: Any = accumulate(sizes[:-1], initial=address_of(scratch[0]))
        else:
            scratch = [buffers.empty((size,), np.uint8) for size in sizes]
            starts = map(address_of, scratch)
        blocks = [*map(address_of, inputs), *starts]
        self.words[self.slots] = np.array(blocks, np.int64)[self.blocks] + self.offsets
        for step in self.steps:
            step(blocks)


class HostStep(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # with views for arrays
    results: list[tuple[int, Array]]  # which of its arrays are new, and where they must go

    def runner(self) -> Callable[[list[int]], None]:
        function, views, results = self
        moving: list[View] = []

        def settle(view: View) -> View | Array:
            if view.region.block is None:
                return view.array([])
            moving.append(view)
            return view

        settled = _replaced(views, View, settle)

        def run(blocks: list[int]) -> None:
            arguments = _replaced(settled, View, lambda v: v.array(blocks)) if moving else settled
            arrays = _arrays(function(*arguments))
            for position, out in results:
                out[...] = arrays[position]

        return run


def recorded(function: Function) -> Function:
    """For NumPy's work on arrays that it is given by position, also in lists and tuples."""

    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        if recorders and (graph := recorder()):
            return graph.call(function, *arguments)
        return function(*arguments)

    return wrapper  # type: ignore[return-value]


def prepared(function: Function) -> Function:
    """For work that gives new arrays and changes none: on constants, a graph does it only once."""

    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        if not (recorders and are_constant(*_arrays(arguments))):
            return function(*arguments)
        with recorded_by(None):
            result = function(*arguments)
        for x in _arrays(result):
            constant(x)
        return result

    return wrapper  # type: ignore[return-value]


def on_host(function: Function) -> Function:
    """For NumPy's work that gives new arrays and changes none."""
    remembered = prepared(recorded(function))
    return wraps(function)(lambda *x: remembered(*x) if recorders else function(*x))  # type: ignore[return-value]


def are_constant(*arrays: Array) -> bool:
    """Whether a graph is being recorded, and will see these same values in every replay."""
    return bool(recorders and (graph := recorder()) and all(map(graph.is_constant, arrays)))


def constant(x: Array) -> Array:
    """Declare that `x` follows from shapes and settings alone, and is never written to."""
    if recorders and (graph := recorder()):
        graph.add_fixed(x, "constant")
    return x


def _owner(x: Array) -> Array:
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x


def _address(x: Array) -> int:
    return int(x.__array_interface__["data"][0])


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, list | tuple):
        return [x for item in value for x in _arrays(item)]
    return [value] if isinstance(value, np.ndarray) else []


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([_replaced(item, kind, replace) for item in value])
    return value
