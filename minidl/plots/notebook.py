"""Importing this imports Matplotlib."""

import io
import os
from pathlib import Path
from typing import Any

import matplotlib.figure

from minidl.files import write_atomically


class Figure(matplotlib.figure.Figure):
    """A figure that shows in a notebook without pyplot, which would keep it alive for ever."""

    def savefig(self, fname: Any, **options: Any) -> None:
        """As Matplotlib's, but a file is replaced only once the whole picture is on the disk."""
        if not isinstance(fname, str | os.PathLike):
            return super().savefig(fname, **options)
        path, buffer = Path(fname), io.BytesIO()
        if not (options.get("format") or path.suffix):  # Matplotlib adds its default suffix
            path = path.with_suffix("." + self.canvas.get_default_filetype())
        options["format"] = options.get("format") or path.suffix[1:]
        super().savefig(buffer, **options)
        write_atomically(path, buffer.getvalue())

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()
