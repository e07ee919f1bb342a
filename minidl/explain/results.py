"""What the tools give back: arrays that can draw themselves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import plots
from minidl.explain.centres import to_picture_grid
from minidl.files import FilePath
from minidl.plots.pictures import draw
from minidl_kernels import Array

if TYPE_CHECKING:
    from minidl.plots.notebook import Figure


class Result:
    """Shows as its figure in a notebook."""

    def figure(self) -> "Figure":
        raise NotImplementedError

    def plot(self, path: FilePath | None = None) -> "Figure":
        """Its figure; saved too, if given a `path`."""
        figure = self.figure()
        if path is not None:
            figure.savefig(path)
        return figure

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()


class ByLayer(dict[str, Array], Result):
    """An array for each layer, by name."""

    def __init__(self, arrays: dict[str, Array], draw: Callable[[Any], "Figure"]) -> None:
        super().__init__(arrays)
        self._draw = draw

    def figure(self) -> "Figure":
        return self._draw(self)

    def only(self, *names: str) -> "ByLayer":
        """Some of the layers, for a smaller figure."""
        return ByLayer({name: self[name] for name in names}, self._draw)


@dataclass(frozen=True, eq=False)
class Picture(Result):
    """`values` is a heat map to lay over `image`, or else an input that `image` shows."""

    title: str
    values: Array = field(repr=False)
    image: Array = field(repr=False)
    placement: Array | None = field(default=None, repr=False)  # None if it has a value a pixel

    @property
    def overlay(self) -> Array:
        """The heat map at the picture's size, each value at the centre of its receptive field."""
        if self.placement is None:
            return self.values
        return to_picture_grid(self.values, self.placement, (len(self.image), self.image.shape[1]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)

    def figure(self) -> "Figure":
        if self.values.ndim == 3:
            return plots.images([self.image], [self.title])
        figure = plots.figure(7.6, 3.4, self.title)
        plain, covered = figure.subplots(1, 2)
        draw(plain, self.image)
        draw(covered, self.image)
        high, signed = np.abs(self.values).max() or 1, self.values.min() < 0
        heat = covered.imshow(
            self.overlay,
            cmap="RdBu_r" if signed else "inferno",
            vmin=-high if signed else 0,
            vmax=high,
            alpha=0.7,
        )
        figure.colorbar(heat, shrink=0.8)
        return figure
