"""What all figures share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, PINK, SKY, YELLOW = COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"),
)
GREY = "#7a8594"


def canvas(height: float = 3.4, **labels: Any) -> tuple["Figure", "Axes"]:
    """A figure that pyplot knows nothing of, so it needs no screen and no closing."""
    from matplotlib.figure import Figure  # Here, so that a command with no page never waits for it.

    figure = Figure(figsize=(5.4, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(**labels)
    return figure, axes


def texts(names: Iterable[object]) -> list[str]:
    """Users' names, which matplotlib would read as mathematics between dollar signs."""
    return [str(name)[:40].replace("$", r"\$") for name in names]


def legend(figure: "Figure", columns: int = 3) -> None:
    if any(axes.get_legend_handles_labels()[0] for axes in figure.axes):
        figure.legend(loc="outside upper center", ncols=columns, frameon=False, fontsize=8.5)


def band(axes: "Axes", scores: xr.DataArray, dim: str, **style: Any) -> None:
    """A line through the estimates along `dim`, in a band of their intervals."""
    estimate, low, high = scores.transpose("bound", dim).to_numpy()
    if not np.isnan(estimate).all():
        (line,) = axes.plot(scores[dim], estimate, marker="o", markersize=3, **style)
        axes.fill_between(scores[dim], low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def whiskers(axes: "Axes", names: Iterable[object], scores: np.ndarray, colour: Any = BLUE) -> None:
    """One row a name, from the top: its (name, bound) estimate and interval."""
    rows = np.arange(len(scores))
    axes.hlines(rows, scores[:, 1], scores[:, 2], color=colour)
    axes.scatter(scores[:, 0], rows, color=colour, zorder=3)
    axes.set_yticks(rows, texts(names))
    axes.set_ylim(len(rows) - 0.5, -0.5)
