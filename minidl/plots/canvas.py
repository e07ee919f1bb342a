"""The look that all figures share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from minidl.plots.notebook import Figure

BLUE, ORANGE, GREY, INK = "#2b6cb0", "#dd6b20", "#a0aec0", "#1a202c"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # "$5 or $10" is not a formula


def figure(width: float, height: float, title: str | None = None) -> "Figure":
    """A blank figure, measured in inches."""
    from minidl.plots.notebook import Figure

    result = Figure((width, height + 0.35 * bool(title)), dpi=110, layout="constrained")
    if title:
        result.suptitle(title, fontweight="bold", color=INK, **LITERAL)
    return result


def tidy(axes: "Axes", grid: Any = None) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelsize=9)
    if grid:
        axes.grid(axis=grid, color="#e2e8f0")
        axes.set_axisbelow(True)


def short(name: object, limit: int = 24) -> str:
    """Text with each line cut to a length that leaves room for the plot."""
    lines = str(name).splitlines()
    return "\n".join(line if len(line) <= limit else line[: limit - 1] + "…" for line in lines)
