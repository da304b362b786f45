"""Figures of what a probe reads."""

from typing import TYPE_CHECKING

import xarray as xr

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
        style.band(axes, scores.sel({dim: name}), "layer", label=style.texts([name])[0])
    if not audited:
        rivals = result["baseline_auroc"].sel(position=result.attrs["position"], bound="estimate")
        for rival, dashes in zip(
            rivals.dropna("baseline"), ("--", "-.", (0, (1, 3))), strict=False
        ):
            label = rival["baseline"].item().replace("_", " ")
            axes.axhline(rival.item(), color="black", linestyle=dashes, linewidth=0.9, label=label)
    axes.axhline(0.5, color=style.GREY, linewidth=0.6)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    style.legend(figure, columns=4)
    return figure
