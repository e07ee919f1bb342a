"""Figures. Each function returns a Matplotlib figure: show it in a notebook, or `savefig` it."""

from minidl.plots.canvas import figure
from minidl.plots.charts import bars, confusion, curves, probabilities
from minidl.plots.comparison import side_by_side
from minidl.plots.pictures import feature_maps, images, mosaic

__all__ = [
    "bars",
    "confusion",
    "curves",
    "feature_maps",
    "figure",
    "images",
    "mosaic",
    "probabilities",
    "side_by_side",
]
