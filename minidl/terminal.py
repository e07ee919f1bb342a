"""Text for a terminal: tables, and names that are safe to print."""

from collections.abc import Sequence
from itertools import zip_longest


def printable(name: object) -> str:
    """A file's or class's name, with line breaks and terminal escapes spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))


def abridged(count: int, each_end: int = 10) -> list[int | None]:
    """Which of so many rows to show. None stands for those left out in the middle."""
    rows = range(count)
    return [*rows] if count <= 2 * each_end else [*rows[:each_end], None, *rows[-each_end:]]


def format_table(rows: Sequence[Sequence[object]], *, text_columns: int = 1) -> str:
    """Text is aligned left, and the columns after it right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    aligns = [str.ljust if i < text_columns else str.rjust for i in range(len(widths))]
    return "\n".join(
        "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligns)).rstrip()
        for row in cells
    )
