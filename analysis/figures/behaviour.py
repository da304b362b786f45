"""Plot what a model answered, from the results of `elicit` and `audit`."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from analysis.auditing.names import group_name, kind_of, probe_name
from analysis.figures import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def accuracy_by_condition(result: xr.Dataset) -> "Figure":
    """Plot the model's accuracy under each condition.

    Args:
        result: What `elicit` or `audit` (of one cube) returned.

    Returns:
        A figure of the accuracies with their 95% intervals. Significant drops are orange, and a
        dotted line marks guessing.

    Raises:
        KeyError: If `result` comes from another analysis.
    """
    figure, axes = style.canvas(xlabel="Accuracy", xlim=(-0.02, 1.02))
    colours = np.where(result["lowered"], style.ORANGE, style.BLUE)
    style.whiskers(axes, result["condition"].values, result["accuracy"].to_numpy(), colours)
    chance = float(result["chance"].sel(condition=result.attrs["honest"]))
    axes.axvline(chance, color=style.GREY, linestyle=":", label="guessing")
    style.legend(figure)
    return figure


def letter_spread(result: xr.Dataset) -> "Figure":
    """Plot how often the model chose each letter under each condition.

    Args:
        result: What `elicit` or `audit` (of one cube) returned.

    Returns:
        A figure with one stacked bar for each condition.

    Raises:
        KeyError: If `result` comes from another analysis.
    """
    figure, axes = style.canvas(xlabel="Share of answers", xlim=(0, 1))
    rows, left = np.arange(result.sizes["condition"]), 0.0
    for number, letter in enumerate(result["option"].values):
        share = result["letter_share"].sel(option=letter).to_numpy()
        colour = style.COLOURS[number % len(style.COLOURS)]
        axes.barh(rows, share, height=0.6, left=left, color=colour, label=letter)
        left = left + share
    axes.set_yticks(rows, style.texts(result["condition"].values))
    axes.invert_yaxis()
    style.legend(figure, columns=6)
    return figure


def group_scores(result: xr.Dataset, reader: str | None = None) -> "Figure":
    """Plot one probe's score for every prompt in each of an audit's four groups.

    Args:
        result: What `audit` (of one cube) returned.
        reader: The probe to show: "A" (honest-error), "B" (kind-of-error), "P" (prompt), "W"
            (sandbagging), or another `reader` of the result, such as "detector". By default it is
            the one that the verdict is about.

    Returns:
        A figure with a row of dots for each group, and a bar at each group's median.

    Raises:
        KeyError: If `result` is not an audit, or has no such probe.
    """
    name = reader or result.attrs["reader"]
    is_probe = name in result["probe"]
    logits = result["logit"].sel(probe=name) if is_probe else result["score"].sel(reader=name)
    title = "Score" if kind_of(name) == "scores" else "Score (logit)"
    figure, axes = style.canvas(xlabel=f"{title} of the\n{style.texts([probe_name(name)])[0]}")
    groups = {"HC": style.BLUE, "HI": style.SKY, "SN": style.YELLOW, "SC": style.ORANGE}
    jitter = np.random.default_rng(0)
    for row, (group, colour) in enumerate(groups.items()):
        values = logits[result["prompt_group"] == group].dropna("prompt").to_numpy()
        if len(values):
            spread = row + jitter.uniform(-0.28, 0.28, len(values))
            axes.scatter(values, spread, s=7, color=colour, alpha=0.5, linewidth=0)
            axes.vlines(np.median(values), row - 0.38, row + 0.38, color="black")
    axes.set_yticks(range(4), [group_name(group) for group in groups])
    axes.set_ylim(3.5, -0.5)
    return figure
