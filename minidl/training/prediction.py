"""Apply a model to new inputs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from minidl.data import ArrayDataset, Dataset, ImageDataset, batches, image_files
from minidl.nn import Module
from minidl.ops.activations import sigmoid, softmax
from minidl.tensor import Tensor
from minidl.training.progress import progress_bar
from minidl.training.replaying import forward_pass
from minidl.training.task import check_scale, known_classes, last_function, width
from minidl_kernels import Array


@dataclass(frozen=True, eq=False)
class Prediction:
    """One row for each input."""

    outputs: Array  # as the last layer gave them, which is all that a regression needs
    probabilities: Array  # one column for each class
    classes: list[Any]
    paths: list[Path] | None  # if the inputs were files

    @property
    def labels(self) -> Array:
        """The number of the likeliest class, as a dataset's labels are numbers."""
        return self.probabilities.argmax(-1)  # type: ignore[no-any-return]

    @property
    def names(self) -> list[Any]:
        """The name of the likeliest class."""
        return np.array(self.classes, object)[self.labels].tolist()  # type: ignore[no-any-return]


def predict(
    model: Module, inputs: Any, *, batch_size: int = 32, verbose: bool = False
) -> Prediction:
    """Files, folders and Pillow images are preprocessed as in training.

    Arrays and datasets are taken as ready. A single input gives one row. `verbose` shows a bar.
    """
    dataset = as_inputs(model, inputs)
    if not len(dataset):
        raise ValueError("there are no inputs to predict from")
    check_scale(model, model.preprocessing, dataset)
    outputs, probabilities, stream = [], [], batches(dataset, batch_size, device=model.device)
    forward = forward_pass(model, len(stream))
    with model.evaluating(), progress_bar("predicting", len(dataset), verbose) as bar:
        for x, _ in stream:
            output = forward(x)
            outputs.append(output.array)
            probabilities.append(class_probabilities(output))
            if bar is not None:
                bar.update(len(x))
    backend = output.backend
    raw, table = (backend.download(backend.xp.concatenate(p)) for p in (outputs, probabilities))
    classes = known_classes(model, output) or range(table.shape[-1])
    return Prediction(raw, table, list(classes), getattr(dataset, "paths", None))


def class_probabilities(output: Tensor) -> Array:
    if width(output) > 1:
        return (output if last_function(output) else softmax(output)).array
    second = (output if last_function(output) else sigmoid(output)).array
    second = second[:, None] if output.ndim == 1 else second
    return output.backend.xp.concatenate([1 - second, second], -1)  # type: ignore[no-any-return]


def as_inputs(model: Module, inputs: Any) -> Dataset:
    if isinstance(inputs, Dataset):
        return inputs
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    if items and all(isinstance(item, str | os.PathLike | Image.Image) for item in items):
        return _pictures(model, items)
    if isinstance(inputs, tuple) and len(inputs) == 2 and np.ndim(inputs[0]) > np.ndim(inputs[1]):
        inputs = inputs[0]  # an (x, y) pair
    x = np.asarray(inputs, np.float32)
    x = x[None] if x.shape == model.input_shape else np.atleast_1d(x)
    return ArrayDataset(x.view(), np.zeros(len(x), int))  # the view alone becomes read-only


def _pictures(model: Module, items: Any) -> Dataset:
    if model.preprocessing is None:
        raise ValueError(
            "this model does not know how to prepare a picture: train it with fit on an "
            "image_folder, save it with like=dataset, or pass arrays"
        )
    sources: list[Any] = []
    for item in items:
        is_folder = not isinstance(item, Image.Image) and Path(item).expanduser().is_dir()
        sources += image_files(item) if is_folder else [item]
    labels = np.zeros(len(sources), int)
    if any(isinstance(source, Image.Image) for source in sources):
        return ArrayDataset(np.stack([model.preprocessing(source) for source in sources]), labels)
    return ImageDataset(sources, labels, model.preprocessing, memory=0)  # each is read only once
