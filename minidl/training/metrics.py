"""Loss and accuracy over many batches."""

import math

import numpy as np

from minidl.core.tensor import Tensor
from minidl.training.objective import Objective, predicted_classes, true_classes
from minidl_kernels import Array


class RunningMetrics:
    """`add` leaves its values on the device, so no step waits; `read` fetches them together."""

    def __init__(self, objective: Objective) -> None:
        self.classes = objective.classes
        self.confusion = np.zeros((self.classes or 0,) * 2, np.int64)
        self.batches = self.samples = 0
        self.total = 0.0
        self.first_non_finite: int | None = None  # the first batch, from 1, with no finite loss
        self.losses: list[Array] = []
        self.sizes: list[int] = []
        self.predicted: list[Array] = []
        self.truth: list[Array] = []

    def add(self, loss: Tensor, output: Tensor, labels: Tensor) -> None:
        self.backend = output.backend
        self.losses.append(loss.to(output.device).array.reshape(1))
        self.sizes.append(len(output))
        if self.classes:
            self.predicted.append(predicted_classes(output))
            self.truth.append(true_classes(labels.array, output))

    def read(self) -> None:
        if not self.sizes:
            return
        for loss, size in zip(self.fetch(self.losses).tolist(), self.sizes):
            self.batches, self.samples = self.batches + 1, self.samples + size
            self.total += loss * size  # a short last batch counts for less
            if self.first_non_finite is None and not math.isfinite(loss):
                self.first_non_finite = self.batches
        if self.classes:
            truth = np.concatenate(self.truth).astype(np.intp)
            for label in truth[(truth < 0) | (truth >= self.classes)]:
                raise ValueError(f"label {label} is not one of the {self.classes} classes")
            np.add.at(self.confusion, (truth, self.fetch(self.predicted).astype(np.intp)), 1)
        self.losses, self.sizes, self.predicted, self.truth = [], [], [], []

    def fetch(self, arrays: list[Array]) -> Array:
        return self.backend.download(self.backend.xp.concatenate(arrays))

    @property
    def loss(self) -> float:
        return self.total / self.samples

    @property
    def accuracy(self) -> float | None:
        return float(self.confusion.trace() / self.confusion.sum()) if self.classes else None
