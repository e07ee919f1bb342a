"""Loss, accuracy and overlap over many batches."""

import math

import numpy as np

from minidl.core.tensor import Tensor
from minidl.ops.labels import check_classes
from minidl.training.objective import Objective, predicted_classes, true_classes
from minidl_kernels import Array


class RunningMetrics:
    """`add` leaves its values on the device, so no step waits; `read` fetches them together."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.classes = objective, objective.classes
        self.confusion = np.zeros((self.classes or 0,) * 2, np.int64)
        self.batches = self.samples = 0
        self.total = self.count = 0.0
        self.first_non_finite: int | None = None  # the first batch, from 1, with no finite loss
        self.losses: list[Array] = []
        self.counts: list[float] = []
        self.predicted: list[Array] = []
        self.truth: list[Array] = []
        self.kept: list[Array] = []  # for each of those, whether it is not ignored
        self.unread = 0  # how many of those there are

    def add(self, loss: Tensor, output: Tensor, labels: Tensor) -> None:
        self.backend, self.samples = output.backend, self.samples + len(output)
        self.losses.append(loss.to(output.device).array.reshape(1))
        self.counts.append(self.objective.divisor(labels.array))
        if self.classes:
            self.predicted.append(predicted_classes(output))
            self.truth.append(true_classes(labels.array, output))
            self.unread += len(self.truth[-1])
            if self.objective.ignore_index is not None:
                self.kept.append(labels.array.reshape(-1) != self.objective.ignore_index)

    def read(self) -> None:
        if not self.counts:
            return
        for loss, count in zip(self.fetch(self.losses).tolist(), self.counts):
            self.batches, self.count = self.batches + 1, self.count + count
            self.total += loss * count  # a short last batch counts for less
            if self.first_non_finite is None and not math.isfinite(loss):
                self.first_non_finite = self.batches
        if self.classes:
            kept = np.concatenate(self.kept) if self.kept else slice(None)
            truth = np.concatenate(self.truth)[kept].astype(np.intp)
            check_classes(truth, self.classes)
            cells = truth * self.classes + self.fetch(self.predicted)[kept]
            np.add.at(self.confusion.reshape(-1), cells, 1)
        self.losses, self.counts, self.predicted, self.truth, self.kept = [], [], [], [], []
        self.unread = 0

    def fetch(self, arrays: list[Array]) -> Array:
        return self.backend.download(self.backend.xp.concatenate(arrays))

    @property
    def loss(self) -> float:
        return self.total / (self.count or 1)

    @property
    def accuracy(self) -> float | None:
        return float(self.confusion.trace() / (self.confusion.sum() or 1)) if self.classes else None

    @property
    def iou(self) -> Array | None:
        """Each class's intersection over union. NaN if it is ignored, or never occurs."""
        if not self.objective.per_pixel:
            return None
        both = self.confusion.diagonal()
        either = self.confusion.sum(0) + self.confusion.sum(1) - both
        counted = (either > 0) & (np.arange(len(both)) != self.objective.ignore_index)
        return np.where(counted, both / np.maximum(either, 1), np.nan)


def mean_iou(iou: Array | None) -> float | None:
    if iou is None:
        return None
    return float(np.nansum(iou) / max(np.isfinite(iou).sum(), 1))
