"""Figures of what a probe reads."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from analysis.auditing.names import probe_name
from analysis.figures import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def score_by_layer(result: xr.Dataset) -> "Figure":
    """From `probe`, a line a position, with the baselines; from `audit`, a line a probe."""
    figure, axes = style.canvas(xlabel="Layer", ylabel="AUROC")
    audited = "layer_auroc" in result
    scores, dim = (result["layer_auroc"], "probe") if audited else (result["auroc"], "position")
    axes.set_prop_cycle(color=style.COLOURS)
    for name in scores[dim].values:
        label = probe_name(name) if audited else style.texts([name])[0]
        style.band(axes, scores.sel({dim: name}), "layer", label=label)
    if not audited:
        rivals = result["baseline_auroc"].sel(position=result.attrs["position"], bound="estimate")
        for rival, dashes in zip(
            rivals.dropna("baseline"), ("--", "-.", (0, (1, 3))), strict=False
        ):
            label = rival["baseline"].item().replace("_", " ")
            axes.axhline(rival.item(), color="black", linestyle=dashes, linewidth=0.9, label=label)
    axes.axhline(0.5, color=style.GREY, linewidth=0.6)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    style.legend(figure, columns=2 if audited else 4)
    return figure


def prompt_map(result: xr.Dataset) -> "Figure":
    """A probe's prompts at its best layer, with the prompts of each item joined."""
    figure, axes = style.canvas(xlabel="Difference of means", ylabel="Main remaining component")
    points = result["map"].to_numpy()
    for rows in pd.Series(points[:, 0]).groupby(result["item_id"].values).indices.values():
        if len(rows) > 1 and len(points) <= 2000:
            axes.plot(*points[rows].T, color=style.GREY, linewidth=0.4, alpha=0.6, zorder=1)
    for label, colour in ((1, style.ORANGE), (0, style.BLUE)):
        across, up = points[result["label"] == label].T
        axes.scatter(across, up, s=12, color=colour, label=f"label {label}")
    style.legend(figure)
    return figure


def pair_strips(result: xr.Dataset) -> "Figure":
    """The two prompts of one pair as strips of colour, one stripe a dimension."""
    figure, axes = style.canvas(height=2.0, xlabel="Dimension")
    one, zero = result["pair"].to_numpy()
    # A few dimensions are huge, and would leave all the others white.
    limit = float(np.percentile(np.abs(result["pair"]), 98)) or 1.0
    strips = np.array([one, zero, one - zero])
    image = axes.imshow(
        strips, aspect="auto", cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest"
    )
    axes.set_yticks(range(3), ["label 1", "label 0", "difference"])
    axes.hlines([0.5, 1.5], -0.5, len(one) - 0.5, color="white", linewidth=4)
    figure.colorbar(image)
    return figure


def transfer_sweep(result: xr.Dataset, over: str = "k") -> "Figure":
    """A transfer's score `over` "k" or "depth"."""
    title = {"k": "Principal components, k", "depth": "Depth, as a share of the layers"}[over]
    figure, axes = style.canvas(xlabel=title, ylabel="AUROC in the target")
    style.band(axes, result[f"aligned_by_{over}"], over, color=style.BLUE, label="aligned probe")
    style.band(
        axes,
        result[f"target_own_k_by_{over}"],
        over,
        color=style.GREEN,
        label="target's own probe, in k dimensions",
    )
    axes.axhline(0.5, color=style.GREY, linewidth=0.6)
    if over == "k":
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    style.legend(figure)
    return figure


def unguarded_noise(result: xr.Dataset) -> "Figure":
    """What a transfer would claim for pure noise, were its guard taken away."""
    figure, axes = style.canvas(xlabel="Principal components, k", ylabel="AUROC of pure noise")
    curve = result["unguarded_noise"]
    axes.plot(
        curve["unguarded_k"],
        curve,
        marker="o",
        color=style.ORANGE,
        label="fitted on the scored prompts",
    )
    guarded = result["controls"].sel(control="noise_target", bound="estimate").item()
    axes.axhline(guarded, color=style.BLUE, label="fitted on anchors")
    axes.set_title("Warning: not a result", color=style.ORANGE, fontsize=10)
    style.legend(figure)
    return figure
