"""The record of a training run."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from minidl import plots
from minidl.files import FilePath

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class History:
    """One entry for each finished epoch. What was not measured is an empty list."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_accuracy: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list, compare=False)
    stopped: str | None = None  # why the run ended before its last epoch

    @property
    def epochs(self) -> int:
        return len(self.loss)

    def append(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                getattr(self, name).append(value)

    def curves(self) -> dict[str, list[float]]:
        names = ("loss", "accuracy", "val_loss", "val_accuracy")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def plot(self, path: FilePath | None = None, *, title: str | None = None) -> "Figure":
        """Loss and accuracy by epoch, as a figure; saved too, if given a `path`."""
        figure = plots.curves(self.curves(), title=title)
        if path is not None:
            figure.savefig(path)
        return figure
