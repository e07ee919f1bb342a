"""A damaged file gives a usable result or a one-line error that names it, and nothing else."""

import csv
import gzip
import io
import os
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from minidl import data

fuzz = settings(derandomize=True, deadline=None, max_examples=int(os.environ.get("FUZZ", 150)))
IDX = struct.pack(">4I", 0x803, 2, 2, 3) + bytes(12)
CELLS = [
    "",
    "0",
    "1",
    "2",
    "0.5",
    "1,5",
    "1e99",
    "NA",
    "label",
    "id",
    "X",
    "p1",
    "p2",
    "²",
    '"',
    "a",
]


def picture(kind):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


@st.composite
def damaged(draw, originals):
    content = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        content[start : start + draw(st.sampled_from([0, 1, 2, 999]))] = draw(st.binary(max_size=2))
    return bytes(content)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "sample"


def attempt(reader, path, content):
    path.write_bytes(content)
    try:
        return reader(path)
    except ValueError as error:
        assert str(error).startswith(f"cannot read {path}: ") and "\n" not in str(error)


@fuzz
@given(damaged([IDX, gzip.compress(IDX, mtime=0)]))
def test_idx(path, content):
    array = attempt(data.read_idx, path, content)
    if array is not None:
        raw = gzip.decompress(content) if content[0] else content
        assert len(raw) == 4 + 4 * array.ndim + array.nbytes


@pytest.mark.filterwarnings("ignore")
@fuzz
@given(damaged([picture(kind) for kind in ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF")]))
def test_images(path, content):
    image = attempt(data.Preprocessing(4), path, content)
    assert image is None or 0 <= image.min() <= image.max() <= 1


@fuzz
@given(
    damaged([b'"",p1,p2,p3,p4,label\n"1",0.5,1,2,3,"a"\n"2",4,5,6,7,"b"\n', b"3;0,5;7\n1;2;9\n"])
    | st.lists(st.lists(st.sampled_from(CELLS), max_size=6).map(",".join), max_size=4).map(
        lambda rows: "\n".join(rows).encode()
    )
)
def test_csv(path, content):
    table = attempt(data.read_csv, path, content)
    assert table is None or (table.x.size and np.isfinite(table.x).all())


@fuzz
@given(
    st.lists(st.lists(st.floats(-1e3, 1e3, width=32), min_size=4, max_size=4), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.integers(0, 4),
    st.sampled_from(["cat", "a, b", "a;b", '5" nail', "猫"]),
)
def test_csv_reads_back_what_the_csv_module_writes(path, rows, separator, quoting, column, name):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        for label, row in [("label", ["p1", "p2", "p3", "p4"]), *((name, row) for row in rows)]:
            writer.writerow([*row[:column], label, *row[column:]])
    table = data.read_csv(path)
    assert table.x.tolist() == rows and table.classes == [name]
