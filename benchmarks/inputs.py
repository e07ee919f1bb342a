"""Real batches for the benchmark, from the tutorials' data sets."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.networks import Array, Shape
from minidl import data

SUBFOLDERS = {"horses": "horse-or-human", "cards": "", "flowers": "flower_photos"}
CAMERA = 4032, 3024  # a phone's 12 megapixels


def folder(name: str) -> Path:
    return data.fetch(name) / SUBFOLDERS[name]


def faces() -> tuple[Array, Any]:
    from scipy.io import loadmat

    columns = loadmat(data.fetch("faces") / "olivettifaces.mat")["faces"]
    images = columns.T.reshape(400, 64, 64, 1).transpose(0, 2, 1, 3) / np.float32(242)
    resize = data.transforms.Resize(28)
    return np.array([resize(image) for image in images]), np.arange(400) // 10


def fashion() -> tuple[Array, Any]:
    def read(kind: str) -> Any:
        files = [data.fetch("fashion") / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k")]
        return np.concatenate([data.read_idx(file) for file in files])

    x, y = read("images-idx3").reshape(-1, 784), read("labels-idx1")
    return x[y < 3] / np.float32(255), np.eye(3, dtype=np.float32)[y[y < 3]]


def examples(network: str, shape: Shape, count: int) -> tuple[Array, Any]:
    """`count` shuffled examples for a network, repeated if the data set has fewer."""
    if network in ("faces", "fashion"):
        dataset = data.as_dataset(faces() if network == "faces" else fashion())
    else:
        mode = {1: "L", 3: "RGB", 4: "RGBA"}[shape[2]]
        photos = folder(network if network in SUBFOLDERS else "flowers")
        dataset = data.image_folder(photos, shape[:2], mode=mode)
    order = np.random.default_rng(0).permutation(len(dataset))
    x, y = dataset.subset(np.resize(order, count)).arrays()
    return np.array(x), np.array(y)


def batches(network: str, shape: Shape, size: int) -> list[tuple[Array, Any]]:
    """Two to eight different batches. Fashion trains on one full batch, as its tutorial does."""
    count = 1 if size > 10_000 else min(max(64 // size, 2), 8)
    x, y = examples(network, shape, count * size)
    return list(zip(np.split(x, count), np.split(y, count)))


def write_large_photos(root: Path, count: int = 64) -> list[Path]:
    """JPEGs of a camera's size, in two classes. Each is a mosaic of flower photos, unscaled.

    Enlarging one photo would leave no detail, and a file that decodes far faster than a camera's.
    """
    rng, (width, height) = np.random.default_rng(0), (310, 213)
    photos = [Image.open(path).convert("RGB") for path in data.image_files(folder("flowers"))[::3]]
    large = [photo for photo in photos if photo.width >= width and photo.height >= height]
    tiles = [photo.crop((0, 0, width, height)) for photo in large]
    files = [root / f"class {n % 2}" / f"{n}.jpg" for n in range(count)]
    for file in files:
        mosaic = Image.new("RGB", CAMERA)
        for left, top in product(range(0, CAMERA[0], width), range(0, CAMERA[1], height)):
            mosaic.paste(tiles[rng.integers(len(tiles))], (left, top))
        file.parent.mkdir(exist_ok=True)
        mosaic.save(file, quality=90)
    return files
