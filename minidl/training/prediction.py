"""Apply a model to new inputs."""

import os
from dataclasses import dataclass
from itertools import compress, cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from minidl import scales, tasks
from minidl.accel.capturing import automatic
from minidl.arity import check_input_count, input_count, split_inputs
from minidl.core.graph import no_grad
from minidl.core.tensor import Tensor
from minidl.data import ArrayDataset, Dataset, ImageDataset, as_dataset, batches, image_files
from minidl.data.batching import as_tuple
from minidl.data.dataset import Zipped
from minidl.nn import Module
from minidl.nn.module import per_input
from minidl.terminal import abridged, format_table
from minidl.training.progress import progress_bar
from minidl_kernels import Array, Shape


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """One row for each input. For a segmentation, a row has an answer for each pixel."""

    outputs: Array  # as the last layer gave them, which is all that a regression needs
    probabilities: Array | None  # one column for each class; None for a regression
    classes: list[Any]
    paths: list[Path] | None  # if the inputs were files

    @property
    def labels(self) -> Array:
        """The number of the likeliest class, as a dataset's labels are numbers."""
        return self._chances().argmax(-1)  # type: ignore[no-any-return]

    @property
    def names(self) -> list[Any]:
        """The name of the likeliest class."""
        return np.array(self.classes, object)[self.labels].tolist()  # type: ignore[no-any-return]

    @property
    def tags(self) -> list[list[Any]]:
        """The names of all classes with a probability over 0.5, for a multi-label model."""
        likely: Any = (self._chances() > 0.5).reshape(len(self.outputs), -1, len(self.classes))
        return [list(compress(self.classes, row.any(0))) for row in likely]

    def __repr__(self) -> str:
        rows = [["..."] if n is None else self._row(n) for n in abridged(len(self.outputs))]
        return format_table(
            [["input", "answer", "probability"][: len(rows[0])], *rows], text_columns=2
        )

    def _row(self, n: int) -> list[Any]:
        source = self.paths[n] if self.paths else n
        if self.outputs.ndim > 2:
            return [source, f"outputs of shape {self.outputs.shape[1:]}"]
        if self.probabilities is None:
            return [source, np.array2string(self.outputs[n], precision=4, threshold=6)]
        chances = self.probabilities[n]
        return [source, self.classes[chances.argmax()], f"{chances.max():.3f}"]

    def _chances(self) -> Array:
        if self.probabilities is None:
            raise ValueError("a regression predicts numbers, not classes: read `outputs`")
        return self.probabilities


def predict(
    model: Module, inputs: Any, *, batch_size: int = 32, verbose: bool = False
) -> Prediction:
    """Files, folders and Pillow images are preprocessed as in training.

    Arrays and datasets are taken as ready. A single input gives one row. `verbose` shows a bar.
    A model with several inputs takes a tuple, with any of these for each.
    """
    dataset = as_inputs(model, inputs)
    task, outputs, chances = tasks.task_of(model), [], []
    stream = batches(dataset, batch_size, device=model.device)
    forward = automatic.for_calls(_outputs, model, len(stream))
    with no_grad(), progress_bar("predicting", len(dataset), verbose) as bar:
        for x, _ in stream:
            output, squashed = forward(task, *as_tuple(x))
            outputs.append(output.array)
            if task != "regression":
                chances.append(tasks.class_probabilities(task, output, squashed))
            if bar is not None:
                bar.update(len(output))
    backend, paths = output.backend, getattr(dataset, "paths", None)
    raw = backend.download(backend.xp.concatenate(outputs))
    table = backend.download(backend.xp.concatenate(chances)) if chances else None
    tasks.refuse_nan(raw if table is None else table, paths)
    classes = () if table is None else tasks.known_classes(model, output) or range(table.shape[-1])
    return Prediction(raw, table, list(classes), paths)


def _outputs(model: Module, task: str | None, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    """Outputs that may be logits are squashed here too, where that can be part of a replay."""
    output = tasks.run_model(model, *inputs)
    if task == "regression" or output.probabilities:
        return output, None
    return output, Tensor.wrap(tasks.squashed(task, output).array, output.device)


def as_inputs(model: Module, inputs: Any) -> Dataset:
    """Anything that `predict` takes, once it is known to be like what the model was trained on."""
    count, given = input_count(model), [inputs]
    if isinstance(inputs, Dataset):
        given = list(inputs.inputs)
    elif count > 1:
        given = split_inputs(model, inputs)
    shapes = cycle(per_input(model.input_shape))
    parts = [_as_dataset(model, item, shape) for item, shape in zip(given, shapes)]
    dataset = Zipped(parts, np.zeros(len(parts[0]), int)) if len(parts) > 1 else parts[0]
    if not len(dataset):
        raise ValueError("there are no inputs")
    check_input_count(model, len(parts))
    for item, (expected, part) in zip(given, scales.expected_by(model).by_input(dataset)):
        scales.check_scale(model, expected, part)
        if isinstance(item, Dataset) and item.preprocessing and model.classes:
            scales.check_size(expected, part)  # a bare array has the size that its maker chose
    return dataset


def _as_dataset(model: Module, inputs: Any, shape: Shape | None) -> Dataset:
    if isinstance(inputs, Dataset):
        return inputs
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    if items and all(isinstance(item, str | os.PathLike | Image.Image) for item in items):
        return _pictures(model, items)
    if isinstance(inputs, tuple) and len(inputs) == 2 and np.ndim(inputs[0]) > np.ndim(inputs[1]):
        inputs = inputs[0]  # an (x, y) pair
    x, made = np.asarray(inputs, np.float32), getattr(inputs, "preprocessing", None)  # a batch's
    x = x[None] if x.shape == shape else np.atleast_1d(x)
    samples = ArrayDataset(x.view(), np.zeros(len(x), int))  # the view alone becomes read-only
    return as_dataset(samples, preprocessing=made)


def _pictures(model: Module, items: Any) -> Dataset:
    if model.preprocessing is None:
        raise ValueError(
            "this model does not know how to prepare a picture: train it with fit on an "
            "image_folder, save it with like=dataset, set model.preprocessing to a "
            "data.Preprocessing, or pass arrays"
        )
    sources: list[Any] = []
    for item in items:
        is_folder = not isinstance(item, Image.Image) and Path(item).expanduser().is_dir()
        sources += image_files(item) if is_folder else [item]
    labels = np.zeros(len(sources), int)
    if any(isinstance(source, Image.Image) for source in sources):
        pixels = ArrayDataset(np.stack([model.preprocessing(item) for item in sources]), labels)
        return as_dataset(pixels, preprocessing=model.preprocessing)
    return ImageDataset(sources, labels, model.preprocessing, memory=0)  # each is read only once
