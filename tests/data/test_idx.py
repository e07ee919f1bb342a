import gzip
import struct

import numpy as np
import pytest

from minidl import data
from minidl.data import catalog
from tests.conftest import require

IMAGES = struct.pack(">4I", 0x803, 2, 2, 3) + bytes(range(244, 256))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_images_and_labels(tmp_path, pack):
    (tmp_path / "x").write_bytes(pack(IMAGES))
    (tmp_path / "y").write_bytes(pack(struct.pack(">2I2h", 0xB01, 2, 300, 7)))
    assert np.array_equal(data.read_idx(tmp_path / "x"), np.arange(244, 256).reshape(2, 2, 3))
    dataset = data.read_idx(tmp_path / "x", tmp_path / "y")
    assert dataset.shape == (2, 3, 1) and dataset.labels.tolist() == [300, 7]
    assert dataset[1][0].max() == 255
    with pytest.raises(ValueError, match="does not go with"):
        data.read_idx(tmp_path / "y", tmp_path / "x")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short"),
        (IMAGES[:-1], "cut short"),
        (gzip.compress(IMAGES, mtime=0)[:-3], "cut short"),
        (gzip.compress(IMAGES, mtime=0)[:-8] + bytes(8), "CRC"),
        (IMAGES + b"\0", "more values"),
        (b"label,pixel1", "not an IDX file"),
        (struct.pack(">3I", 0x802, 2**32 - 1, 2**32 - 1), "over the limit"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    (tmp_path / "bad.idx").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.idx: .*{message}"):
        data.read_idx(tmp_path / "bad.idx")


def test_fashion_mnist_has_a_thousand_test_images_a_class():
    require((catalog.SYSTEM_DATA / "fashion-mnist").exists(), "Debian's dataset-fashion-mnist")
    folder = data.fetch("fashion")
    test = data.read_idx(folder / "t10k-images-idx3-ubyte.gz", folder / "t10k-labels-idx1-ubyte.gz")
    assert test.shape == (28, 28, 1) and np.bincount(test.labels).tolist() == [1000] * 10
