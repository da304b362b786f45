"""Plot what a probe detects, from the results of `probe`, `audit` and `transfer`."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from analysis.auditing.names import probe_name
from analysis.figures import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def score_by_layer(result: xr.Dataset) -> "Figure":
    """Plot AUROC at each layer, with 95% intervals.

    Args:
        result: What `probe` or `audit` (of one cube) returned.

    Returns:
        A figure with a line for each position and each baseline, or for an audit a line for each
        probe.

    Raises:
        KeyError: If `result` comes from another analysis.
    """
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
    """Plot a probe's prompts in two dimensions, at its best layer.

    Args:
        result: What `probe` returned.

    Returns:
        A figure with a dot for each prompt. Up to 2,000 prompts, those of one item are joined. The
        axes are fitted to these same prompts, so even noise looks separated.

    Raises:
        KeyError: If `result` comes from another analysis.
    """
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
    """Plot the activations of one pair of prompts, and their difference.

    Args:
        result: What `probe` returned.

    Returns:
        A figure with three strips of colour, each with a stripe for every dimension.

    Raises:
        KeyError: If `result` comes from another analysis.
    """
    figure, axes = style.canvas(height=2.0, xlabel="Dimension")
    one, zero = result["pair"].to_numpy()
    # A few dimensions are huge, and scaling the colours to them would leave the others white.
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
    """Plot a transferred probe's AUROC against the size or the depth of the alignment.

    Args:
        result: What `transfer` returned.
        over: "k" for the number of principal components, or "depth" for the layer.

    Returns:
        A figure with a line for the aligned probe, and one for the target's own probe.

    Raises:
        KeyError: If `result` is not a transfer, or `over` is neither "k" nor "depth".
    """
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
    """Plot the AUROC that pure noise would get if the alignment were fitted on the scored prompts.

    Args:
        result: What `transfer` returned.

    Returns:
        A figure of that AUROC against k, with a line for the AUROC that noise gets when the
        alignment is fitted on separate anchors.

    Raises:
        KeyError: If `result` comes from another analysis.
    """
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
