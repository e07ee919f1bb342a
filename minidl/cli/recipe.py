"""What `minidl train` does: choose a network and settings that suit the data, and fit it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minidl import data, models, nn, scales
from minidl.cli import sources
from minidl.data.batching import check_readable
from minidl.data.transforms import RandomResizedCrop
from minidl.models.registry import READY_MADE, pretrained_names
from minidl.optim import Adam
from minidl.runtime import randomness
from minidl.training.callbacks import Callback
from minidl.training.evaluation import Evaluation, evaluate
from minidl.training.history import History
from minidl.training.loop import fit
from minidl.training.prediction import predict
from minidl.training.schedules import cosine
from minidl_kernels import Pair

FOR_PHOTOS, FROM_SCRATCH = models.resnet18.__name__, models.small_cnn.__name__  # the defaults
TINY = 64  # pictures up to this side are not treated as photos
STEPS = 2000  # about this many, in 10 to 30 epochs


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the recipe."""

    model: str | None = None
    pretrained: bool | None = None
    size: Pair | None = None
    epochs: int | None = None
    batch_size: int = 32
    lr: float | None = None
    validation: float = 0.2
    label: str | int | None = None
    order: str = "C"
    seed: int = 0
    device: str = "cpu"


class Recipe:
    """Making one reads the labels and builds the network, so most mistakes show at once."""

    model: nn.Module
    network: Any  # a pretrained one, with its `backbone` and `head`

    def __init__(self, source: Path, options: Options) -> None:
        randomness.seed(options.seed)
        self.options = options
        self.dataset = self._from_folder(source) if source.is_dir() else self._from_table(source)
        self.train, self.validation = data.split(
            self.dataset, options.validation, seed=options.seed
        )
        steps = math.ceil(len(self.train) / options.batch_size)
        self.epochs = options.epochs or min(max(STEPS // steps, 10), 30)
        # `fit` may see only the head, but it is the whole model that will be given pictures.
        models.set_preprocessing(self.model, self.dataset.preprocessing)
        self.model.task, self.model.classes = "classification", self.dataset.classes
        _, self.model.input_range, self.model.input_shape = scales.expected_after(self.dataset)
        self.model.to(options.device)

    def counts(self) -> list[tuple[object, int, int]]:
        """Each class, with its numbers of training and validation images."""
        names = self.dataset.classes or range(_outputs(self.dataset))
        parts = (self.train, self.validation)
        rows = zip(names, *(np.bincount(p.labels, minlength=len(names)).tolist() for p in parts))
        return [(name, train, held_out) for name, train, held_out in rows if train + held_out]

    def fit(self, callback: Callback) -> tuple[History, Evaluation]:
        options, model, train, validation = self.options, self.model, self.train, self.validation
        if self.pretrained:  # a frozen backbone would give the same features in every epoch
            train, validation = self._features(train), self._features(validation)
            model = self.network.head
        lr = options.lr or (1e-2 if self.pretrained else 2e-3)
        history = fit(
            model,
            train,
            optimizer=Adam(model.parameters(), lr),
            schedule=cosine(lr, self.epochs),
            epochs=self.epochs,
            batch_size=options.batch_size,
            validation=validation,
            callbacks=[callback],
            verbose=True,
        )
        return history, evaluate(model, validation, batch_size=options.batch_size)

    def _features(self, dataset: data.Dataset) -> data.Dataset:
        features = predict(self.network.backbone, dataset, batch_size=16, verbose=True).outputs
        return data.ArrayDataset(features, dataset.labels, dataset.classes)

    def _from_table(self, path: Path) -> data.Dataset:
        table = sources.read_table(path, self.options.size, self.options.order, self.options.label)
        self._choose(photos=False)
        self._build(_outputs(table), table.shape)
        if not self.pretrained:  # this layer takes the table's range to 0..1, as ResNet's own does
            layers = self.model if isinstance(self.model, nn.Sequential) else [self.model]
            zeros = [0] * table.shape[2]
            self.model = nn.Sequential(models.Normalize(zeros, [1]), *layers)
        return table

    def _from_folder(self, path: Path) -> data.Dataset:
        files = data.image_folder(path, 1, memory=0)
        check_readable(files)  # before a download, or a pass through a backbone
        outputs, usual = _outputs(files), sources.typical_size(files)
        photos = max(usual) > TINY
        self._choose(photos)
        side = READY_MADE[self.name].photo_size
        size = self.options.size or ((side, side) if photos or self.pretrained else usual)
        self._build(outputs, (*size, 3))
        preprocessing = self.model.preprocessing or data.Preprocessing(size)
        # No flips: left and right may be just what tells the classes apart.
        crops = RandomResizedCrop(size, scale=(0.5, 1)) if photos and not self.pretrained else None
        memory = 0 if self.pretrained else data.folder.MEMORY
        names = np.array(files.classes)[files.labels]
        return data.ImageDataset(files.paths, names, preprocessing, augment=crops, memory=memory)

    def _choose(self, photos: bool) -> None:
        name, pretrained = self.options.model, self.options.pretrained
        if pretrained is None:
            pretrained = photos and READY_MADE[name or FOR_PHOTOS].has_pretrained_weights
        self.name, self.pretrained = (
            name or (FOR_PHOTOS if pretrained else FROM_SCRATCH),
            pretrained,
        )
        if pretrained and self.name not in (offered := pretrained_names()):
            raise ValueError(f"only {', '.join(offered)} have pretrained weights, not {self.name}")

    def _build(self, outputs: int, shape: tuple[int, ...]) -> None:
        build = READY_MADE[self.name].build
        if not self.pretrained:
            self.model = build(outputs, input_shape=shape)
            return
        try:
            self.model = self.network = build(outputs, pretrained=True, input_shape=shape)
        except OSError as error:
            raise OSError(f"{error}, or train without it: --from-scratch") from None
        self.network.replace_head(outputs).backbone.freeze()


def _outputs(dataset: data.Dataset) -> int:
    """How many the network needs, once it is clear that there is something to learn."""
    present = len(np.unique(dataset.labels))
    if present < 2:
        name = dataset.classes[0] if dataset.classes else dataset.labels[0]
        raise ValueError(f"training needs at least 2 classes, and there is only '{name}'")
    if present == len(dataset):
        raise ValueError("every image has a class of its own: a class needs at least 2 images")
    return len(dataset.classes) if dataset.classes else int(dataset.labels.max()) + 1
