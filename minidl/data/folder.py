"""A dataset of picture files, in one folder per class."""

import hashlib
import math
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidl.data import pixels as px
from minidl.data.dataset import Dataset
from minidl.data.images import decode, image_files, verify
from minidl.data.names import check_class_folders
from minidl.data.pixels import Array, Size
from minidl.data.preprocessing import Preprocessing
from minidl.data.transforms import Normalize, Resize, Step, as_steps
from minidl.files import FilePath

MEMORY = 2**30


def image_folder(
    path: FilePath,
    size: Size | Preprocessing,
    *,
    mode: str = "RGB",
    resample: str = "bilinear",
    crop: float | None = None,
    transform: Step | Sequence[Step] | None = None,
    augment: Step | Sequence[Step] | None = None,
    memory: int = MEMORY,
) -> "ImageDataset":
    """The pictures under `path`, each labelled with the name of the top folder that it is in.

    A picture is resized to `size`, augmented (in training only), then transformed. With `crop` it
    keeps its aspect ratio: see `transforms.Resize`. Give a model's `preprocessing` as `size` to
    prepare pictures its way. Up to `memory` bytes of decoded pictures are kept; the others are
    decoded each time.
    """
    if not isinstance(size, Preprocessing):
        size = Preprocessing(size, mode, resample, transform, crop=crop)
    elif (mode, resample, crop, transform) != ("RGB", "bilinear", None, None):
        raise ValueError("a Preprocessing has its own mode, resample, crop and transform")
    root = Path(path).expanduser().absolute()
    files = image_files(root)
    # macOS and Linux spell accented names with different code points.
    names = [unicodedata.normalize("NFC", file.parts[len(root.parts)]) for file in files]
    check_class_folders(root, {file.parts[len(root.parts) : -1] for file in files})
    if loose := [file for file in files if file.parent == root]:
        raise ValueError(
            f"{len(loose)} picture(s), such as {loose[0]}, have no class: "
            "put each in a subfolder named after its class"
        )
    return ImageDataset(files, names, size, augment=augment, memory=memory)


class ImageDataset(Dataset):
    """Picture files and their labels, decoded when first needed."""

    preprocessing: Preprocessing

    def __init__(
        self,
        paths: Sequence[FilePath],
        labels: ArrayLike,
        preprocessing: Preprocessing,
        *,
        augment: Step | Sequence[Step] | None = None,
        memory: int = MEMORY,
    ) -> None:
        super().__init__(preprocessing.shape, labels)
        if len(paths) != len(self):
            raise ValueError(f"{len(paths)} paths do not go with {len(self)} labels")
        self.paths = [Path(path) for path in paths]
        self.preprocessing, self.augment = preprocessing, as_steps(augment)
        if any(isinstance(step, Normalize) for step in self.augment):
            raise ValueError(
                "Normalize goes in transform alone, which training and prediction both apply"
            )
        self.augmented = bool(self.augment)
        self.resize = preprocessing.resize
        self.cache = Cache(memory)  # shared with every subset

    def read(self, index: int, out: Array, rng: np.random.Generator | None = None) -> None:
        resize, steps = self._steps(augment=rng is not None)
        pixels = self.cache.load(self.paths[index], resize, self.preprocessing.mode)
        for step in steps:
            pixels = px.check_pixels(step(pixels, rng))
        self.preprocessing.finish(pixels, out)

    def _steps(self, augment: bool) -> tuple[Resize, tuple[Any, ...]]:
        steps = self.augment if augment and self.augmented else ()
        if steps and isinstance(steps[0], Resize):  # resizing twice would only lose detail
            return steps[0], steps[1:]
        return self.resize, steps

    def _read_error(self, index: int) -> str | None:
        try:
            self.cache.check(self.paths[index], self._steps(True)[0], self.preprocessing.mode)
        except ValueError as error:
            return str(error)
        except OSError as error:
            return f"cannot read {self.paths[index]}: {error.strerror}"
        return None

    def _fingerprint(self, index: int) -> bytes:
        with self.paths[index].expanduser().open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def _take(self, positions: Array) -> Dataset:
        labels = self.labels[positions]
        labels.flags.writeable = False
        return self._replace(paths=[self.paths[i] for i in positions], labels=labels)


class Cache:
    """Decoded pictures, kept until the budget is spent.

    Nothing is evicted: an epoch visits each picture once, so eviction would drop every one before
    its next use. There is no lock, which a fork could inherit while held.
    """

    def __init__(self, budget: int) -> None:
        self.budget = self.free = budget
        self.pictures: dict[tuple[Path, Resize], Array] = {}
        self.decodable: set[Path] = set()  # files that have been decoded, kept or not

    def load(self, path: Path, resize: Resize, mode: str) -> Array:
        pixels = self.pictures.get((path, resize))
        if pixels is None:
            pixels = decode(path, mode, resize)
            pixels.flags.writeable = False
            self.decodable.add(path)
            cost = pixels.nbytes
            if cost <= self.free:
                self.free -= cost
                self.pictures[path, resize] = pixels
        return pixels

    def check(self, path: Path, resize: Resize, mode: str) -> None:
        """Raise what `load` would. While there is room the picture is kept, so no work is lost."""
        if path not in self.decodable:
            if self.free >= math.prod(px.check_size(resize.size)) * px.CHANNELS[mode]:
                self.load(path, resize, mode)
            else:
                verify(path)
                self.decodable.add(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.budget,)  # a worker process is sent the paths, not the pixels
