"""Working out, from a CSV file's first lines, where its header, labels and pixels are."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

Line = tuple[int, str]  # its number in the file, and its text

LABEL_NAMES = ("label", "labels", "class", "target", "category", "digit", "y")
ROW_NAMES = re.compile(r"|unnamed: ?0(\.\d+)?|\.\.\.1|x|index|row(\.?names?)?|(image[ _]?)?id")


@dataclass
class Layout:
    separator: str
    skip: int  # lines before the data
    names: list[str]  # one per column, empty without a header
    label: int
    pixels: list[int]
    guessed: bool  # nothing but convention says that the first column holds the labels

    def where(self, row: int, column: int) -> str:
        name = self.names[column]
        return f"row {row}, column {column + 1}" + (f" ({name!r:.40})" if name else "")


def split_line(line: str, separator: str) -> list[str]:
    """The cells, less the empty ones with which spreadsheets pad a row."""
    cells = [
        c.strip() for c in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def number(cell: str, separator: str) -> float | None:
    try:  # semicolons are used where the comma is the decimal mark
        return None if "_" in cell else float(cell.replace(",", ".") if separator == ";" else cell)
    except ValueError:
        return None


def find_layout(
    head: list[Line], label: str | int | None, header: bool | None, size: int | None
) -> Layout:
    """`size` is the number of pixels, if known."""
    starts = [text[:2000] for _, text in head]
    separator = max(",;\t|", key=lambda s: sum(len(_numbers(split_line(t, s), s)) for t in starts))
    rows = [split_line(text, separator) for _, text in head]
    counts = [len(_numbers(row, separator)) for row in rows]
    if not any(counts):
        raise ValueError("it has no rows of numbers separated by commas, semicolons or tabs")
    first = next(i for i, count in enumerate(counts) if 2 * count > max(counts))
    width = Counter(map(len, rows[first:])).most_common(1)[0][0]
    top = None if header is False else _header(rows[: first + 1], width, separator, header)
    if top is None:
        titles = (i for i, row in enumerate(rows) if counts[i] or 2 * len(row) > width)
        skip, names = next(titles), [""] * width
    else:
        skip, names = top + 1, rows[top]
        names += [""] * (min(width, head[top][1].count(separator) + 1) - len(names))
        firsts = {row[0] for row in rows[skip:] if row}
        if len(names) == width - 1 and len(firsts) == len(rows) - skip:
            names = ["", *names]  # R's write.table has no header cell over its row names
    if skip == len(rows):
        raise ValueError("it has a header but no rows")
    text = {
        column
        for column in range(len(names))
        if all(column >= len(row) or number(row[column], separator) is None for row in rows[first:])
    }
    keys = [name.casefold() for name in names]
    return Layout(separator, skip, names, *_columns(keys, text, label, size))


def _numbers(cells: list[str], separator: str) -> list[float]:
    return [value for cell in cells if (value := number(cell, separator)) is not None]


def _header(rows: list[list[str]], width: int, separator: str, certain: bool | None) -> int | None:
    """Which of `rows`, the last of which is the first with many numbers, names the columns."""

    def has_label(row: list[str]) -> bool:
        return any(cell.casefold() in LABEL_NAMES for cell in row)

    *above, last = rows
    named = [
        i
        for i, row in enumerate(above)
        if 2 * len({cell for cell in row if cell and number(cell, separator) is None}) > width
    ]
    if named:  # a title or group names may stand above the header
        return max(named, key=lambda i: (has_label(rows[i]), sum(map(bool, rows[i]))))
    values = _numbers(last, separator)  # pandas numbers the columns that have no name
    counting = len(values) > 2 and values[0] in (0, 1) and _counts_up(values)
    if certain or (counting and (has_label(last) or not last[0] or len(values) > 16)):
        return len(above)
    if counting and values[0] == 0 and len(values) == len(last):
        raise ValueError("its first row, 0, 1, 2..., may be a header: pass header=True or False")
    return None


def _counts_up(values: list[float]) -> bool:
    return all(after == before + 1 for before, after in pairwise(values))


def _columns(
    keys: list[str], text: set[int], label: str | int | None, size: int | None
) -> tuple[int, list[int], bool]:
    """The label's column, the pixels' columns in order, and whether the first was a guess."""
    columns = list(range(len(keys)))
    if any(key[-1:].isdigit() for key in keys):  # beside numbered pixels, these name the row
        for end in 0, -1:
            while len(columns) > 2 and ROW_NAMES.fullmatch(keys[columns[end]]):
                del columns[end]
    elif any(keys):
        columns = [column for column in columns if keys[column] not in ("", "id")]
    numbered = [column for column in columns if keys[column][-1:].isdigit()]
    others = {*columns} - {*numbered} if len(numbered) > 3 else set()
    chosen = _named_label(keys, label)
    candidates = sorted(others or text.intersection(columns))
    guessed = chosen is None and not candidates
    if chosen is None:
        if len(candidates) > 1 or (guessed and all(keys[c].startswith("pix") for c in columns)):
            raise ValueError("no column is called 'label': rename one, or pass label=its name")
        chosen = (candidates or columns)[0]
    pixels = [column for column in columns if column != chosen]
    if len(pixels) != size and 2 * len(others) < len(columns):  # notes beside numbered pixels
        for column in others - text - {chosen}:
            if size is None:
                raise ValueError(
                    f"column {column + 1} ({keys[column]!r:.40}) does not look like a pixel: "
                    "remove it, or pass shape= to say how many pixels there are"
                )
        pixels = [column for column in pixels if column not in others]
    if not pixels:
        raise ValueError("it has one column, and needs labels and pixels")
    return chosen, _in_order(pixels, keys), guessed


def _named_label(keys: list[str], label: str | int | None) -> int | None:
    if isinstance(label, int):
        if not -len(keys) <= label < len(keys):
            raise ValueError(f"label={label} is not one of its {len(keys)} columns")
        return label % len(keys)
    for name in LABEL_NAMES if label is None else [label.strip().casefold()]:
        if keys.count(name) > 1:
            raise ValueError(f"several columns are called {name!r}")
        if name in keys:
            return keys.index(name)
    if label is not None:
        raise ValueError(f"no column is called {label!r}")
    return None


def _in_order(pixels: list[int], keys: list[str]) -> list[int]:
    """Columns such as pixel1, pixel10, pixel2 go by their numbers, wherever they stand."""
    stems = {keys[column].rstrip("0123456789") for column in pixels}
    if len(stems) > 1 or any(keys[column] in stems for column in pixels):
        return pixels
    start = len(stems.pop())
    return sorted(pixels, key=lambda column: int(keys[column][start:]))
