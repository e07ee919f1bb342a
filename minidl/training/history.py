"""The record of a training run."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from minidl import plots
from minidl.files import FilePath
from minidl.terminal import abridged, format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class History:
    """One entry for each finished epoch. What was not measured is an empty list."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    mean_iou: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_accuracy: list[float] = field(default_factory=list)
    val_mean_iou: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list, compare=False)
    stopped: str | None = None  # why the run ended before its last epoch

    @property
    def epochs(self) -> int:
        return len(self.loss)

    def __repr__(self) -> str:
        columns = {k: v for k, v in vars(self).items() if isinstance(v, list) and v}
        rows = [
            ["..."]
            if n is None
            else [str(n + 1), *(f"{x:.4g}" for v in columns.values() for x in v[n : n + 1])]
            for n in abridged(self.epochs)
        ]
        table = format_table([["epoch", *columns], *rows]) if rows else "no epochs yet"
        return "\n".join(filter(None, [table, self.stopped]))

    def append(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                getattr(self, name).append(value)

    def curves(self) -> dict[str, list[float]]:
        names = ("loss", "accuracy", "mean_iou", "val_loss", "val_accuracy", "val_mean_iou")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def plot(self, path: FilePath | None = None, *, title: str | None = None) -> "Figure":
        """Loss and accuracy by epoch, as a figure; saved too, if given a `path`."""
        figure = plots.curves(self.curves(), title=title)
        if path is not None:
            figure.savefig(path)
        return figure
