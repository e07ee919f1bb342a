"""Pixel tables in CSV: one image a row."""

import contextlib
import csv
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from minidl.data.dataset import ArrayDataset
from minidl.data.names import check_spelling
from minidl.data.pixels import Array, check_choice
from minidl.data.table_layout import Layout, Line, find_layout, number, split_line
from minidl.files import FilePath

MAX_LINE = 2**23  # characters
HEAD = 30  # lines from which the layout is worked out
CHUNK = 2**18  # cells parsed at once
LARGEST = float(np.finfo(np.float32).max)
BLANK = re.compile(r'[\s,;|"]*|\s*```\w*\s*')
SUMMARY = re.compile(r"((grand |sub)?totals?|sums?|average|avg|mean|median):?", re.IGNORECASE)
MISSING = re.compile(r"|-+|\?|n/?a|nan|null|<na>|[+-]?inf(inity)?|#n/a|#.*[!?]", re.IGNORECASE)


def read_csv(
    path: FilePath,
    *,
    shape: Sequence[int] | None = None,
    order: str = "C",
    label: str | int | None = None,
    header: bool | None = None,
) -> ArrayDataset:
    """A table with a label and an image's pixels on each row. Values stay as written.

    Rows are reshaped to `shape`; `order="F"` is for pixels listed column by column, as R does.
    `label` (a column's name or position) and `header` settle what the file leaves open.
    """
    check_choice("order", order, ("C", "F"))
    if shape is not None and not (np.ndim(shape) == 1 and len(shape) and min(shape) > 0):
        raise ValueError(f"shape must be positive sizes, such as (28, 28, 1), not {shape!r}")
    with Path(path).expanduser().open(encoding="utf-8-sig") as file:
        try:
            x, y = _read(_lines(file), label, header, math.prod(shape) if shape else None)
        except UnicodeDecodeError:
            raise ValueError(f"cannot read {path}: save it as CSV in UTF-8") from None
        except (ValueError, csv.Error) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
    if shape and order == "F":
        x = x.reshape(len(x), *shape[::-1]).transpose(0, *range(len(shape), 0, -1))
    return ArrayDataset(x.reshape(len(x), *shape or (-1,)), y)


def _lines(file: TextIO) -> Iterator[Line]:
    for row, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(text) > MAX_LINE:
            raise ValueError(f"row {row} is over the limit of {MAX_LINE:,} characters")
        if "\0" in text:
            raise ValueError(f"row {row} holds a NUL character: save it as CSV in UTF-8")
        if not BLANK.fullmatch(text):
            yield row, text


