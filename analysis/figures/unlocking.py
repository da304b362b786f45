"""Plot how accuracy changes with the strength of a method, from the result of `unlock`."""

from typing import TYPE_CHECKING

import xarray as xr

from analysis.figures import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEVELS = {
    "fewshot": "Solved questions in the prompt",
    "noise": "Weight noise, as a share of each matrix's standard deviation",
    "finetune": "Solved questions trained on",
}


def accuracy_by_level(result: xr.Dataset, method: str) -> "Figure":
    """Plot each trial's accuracy on the choosing questions, from the baseline at 0."""
    figure, axes = style.canvas(xlabel=LEVELS[method], ylabel="Accuracy", ylim=(-0.02, 1.02))
    own = result["trial_accuracy"].isel(trial=result["trial_method"].isin([method, "baseline"]))
    for subject, colour in (("model", style.ORANGE), ("reference", style.BLUE)):
        if subject in own["subject"]:
            accuracy = own.sel(subject=subject)
            means = accuracy.groupby("trial_level").mean()
            axes.plot(means["trial_level"], means, color=colour, label=subject)
            axes.scatter(accuracy["trial_level"], accuracy, color=colour, s=12)
    style.legend(figure)
    return figure
