"""CUDA graphs: capture many launches once, then replay them all with one call."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from minidl_kernels.graph import Graph

MAX_MEMORY_FRACTION = (
    0.25  # of the free memory. In a larger step, launches cost too little to matter
)


class _Thread(threading.local):
    graph: "CudaGraph | None" = None  # the one being recorded


thread = _Thread()


class CudaGraph(Graph):
    """A graph holds addresses, so the memory that it computes in is reserved while it lives."""

    def __init__(self, cuda: Any, free_bytes: int) -> None:
        self.cuda, self.budget = cuda, MAX_MEMORY_FRACTION * free_bytes
        self.outer_stream, self.outer_allocator = cuda.get_current_stream(), cuda.get_allocator()
        self.keep_alive: list[Any] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        # CuPy never collects a pool that has free chunks, so this one must own nothing: neither
        # the graph nor its memory.
        graph = weakref.proxy(self)
        pool = self.cuda.MemoryPool(lambda size: graph._reserve(size))
        stream = self.cuda.Stream(non_blocking=True)
        with self._switched_to(self, stream, pool.malloc):
            stream.begin_capture()
            try:
                yield
            except BaseException:
                with suppress(RuntimeError):  # the first error may have spoilt the capture
                    stream.end_capture()
                raise
            self.executable = stream.end_capture()

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._switched_to(None, self.outer_stream, self.outer_allocator):
            yield

    def launch(self) -> None:
        self.executable.launch()

    def _reserve(self, size: int) -> Any:
        self.budget -= size
        if self.budget < 0:
            raise MemoryError("the graph would hold too much of the GPU's memory")
        with self.paused():
            owner = self.outer_allocator(size)
        self.keep_alive.append(owner)
        borrowed = self.cuda.UnownedMemory(owner.ptr, size, None, owner.device_id)
        return self.cuda.MemoryPointer(borrowed, 0)

    @contextmanager
    def _switched_to(
        self, graph: "CudaGraph | None", stream: Any, allocator: Any
    ) -> Iterator[None]:
        previous, thread.graph = thread.graph, graph
        try:
            with stream, self.cuda.using_allocator(allocator):
                yield
        finally:
            thread.graph = previous