def _read(
    lines: Iterator[Line], label: str | int | None, header: bool | None, size: int | None
) -> tuple[Array, Array]:
    head = list(itertools.islice(lines, HEAD))
    layout = find_layout(head, label, header, size)
    if size not in (None, len(layout.pixels)):
        raise ValueError(f"it has {len(layout.pixels)} pixels beside the label; shape needs {size}")
    lines = itertools.chain(head[layout.skip :], lines)
    blocks, rows, cells = [], [], []
    while chunk := list(itertools.islice(lines, 1 + CHUNK // len(layout.names))):
        for row, text in chunk:
            if text.count('"') % 2:
                raise ValueError(f"row {row} ends inside quotes: cut short, or a break in a cell")
        block, labels = _parse_quickly(chunk, layout) or _parse_by_cell(chunk, layout)
        blocks.append(block)
        rows += [row for row, _ in chunk]
        cells += labels
    x, y = np.concatenate(blocks), _labels(cells, rows, layout)
    _check_totals(x, cells, rows, layout)
    _check_outliers(x, rows, layout)
    if layout.guessed and y.dtype != object:
        _check_guess(y, x)
    return x, y


def _parse_quickly(chunk: list[Line], layout: Layout) -> tuple[Array, list[str]] | None:
    """NumPy's parser, which takes regular rows only. It is quickest on whole numbers."""
    labels: list[str] = []

    def keep(cell: str) -> int:
        labels.append(cell)
        return 0

    unused = {*range(len(layout.names))} - {*layout.pixels}
    converters: Any = dict.fromkeys(unused, bool) | {layout.label: keep}
    texts = [text.rstrip(f"{layout.separator} \n") for _, text in chunk]
    for dtype in (np.float32,) if "." in texts[0] else (np.int64, np.float32):
        labels.clear()
        with contextlib.suppress(ValueError):
            table = np.loadtxt(
                texts, dtype, None, layout.separator, converters, quotechar='"', ndmin=2
            ).astype(np.float32)
            regular = table.shape == (len(chunk), len(layout.names)) and '"' not in "".join(labels)
            if regular and np.isfinite(table).all():
                return table.take(layout.pixels, axis=1), labels
    return None


def _parse_by_cell(chunk: list[Line], layout: Layout) -> tuple[Array, list[str]]:
    """Slower, but it reads decimal commas and can say where a fault is."""
    width, labels = len(layout.names), []
    block = np.empty((len(chunk), len(layout.pixels)), np.float32)
    for index, (row, text) in enumerate(chunk):
        cells = split_line(text, layout.separator)
        if len(cells) > width:
            raise ValueError(f"row {row} has {len(cells)} cells, but the table has {width} columns")
        cells += [""] * (width - len(cells))
        values = [number(cells[column], layout.separator) for column in layout.pixels]
        for column, value in zip(layout.pixels, values):
            if value is None or not abs(value) <= LARGEST:
                raise _bad_cell(layout.where(row, column), cells[column], "a finite number")
        block[index] = values
        labels.append(cells[layout.label])
    return block, labels


def _labels(cells: list[str], rows: list[int], layout: Layout) -> Array:
    """Numbers if all of them are, and otherwise class names."""
    cells = [unicodedata.normalize("NFC", cell.strip()) for cell in cells]
    counts = Counter(cells)
    values = {cell: number(cell, layout.separator) for cell in counts}
    numeric = sum(count for cell, count in counts.items() if values[cell] is not None)
    for cell, value in values.items():
        # Classes such as 0..9 and A..Z may mix, but a lone word among numbers is a slip.
        slip = value is None and counts[cell] == 1 and len(cell) > 1 and 2 * numeric > len(cells)
        if slip or MISSING.fullmatch(cell) or not abs(value or 0) < 2**53:
            raise _bad_cell(layout.where(rows[cells.index(cell)], layout.label), cell, "a label")
    if numeric < len(cells):
        check_spelling(list(counts))
        return np.array(cells, object)
    y = np.array([values[cell] for cell in cells])
    return y.astype(np.int64) if (y % 1 == 0).all() else y


def _check_totals(x: Array, labels: list[str], rows: list[int], layout: Layout) -> None:
    """A spreadsheet's summary row would pass for one more picture, in a class of its own."""
    for index in {0, 1, *range(len(x))[-3:]} if len(x) > 3 else ():
        label = labels[index]
        if labels.count(label) > 1:
            continue
        sums = x[index].any() and np.allclose(2 * x[index], x.sum(0, np.float64), rtol=1e-4, atol=0)
        if sums or SUMMARY.fullmatch(label.strip()):
            cell = f"{layout.where(rows[index], layout.label)} is {label!r:.40}"
            raise ValueError(f"{cell}, in a row that sums up the others: remove the row")


def _check_outliers(x: Array, rows: list[int], layout: Layout) -> None:
    """Two cells run together, as in 255255, would make every other pixel black once scaled."""
    peaks = np.maximum(x.max(1), -x.min(1))
    ranked = np.sort(peaks)[::-1].tolist()
    # Pixels of 8 bits or in 0..1 have a ceiling. Other measurements may have a long tail.
    middle = ranked[len(x) // 2]
    bounded = middle <= 1 or (middle <= 255 and not (x[:HEAD] % 1).any())
    most, jump = (max(3, len(x) // 10), 4) if bounded else (3, 20)
    for odd in range(min(most, (len(x) - 1) // 2), 0, -1):  # how many rows
        least, usual = ranked[odd - 1], ranked[odd]
        full_scale = usual == ranked[odd + 1] == 255
        gap = least > jump * usual > 0 and least > (255 if usual > 1 else 1)  # the rest may be dark
        if (len(x) - odd) * x.shape[1] >= 32 and (gap or (full_scale and least > usual)):
            index = int(np.argmax(peaks >= least))
            pixel = int(np.argmax(abs(x[index])))
            raise ValueError(
                f"{layout.where(rows[index], layout.pixels[pixel])} is {x[index, pixel]:g}, but "
                f"the other pictures go only to {usual:g}: correct it, or remove the row"
            )


def _check_guess(first: Array, x: Array) -> None:
    """With no name to go by, the first column is the label only if the table looks that way."""

    def like_classes(column: Array) -> bool:
        commonest = np.unique(column, return_counts=True)[1].max()
        repeats = commonest > 1 or len(column) <= 10  # row numbers never do
        return bool((column % 1 == 0).all() and repeats and commonest < 0.9 * len(column))

    last, columns = x[:, -1], x.shape[1] + 1
    if like_classes(first):
        doubt = like_classes(last) and 2 * last.max() < first.max()
    else:
        doubt = like_classes(last) or len(first) > 10
    if doubt or (columns >= 64 and math.isqrt(columns) ** 2 == columns):
        raise ValueError(
            "cannot tell which column holds the labels, if any: call it 'label' in a header, "
            "or pass label=0 for the first or label=-1 for the last"
        )


def _bad_cell(where: str, cell: str, wanted: str) -> ValueError:
    return ValueError(f"{where} is {cell!r:.40}, not {wanted}" if cell else f"{where} is missing")
