"""Tables for the terminal."""

from collections.abc import Sequence


def printable(name: object) -> str:
    """A file's or class's name, with line breaks and terminal escapes spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))


def format_table(rows: Sequence[Sequence[object]], *, text_columns: int = 1) -> str:
    """Text is aligned left, and the columns after it right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    aligns = [str.ljust if i < text_columns else str.rjust for i in range(len(widths))]
    return "\n".join(
        "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligns)).rstrip()
        for row in cells
    )
