"""Real batches for the benchmark, from the tutorials' data sets under MINIDL_DATA."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.networks import Array, Shape

FOLDERS = {
    "horses": "horses-or-humans/horse-or-human",
    "cards": "playing-cards",
    "flowers": "flowers/flower_photos",
}


def folder(name: str) -> Path:
    return Path(os.environ["MINIDL_DATA"], FOLDERS[name])


def photos(name: str, shape: Shape, count: int) -> tuple[Array, Any]:
    paths = sorted(folder(name).glob("*/*"))
    classes = sorted({path.parent for path in paths})
    chosen = [paths[i] for i in np.random.default_rng(0).permutation(len(paths))[:count]]

    def load(path: Path) -> Any:
        with Image.open(path) as image:
            image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[shape[2]])
            return np.asarray(image.resize(shape[1::-1], Image.Resampling.NEAREST)).reshape(shape)

    with ThreadPoolExecutor() as pool:
        x = np.array(list(pool.map(load, chosen)))
    return x / np.float32(255), np.array([classes.index(path.parent) for path in chosen])


def faces() -> tuple[Array, Any]:
    from scipy.io import loadmat

    columns = loadmat(Path(os.environ["MINIDL_DATA"], "olivetti/olivettifaces.mat"))["faces"]
    images = columns.T.reshape(400, 64, 64).transpose(0, 2, 1)
    x = np.array([Image.fromarray(image).resize((28, 28)) for image in images])
    order = np.random.default_rng(0).permutation(400)
    return x[order, ..., None] / np.float32(242), order // 10


@cache
def fashion() -> tuple[Array, Any]:
    def read(kind: str, offset: int) -> Any:
        root = Path("/usr/share/datasets/fashion-mnist")
        files = [
            gzip.decompress((root / f"{p}-{kind}-ubyte.gz").read_bytes()) for p in ("train", "t10k")
        ]
        return np.concatenate([np.frombuffer(file, np.uint8, offset=offset) for file in files])

    x, y = read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8)
    return x[y < 3] / np.float32(255), np.eye(3, dtype=np.float32)[y[y < 3]]


def examples(network: str, shape: Shape, count: int) -> tuple[Array, Any]:
    """`count` shuffled examples for a network, repeated if the data set has fewer."""
    if network in ("faces", "fashion"):
        x, y = faces() if network == "faces" else fashion()
    else:
        x, y = photos(network if network in FOLDERS else "flowers", shape, count)
    rows = np.arange(count) % len(x)
    return x[rows], y[rows]


def batches(network: str, shape: Shape, size: int) -> list[tuple[Array, Any]]:
    """Two to eight different batches. Fashion trains on one full batch, as its tutorial does."""
    count = 1 if size > 10_000 else min(max(64 // size, 2), 8)
    x, y = examples(network, shape, count * size)
    return list(zip(np.split(x, count), np.split(y, count)))
