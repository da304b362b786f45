"""Colours and drawing helpers that all figures share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# These are Okabe and Ito's colours, which colour-blind people can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, YELLOW = COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"),
)
GREY = "#7a8594"


def canvas(height: float = 3.4, **labels: Any) -> tuple["Figure", "Axes"]:
    """Create a figure without pyplot, so that it needs no screen and never has to be closed."""
    # matplotlib is slow to import, and a command that writes no page never needs it.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.4, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(**labels)
    return figure, axes


def texts(names: Iterable[object]) -> list[str]:
    """Shorten users' names, and escape the dollar signs that matplotlib would read as maths."""
    return [str(name)[:40].replace("$", r"\$") for name in names]


def legend(figure: "Figure", columns: int = 3) -> None:
    if any(axes.get_legend_handles_labels()[0] for axes in figure.axes):
        figure.legend(loc="outside upper center", ncols=columns, frameon=False, fontsize=8.5)


def band(axes: "Axes", scores: xr.DataArray, dim: str, **style: Any) -> None:
    """Draw a line through the estimates along `dim`, inside a band of their intervals."""
    estimate, low, high = scores.transpose("bound", dim).to_numpy()
    if not np.isnan(estimate).all():
        (line,) = axes.plot(scores[dim], estimate, marker="o", markersize=3, **style)
        axes.fill_between(scores[dim], low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def whiskers(axes: "Axes", names: Iterable[object], scores: np.ndarray, colour: Any = BLUE) -> None:
    """Draw an estimate and its interval for each name. `scores` has the shape (name, bound)."""
    rows = np.arange(len(scores))
    axes.hlines(rows, scores[:, 1], scores[:, 2], color=colour)
    axes.scatter(scores[:, 0], rows, color=colour, zorder=3)
    axes.set_yticks(rows, texts(names))
    axes.set_ylim(len(rows) - 0.5, -0.5)
