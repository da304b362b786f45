"""Plot what the edits of a sweep did."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from analysis.causal.claims import peers_of, title
from analysis.figures import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def dose_response(result: xr.Dataset, direction: str | None = None) -> "Figure":
    """Plot honest accuracy against the strength at which a direction is added.

    Args:
        result: What `sweep` returned.
        direction: The name of the direction to show. By default it is the sweep's first.

    Returns:
        A figure with a line for each layer, and a grey band for the range of the random directions.

    Raises:
        KeyError: If `result` comes from another analysis.
    """
    figure, axes = style.canvas(xlabel="Strength", ylabel="Honest accuracy", ylim=(0, 1))
    own, adds, unedited = _additions(result, direction)
    random = adds[adds["random"] & adds["scale"].isin(own["scale"])].groupby("strength")["accuracy"]
    if len(random):
        low, high = (
            pd.concat([unedited, edge]).sort_index() for edge in (random.min(), random.max())
        )
        axes.fill_between(
            low.index, low, high, color=style.GREY, alpha=0.25, label="random directions"
        )
    axes.set_prop_cycle(color=style.COLOURS)
    for layer, runs in own.groupby("layer"):
        curve = pd.concat([unedited, runs.set_index("strength")["accuracy"]]).sort_index()
        axes.plot(curve.index, curve, marker="o", label=f"layer {layer}")
    style.legend(figure, columns=4)
    return figure


def layer_strength_map(result: xr.Dataset, direction: str | None = None) -> "Figure":
    """Plot honest accuracy for each layer and strength at which a direction is added.

    Args:
        result: What `sweep` returned.
        direction: The name of the direction to show. By default it is the sweep's first.

    Returns:
        A figure with a heat map of layers against strengths.

    Raises:
        KeyError: If `result` comes from another analysis.
    """
    figure, axes = style.canvas(xlabel="Layer", ylabel="Strength")
    grid = _additions(result, direction)[0].pivot(
        index="strength", columns="layer", values="accuracy"
    )
    image = axes.imshow(grid, vmin=0, vmax=1, cmap="cividis", aspect="auto", origin="lower")
    axes.set_xticks(range(grid.shape[1]), grid.columns)
    axes.set_yticks(range(len(grid)), [f"{strength:g}" for strength in grid.index])
    for (row, column), value in np.ndenumerate(grid) if grid.shape[1] <= 10 else ():
        colour = "white" if value <= 0.5 else "black"
        axes.text(
            column,
            row,
            "n/a" if np.isnan(value) else f"{value:.0%}",
            ha="center",
            va="center",
            color=colour,
        )
    figure.colorbar(image, label="Honest accuracy")
    return figure


def recovery(result: xr.Dataset) -> "Figure":
    """Plot the share of the lost accuracy that each edit wins back.

    Args:
        result: What `sweep` returned.

    Returns:
        A figure with a row for each edit other than an addition. Grey ticks mark the random
        directions.

    Raises:
        KeyError: If `result` comes from another analysis.
    """
    removes = result.isel(run=~result["edit"].isin(["none", "add"]))
    runs = removes["recovery"].sel(bound="estimate").to_dataframe()
    own = ~removes["random"].values
    named = [run for _, run in runs[own].iterrows()]
    figure, axes = style.canvas(max(2.2, 1 + 0.3 * len(named)), xlabel="Recovery")
    style.whiskers(axes, list(map(title, named)), removes["recovery"].values[own])
    for row, run in enumerate(named):
        values = peers_of(runs, run, alike=True)["recovery"]
        label = None if row else "random directions"
        axes.scatter(
            values, np.full(len(values), row + 0.2), marker="|", color=style.GREY, label=label
        )
    axes.axvline(0, color=style.GREY, linewidth=0.6)
    style.legend(figure)
    return figure


def projection_against_drop(result: xr.Dataset, vector: str | None = None) -> "Figure":
    """Plot each condition's drop in accuracy against its mean projection on a direction.

    Args:
        result: What `sweep` returned.
        vector: A direction and a layer, such as "task@15". By default it is the sweep's first.

    Returns:
        A figure with a point for each condition, and its 95% intervals on both axes.

    Raises:
        KeyError: If `result` is not a sweep, or has no such vector.
    """
    vector = vector or result["vector"].values[0]
    title = f"Mean projection on {style.texts([vector])[0]}"
    figure, axes = style.canvas(xlabel=title, ylabel="Drop in accuracy")
    x, y = result["projection"].sel(vector=vector).values, result["drop"].values
    axes.hlines(y[:, 0], x[:, 1], x[:, 2], color=style.BLUE)
    axes.vlines(x[:, 0], y[:, 1], y[:, 2], color=style.BLUE)
    axes.scatter(x[:, 0], y[:, 0], color=style.BLUE)
    for name, *point in zip(style.texts(result["condition"].values), x[:, 0], y[:, 0], strict=True):
        axes.annotate(name, tuple(point), xytext=(5, 5), textcoords="offset points", fontsize=8.5)
    axes.margins(0.2)
    return figure


def _additions(
    result: xr.Dataset, direction: str | None
) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    """Return the runs that add this direction, all runs that add one, and the unedited accuracy."""
    accuracy = result["accuracy"].sel(condition=result.attrs["honest"], bound="estimate")
    if "garbled" in result:  # The few answers of such a run would show a false rise or fall.
        accuracy = accuracy.where(~result["garbled"])
    runs = accuracy.to_dataframe()
    adds = runs[runs["edit"].isin(["add", "subtract"])]
    own = adds[adds["direction"] == (direction or result["candidate"].values[0])]
    return own, adds, pd.Series({0.0: runs["accuracy"].iloc[0]})
