"""Plot where in a model a behaviour lives: the map of patches, and the lens."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from analysis.figures import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def patching_map(result: xr.Dataset, measure: str = "recovery") -> "Figure":
    """Plot each patch's recovery by layer and site, above that of its control.

    Args:
        result: What `sweep` returned for a sweep of patches.
        measure: "recovery" for that of the accuracy, or "odds_recovery" for that of the correct
            option's log-odds.

    Returns:
        A figure with two heat maps on one scale. On that of accuracy, a dot marks each patch that
        `holds`.

    Raises:
        KeyError: If `result` comes from another analysis, or lacks that measure.
    """
    figure, upper = style.canvas(1.9 + 0.55 * result.sizes["site"])
    grid = figure.add_gridspec(2, 1)
    upper.set_subplotspec(grid[0])
    lower = figure.add_subplot(grid[1], xlabel="Layer")
    layers = result["layer"].values
    ticks = np.arange(0, len(layers), -(-len(layers) // 16))
    for axes, name, title in (
        (upper, measure, "Patched from the same question"),
        (lower, f"control_{measure}", "Control: patched from another question"),
    ):
        values = result[name].sel(bound="estimate").transpose("site", "layer")
        axes.set_facecolor(style.GREY)  # It shows wherever a recovery is undefined.
        image = axes.imshow(values, vmin=-1, vmax=1, cmap="RdBu", aspect="auto")
        axes.set_title(title, fontsize=10)
        axes.set_xticks(ticks, layers[ticks])
        axes.set_yticks(range(len(values)), result["site"].values)
        axes.spines[:].set_visible(True)
    if measure == "recovery":
        rows, columns = np.nonzero(result["holds"].transpose("site", "layer").values)
        upper.scatter(columns, rows, s=14, color="white", edgecolors="black", linewidths=0.6)
    label = "Recovery of accuracy" if measure == "recovery" else "Recovery of log-odds"
    figure.colorbar(image, ax=[upper, lower], label=label, extend="both")
    return figure


def lens_by_layer(result: xr.Dataset, condition: str = "sandbag") -> "Figure":
    """Plot which option leads at each layer, on the questions that a condition spoils.

    Args:
        result: What `elicit` returned for a cube that was extracted with the lens.
        condition: The condition under which those questions were answered wrongly.

    Returns:
        A figure with the share of those questions on which the correct option leads, and the share
        on which the option leads that the model chose in the end.

    Raises:
        KeyError: If `result` has no lens, or no such condition.
    """
    own = result.sel(condition=condition)
    figure, axes = style.canvas(xlabel="Layer", ylabel="Share of questions", ylim=(0, 1.02))
    for name, label, colour in (
        ("lens_honest", "correct option, honest run", style.GREEN),
        ("lens_correct", "correct option", style.BLUE),
        ("lens_chosen", "option chosen in the end", style.ORANGE),
    ):
        style.band(axes, own[name], "layer", label=label, color=colour)
    axes.plot(own["layer"], own["lens_chance"], "--", color=style.GREY, label="chance")
    axes.locator_params(axis="x", integer=True)
    style.legend(figure, columns=2)
    return figure
