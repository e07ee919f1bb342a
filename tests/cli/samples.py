"""Data to give to the commands."""

import numpy as np
from PIL import Image


def striped(number, index, size=(8, 8)):
    """Noise with a bright row, whose place gives the class. A transposed image has none."""
    pixels = np.random.default_rng([number, index]).integers(0, 80, size, np.uint8)
    pixels[2 * number + 1] = 255
    return pixels


def make_folder(root, classes=("cat", "dog"), count=10, size=(8, 8)):
    for number, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(striped(number, index, size)).save(root / name / f"{index}.png")


def make_table(path, labels=(0, 1), size=(8, 8), order="C", scale=lambda pixels: pixels):
    rows = [["label", *(f"p{i}" for i in range(size[0] * size[1]))]]
    for index in range(10):
        for number, label in enumerate(labels):
            rows.append([label, *scale(striped(number, index, size).ravel(order))])
    path.write_text("\n".join(",".join(map(str, row)) for row in rows))


def assert_refused(result, message):
    status, out, err = result
    assert status != 0
    assert message in err
    assert err.count("\n") == 1
    assert "epoch" not in out
