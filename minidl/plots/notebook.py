"""Importing this imports Matplotlib."""

import io

import matplotlib.figure


class Figure(matplotlib.figure.Figure):
    """A figure that shows in a notebook without pyplot, which would keep it alive for ever."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()
