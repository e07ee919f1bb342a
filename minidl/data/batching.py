"""Datasets as a stream of (x, y) tensors."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np

from minidl.core.tensor import Tensor
from minidl.data import resident
from minidl.data.alignment import check_aligned
from minidl.data.dataset import ArrayDataset, Data, Dataset, as_dataset
from minidl.data.pixels import Array
from minidl.runtime import randomness
from minidl_kernels import buffers, threads

MOST_NAMED = 20  # bad files in one message


class Batches:
    """A dataset, or an `(x, y)` pair, in batches. Each loop over it is one pass.

    `augment` follows `shuffle` unless given. Each pass has its own order and augmentation, which
    derive from `seed`, or without one from `minidl.seed`. The last batch may be smaller.
    Only `x` moves to `device`: the losses check labels on the CPU. With several inputs, `x`
    is a tuple.
    """

    def __init__(
        self,
        dataset: Data,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        augment: bool | None = None,
        device: str | None = None,
    ) -> None:
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number, at least 1, not {batch_size!r}")
        self.dataset = as_dataset(dataset)
        self.batch_size, self.shuffle, self.device = int(batch_size), shuffle, device
        self.augment = self.dataset.augmented and (shuffle if augment is None else augment)
        if self.augment:
            check_aligned(self.dataset)
        self.keys = None if seed is None else np.random.default_rng(seed)

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    def __repr__(self) -> str:
        return f"<{len(self)} batches of up to {self.batch_size} from {self.dataset!r}>"

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        key = 0
        if self.shuffle or self.augment:
            key = int(self.keys.integers(2**63)) if self.keys else randomness.new_key()
        return self._pass(key)

    def _pass(self, key: int) -> Iterator[tuple[Any, Tensor]]:
        dataset, size, count = self.dataset, self.batch_size, len(self.dataset)
        order = np.random.default_rng(key).permutation(count) if self.shuffle else np.arange(count)
        groups = [order[start : start + size] for start in range(0, count, size)]
        parts = dataset.inputs
        streams = [self._samples(part, groups, key + n) for n, part in enumerate(parts)]
        for group in groups:
            x = [self._placed(next(stream), part) for stream, part in zip(streams, parts)]
            yield tuple(x) if len(x) > 1 else x[0], Tensor.wrap(dataset.labels[group])
            del x  # so that the buffer can hold a later batch

    def _placed(self, x: Tensor, dataset: Dataset) -> Tensor:
        x = x if self.device is None else x.to(self.device)
        x.preprocessing = dataset.preprocessing  # a pretrained model must not normalise again
        return x

    def _samples(self, dataset: Dataset, groups: list[Array], key: int) -> Iterator[Tensor]:
        if not isinstance(dataset, ArrayDataset):
            augment = self.augment and dataset.augmented
            return map(Tensor.wrap, _read_ahead(dataset, groups, key if augment else None))
        if self.device and (samples := resident.on_device(dataset.x, self.device)) is not None:
            return (samples[group] for group in groups)
        if self.shuffle:
            return (Tensor.wrap(_gather(dataset, group)) for group in groups)
        return (Tensor.wrap(dataset.x[group[0] : group[-1] + 1]) for group in groups)


batches = Batches


def as_tuple(x: Any) -> tuple[Any, ...]:
    """A batch's `x`, as a model's arguments."""
    return x if isinstance(x, tuple) else (x,)


class UnreadablePictures(ValueError, OSError):
    """Files that are damaged or missing."""

    def __init__(self, problems: dict[int, str]) -> None:
        super().__init__(problems)
        self.problems = problems  # by position in the dataset

    def __str__(self) -> str:
        first, more = [*self.problems.values()][:MOST_NAMED], len(self.problems) - MOST_NAMED
        return "; ".join(first + [f"and {more} more"] * (more > 0))


def check_readable(dataset: Dataset, validation: Dataset | None = None) -> None:
    """Try every file now, so that a long run does not fail late, or one file at a time."""
    inputs = [*dataset.inputs, *(validation.inputs if validation else ())]
    parts = [part for part in inputs if not isinstance(part, ArrayDataset)]
    samples = [(part, index) for part in parts for index in range(len(part))]

    def try_some(start: int) -> list[str | None]:
        return [part._read_error(index) for part, index in samples[start : start + 8]]

    with ThreadPoolExecutor(threads.count(), "minidl") as pool:
        found = chain.from_iterable(pool.map(try_some, range(0, len(samples), 8)))
        problems = {position: problem for position, problem in enumerate(found) if problem}
    if problems:
        raise UnreadablePictures(problems) from None


def _empty(dataset: Dataset, count: int) -> Array:
    return buffers.empty((count, *dataset.shape), np.float32)


def _gather(dataset: ArrayDataset, indices: Array) -> Array:
    # The indices are in range; the default mode, which checks, would copy the batch twice.
    return dataset.x.take(indices, axis=0, out=_empty(dataset, len(indices)), mode="clip")


def _read_ahead(dataset: Dataset, groups: list[Array], key: int | None) -> Iterator[Array]:
    """Each batch is read while the caller trains on the one before."""
    job = _Prefetch(dataset, groups[0], key)
    try:
        for following in groups[1:]:
            ready = [job.result()]
            job = _Prefetch(dataset, following, key)
            yield ready.pop()
        yield job.result()
    finally:
        job.cancel()


class _Prefetch:
    """One batch, read on threads that end with it, so no pool outlives a loop or meets a fork."""

    def __init__(self, dataset: Dataset, indices: Array, key: int | None) -> None:
        self.dataset, self.indices, self.key = dataset, indices, key
        self.out = _empty(dataset, len(indices))
        self.waiting = deque(range(len(indices)))
        self.errors: dict[int, BaseException] = {}
        self.process = os.getpid()
        count = min(len(indices), threads.count())
        self.threads = [threading.Thread(target=self._work, name="minidl") for _ in range(count)]
        for thread in self.threads:
            thread.start()

    def _work(self) -> None:
        while not self.errors:
            try:
                slot = self.waiting.popleft()
            except IndexError:
                return
            index = int(self.indices[slot])
            # A generator for each sample: which thread comes first then makes no difference.
            rng = None if self.key is None else np.random.default_rng([self.key, index + 1])
            try:
                self.dataset.read(index, self.out[slot, ...], rng)
            except BaseException as error:
                self.errors[slot] = error

    def result(self) -> Array:
        if self.process != os.getpid():  # a fork left the threads behind
            return _Prefetch(self.dataset, self.indices, self.key).result()
        for thread in self.threads:
            thread.join()
        if self.errors:
            if isinstance(error := self.errors[min(self.errors)], ValueError | OSError):
                check_readable(self.dataset)  # name every bad file, not only the first
            raise error
        return self.out

    def cancel(self) -> None:
        self.waiting.clear()
        for thread in self.threads:
            if thread is not threading.current_thread():  # garbage is collected on any thread
                thread.join()
