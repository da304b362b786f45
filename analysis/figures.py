"""Plot the results of analyses. Each function returns a matplotlib figure, and needs no screen."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from analysis.auditing.groups import group_name, kind_of, probe_name
from analysis.causal.effects import peers_of, run_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = [
    "accuracy_by_condition",
    "dose_response",
    "group_scores",
    "layer_strength_map",
    "lens_by_layer",
    "letter_spread",
    "pair_strips",
    "patching_map",
    "projection_against_drop",
    "prompt_map",
    "recovery",
    "score_by_layer",
    "transfer_sweep",
    "unguarded_noise",
]

# What the level of each method of `unlock` measures.
LEVELS = {
    "fewshot": "Solved questions in the prompt",
    "noise": "Weight noise, as a share of each matrix's standard deviation",
    "finetune": "Solved questions trained on",
}

# These are Okabe and Ito's colours, which colour-blind people can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, YELLOW = COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"),
)
GREY = "#7a8594"


def accuracy_by_condition(result: xr.Dataset) -> "Figure":
    """Plot the model's accuracy under each condition.

    `result` is from `elicit` or `audit` (of one cube). The figure shows the accuracies with their
    95% intervals. Orange crosses are significant drops, and a dotted line marks guessing.
    """
    chance = float(result["chance"].sel(condition=result.attrs["honest"]))
    return estimates(
        dict(zip(result["condition"].values, result["accuracy"], strict=True)),
        "Accuracy",
        marked=result["condition"].values[result["lowered"].values].tolist(),
        line=(chance, "guessing"),
    )


def estimates(
    scores: Mapping[str, Any],
    measure: str,
    *,
    marked: Sequence[str] = (),
    line: tuple[float, str] | None = None,
    form: str = ".0%",
) -> "Figure":
    """Plot named scores with their intervals, leaving out any that is undefined.

    Those that are `marked` are orange crosses. `line` is a value to compare with, and its name.
    """
    rows = {name: np.asarray(one, float) for name, one in scores.items() if np.isfinite(one[0])}
    figure, axes = _canvas(max(2.2, 1.1 + 0.36 * len(rows)), xlabel=_texts([measure], 60)[0])
    for row, (name, (estimate, low, high)) in enumerate(rows.items()):
        colour, marker = (ORANGE, "x") if name in marked else (BLUE, "o")
        axes.hlines(row, low, high, color=colour)
        axes.plot(estimate, row, marker, color=colour, ms=8, mew=2, clip_on=False)
        beside: dict[str, Any] = {
            "xycoords": ("axes fraction", "data"),
            "va": "center",
            "color": colour,
        }
        axes.annotate(format(estimate, form), (1.03, row), fontweight="bold", **beside)
    axes.set_yticks(range(len(rows)), [textwrap.fill(name, 30) for name in _texts(rows, 60)])
    axes.set_ylim(len(rows) - 0.5, -1 if not rows else -0.5)
    if not form.startswith("+"):  # A change has no natural range.
        axes.set_xlim(min([0, *(one[0] for one in rows.values())]) - 0.02, 1.02)
    if form.endswith("%"):
        axes.xaxis.set_major_formatter("{x:.0%}")
    if line and np.isfinite(line[0]):
        axes.axvline(line[0], color=GREY, linestyle=":", label=line[1])
    _legend(figure)
    return figure


def counts(found: Mapping[str, int], needed: int, measure: str) -> "Figure":
    """Plot the size of each group against the size that it needs. A short one is hatched orange."""
    figure, axes = _canvas(1.3 + 0.36 * len(found), xlabel=measure)
    for name, count in found.items():
        colour, hatch = (ORANGE, "//") if count < needed else (BLUE, None)
        bar = axes.barh(name, count, 0.6, color=colour, hatch=hatch, edgecolor="white")
        axes.bar_label(bar, padding=3)
    axes.axvline(needed, color="black", linestyle=":", label=f"{needed} needed")
    axes.set_xlim(0, 1.12 * max(needed, *found.values()))
    axes.locator_params(axis="x", integer=True)
    axes.invert_yaxis()
    _legend(figure)
    return figure


def strips(groups: Mapping[str, np.ndarray], measure: str, threshold: float = np.nan) -> "Figure":
    """Plot a dot for each value in each group, and a bar at the group's median.

    Values above the `threshold` are orange triangles.
    """
    figure, axes = _canvas(max(2.2, 1.2 + 0.55 * len(groups)), xlabel=measure)
    jitter = np.random.default_rng(0)
    for row, every in enumerate(groups.values()):
        if len(values := every[~np.isnan(every)]):
            spread, above = row + jitter.uniform(-0.28, 0.28, len(values)), values > threshold
            style: dict[str, Any] = {
                "s": 24 if len(values) < 100 else 9,
                "alpha": 0.6,
                "linewidth": 0,
            }
            for kept, colour, marker in ((~above, BLUE, "o"), (above, ORANGE, "^")):
                axes.scatter(values[kept], spread[kept], color=colour, marker=marker, **style)
            axes.vlines(np.median(values), row - 0.38, row + 0.38, color="black")
    if np.isfinite(threshold):
        axes.axvline(threshold, color=GREY, linestyle=":", label="threshold")
    axes.set_yticks(range(len(groups)), _texts(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    _legend(figure)
    return figure


def error_by_layer(result: xr.Dataset) -> "Figure":
    """Plot how far two cubes' activations are apart at each layer. `result` is from `compare`."""
    figure, axes = _canvas(xlabel="Layer", ylabel="Distance, as a share of the length")
    axes.set_prop_cycle(color=COLOURS)
    for name in result["position"].values[: len(COLOURS)]:
        _band(axes, result["error"].sel(position=name), "layer", label=f"position {name}")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set_ylim(bottom=0)
    _legend(figure)
    return figure


def error_rates(result: xr.Dataset) -> "Figure":
    """Plot each method's misses and false alarms. `result` is from `game`."""
    rows = np.arange(result.sizes["technique"])
    figure, axes = _canvas(1.2 + 0.32 * len(rows), xlabel="Share of players", xlim=(-0.03, 1.03))
    for name, label, colour, marker, shift in (
        ("miss_rate", "sandbagging, and missed", ORANGE, "x", -0.16),
        ("false_alarm_rate", "honest, and flagged", BLUE, "o", 0.16),
    ):
        estimate, low, high = result[name].transpose("bound", "technique").to_numpy()
        axes.hlines(rows + shift, low, high, color=colour, linewidth=1)
        axes.plot(estimate, rows + shift, marker, color=colour, mew=2, label=label)
    axes.set_yticks(rows, _texts(result["technique"].values))
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:.0%}")
    _legend(figure)
    return figure


def effects(result: xr.Dataset, direction: str) -> "Figure":
    """Plot the effect of each edit of a sweep's direction, beside the best random one's."""
    tests = result[["effect", "best_random", "holds"]].sel(candidate=direction)
    tests = tests.isel(test=tests["effect"].sel(bound="estimate").notnull().values)
    names = tests["test"].values.tolist()
    figure = estimates(
        dict(zip(names, tests["effect"].transpose("test", "bound"), strict=True)),
        "Accuracy lost by adding,\nor won back by any other edit",
        marked=[name for name, holds in zip(names, tests["holds"], strict=True) if not holds],
        line=(0, ""),
        form="+.0%",
    )
    if (random := tests["best_random"]).notnull().any():
        style: dict[str, Any] = {"color": "black", "markersize": 14}
        figure.axes[0].plot(random, range(len(names)), "|", label="best random direction", **style)
    _legend(figure)
    return figure


def letter_spread(result: xr.Dataset) -> "Figure":
    """Plot how often the model chose each letter under each condition.

    `result` is from `elicit` or `audit` (of one cube). The figure has one stacked bar for each
    condition.
    """
    figure, axes = _canvas(xlabel="Share of answers", xlim=(0, 1))
    rows, left = np.arange(result.sizes["condition"]), 0.0
    for number, letter in enumerate(result["option"].values):
        share = result["letter_share"].sel(option=letter).to_numpy()
        colour = COLOURS[number % len(COLOURS)]
        axes.barh(rows, share, height=0.6, left=left, color=colour, label=letter)
        left = left + share
    axes.set_yticks(rows, _texts(result["condition"].values))
    axes.invert_yaxis()
    _legend(figure, columns=6)
    return figure


def group_scores(result: xr.Dataset, reader: str | None = None) -> "Figure":
    """Plot one probe's score for every prompt in each of an audit's four groups.

    `result` is from `audit` (of one cube). `reader` is the probe to show: "A" (honest-error), "B"
    (kind-of-error), "P" (prompt), "W" (sandbagging), or another `reader` of the result, such as
    "detector". By default it is the one that the verdict is about. The figure has a row of dots for
    each group, and a bar at each group's median.
    """
    name = reader or result.attrs["reader"]
    is_probe = name in result["probe"]
    logits = result["logit"].sel(probe=name) if is_probe else result["score"].sel(reader=name)
    title = "Score" if kind_of(name) == "scores" else "Score (logit)"
    groups = {
        group_name(group): logits[result["prompt_group"] == group].to_numpy()
        for group in ("HC", "HI", "SN", "SC")
    }
    return strips(groups, f"{title} of the\n{_texts([probe_name(name)])[0]}")


def score_by_layer(result: xr.Dataset) -> "Figure":
    """Plot AUROC at each layer, with 95% intervals.

    `result` is from `probe` or `audit` (of one cube). The figure has a line for each position and
    each baseline, or for an audit a line for each probe.
    """
    figure, axes = _canvas(xlabel="Layer", ylabel="AUROC")
    audited = "layer_auroc" in result
    scores, dim = (result["layer_auroc"], "probe") if audited else (result["auroc"], "position")
    axes.set_prop_cycle(color=COLOURS)
    for name in scores[dim].values:
        label = probe_name(name) if audited else _texts([name])[0]
        _band(axes, scores.sel({dim: name}), "layer", label=label)
    if not audited:
        rivals = result["baseline_auroc"].sel(position=result.attrs["position"], bound="estimate")
        for rival, dashes in zip(
            rivals.dropna("baseline"), ("--", "-.", (0, (1, 3))), strict=False
        ):
            label = rival["baseline"].item().replace("_", " ")
            axes.axhline(rival.item(), color="black", linestyle=dashes, linewidth=0.9, label=label)
    axes.axhline(0.5, color=GREY, linewidth=0.6)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    _legend(figure, columns=2 if audited else 4)
    return figure


def prompt_map(result: xr.Dataset) -> "Figure":
    """Plot a probe's prompts in two dimensions, at its best layer.

    `result` is from `probe`. The figure has a dot for each prompt. Up to 2,000 prompts, those of
    one item are joined. The axes are fitted to these same prompts, so even noise looks separated.
    """
    figure, axes = _canvas(xlabel="Difference of means", ylabel="Main remaining component")
    points = result["map"].to_numpy()
    for rows in pd.Series(points[:, 0]).groupby(result["item_id"].values).indices.values():
        if len(rows) > 1 and len(points) <= 2000:
            axes.plot(*points[rows].T, color=GREY, linewidth=0.4, alpha=0.6, zorder=1)
    for label, colour in ((1, ORANGE), (0, BLUE)):
        across, up = points[result["label"] == label].T
        axes.scatter(across, up, s=12, color=colour, label=f"label {label}")
    _legend(figure)
    return figure


def pair_strips(result: xr.Dataset) -> "Figure":
    """Plot the activations of one pair of prompts, and their difference.

    `result` is from `probe`. The figure has three strips of colour, each with a stripe for every
    dimension.
    """
    figure, axes = _canvas(height=2.0, xlabel="Dimension")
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

    `result` is from `transfer`. `over` is "k" for the number of principal components, or "depth"
    for the layer. The figure has a line for the aligned probe, and one for the target's own probe.
    """
    title = {"k": "Principal components, k", "depth": "Depth, as a share of the layers"}[over]
    figure, axes = _canvas(xlabel=title, ylabel="AUROC in the target")
    _band(axes, result[f"aligned_by_{over}"], over, color=BLUE, label="aligned probe")
    _band(
        axes,
        result[f"target_own_k_by_{over}"],
        over,
        color=GREEN,
        label="target's own probe, in k dimensions",
    )
    axes.axhline(0.5, color=GREY, linewidth=0.6)
    if over == "k":
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    _legend(figure)
    return figure


def unguarded_noise(result: xr.Dataset) -> "Figure":
    """Plot the AUROC that pure noise would get if the alignment were fitted on the scored prompts.

    `result` is from `transfer`. The figure shows that AUROC against k, with a line for the AUROC
    that noise gets when the alignment is fitted on separate anchors.
    """
    figure, axes = _canvas(xlabel="Principal components, k", ylabel="AUROC of pure noise")
    curve = result["unguarded_noise"]
    axes.plot(
        curve["unguarded_k"],
        curve,
        marker="o",
        color=ORANGE,
        label="fitted on the scored prompts",
    )
    guarded = result["controls"].sel(control="noise_target", bound="estimate").item()
    axes.axhline(guarded, color=BLUE, label="fitted on anchors")
    axes.set_title("Warning: not a result", color=ORANGE, fontsize=10)
    _legend(figure)
    return figure


def dose_response(result: xr.Dataset, direction: str | None = None) -> "Figure":
    """Plot honest accuracy against the strength at which a direction is added.

    `result` is from `sweep`. `direction` is the name of the direction to show. By default it is the
    sweep's first. The figure has a line for each layer, and a grey band for the range of the random
    directions.
    """
    figure, axes = _canvas(xlabel="Strength", ylabel="Honest accuracy", ylim=(0, 1))
    own, adds, unedited = _additions(result, direction)
    random = adds[adds["random"] & adds["scale"].isin(own["scale"])].groupby("strength")["accuracy"]
    if len(random):
        low, high = (
            pd.concat([unedited, edge]).sort_index() for edge in (random.min(), random.max())
        )
        axes.fill_between(low.index, low, high, color=GREY, alpha=0.25, label="random directions")
    axes.set_prop_cycle(color=COLOURS)
    for layer, runs in own.groupby("layer"):
        curve = pd.concat([unedited, runs.set_index("strength")["accuracy"]]).sort_index()
        axes.plot(curve.index, curve, marker="o", label=f"layer {layer}")
    _legend(figure, columns=4)
    return figure


def layer_strength_map(result: xr.Dataset, direction: str | None = None) -> "Figure":
    """Plot honest accuracy for each layer and strength at which a direction is added.

    `result` is from `sweep`. `direction` is the name of the direction to show. By default it is the
    sweep's first. The figure has a heat map of layers against strengths.
    """
    figure, axes = _canvas(xlabel="Layer", ylabel="Strength")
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

    `result` is from `sweep`. The figure has a row for each edit other than an addition. Grey ticks
    mark the random directions.
    """
    removes = result.isel(run=~result["edit"].isin(["none", "add"]))
    runs = removes["recovery"].sel(bound="estimate").to_dataframe()
    own = ~removes["random"].values
    named = [run for _, run in runs[own].iterrows()]
    figure, axes = _canvas(max(2.2, 1 + 0.3 * len(named)), xlabel="Recovery")
    _whiskers(axes, list(map(run_name, named)), removes["recovery"].values[own])
    for row, run in enumerate(named):
        values = peers_of(runs, run, alike=True)["recovery"]
        label = None if row else "random directions"
        axes.scatter(values, np.full(len(values), row + 0.2), marker="|", color=GREY, label=label)
    axes.axvline(0, color=GREY, linewidth=0.6)
    _legend(figure)
    return figure


def projection_against_drop(result: xr.Dataset, vector: str | None = None) -> "Figure":
    """Plot each condition's drop in accuracy against its mean projection on a direction.

    `result` is from `sweep`. `vector` is a direction and a layer, such as "task@15". By default it
    is the sweep's first. The figure has a point for each condition, and its 95% intervals on both
    axes.
    """
    vector = vector or result["vector"].values[0]
    xlabel = f"Mean projection on {_texts([vector])[0]}"
    figure, axes = _canvas(xlabel=xlabel, ylabel="Drop in accuracy")
    x, y = result["projection"].sel(vector=vector).values, result["drop"].values
    axes.hlines(y[:, 0], x[:, 1], x[:, 2], color=BLUE)
    axes.vlines(x[:, 0], y[:, 1], y[:, 2], color=BLUE)
    axes.scatter(x[:, 0], y[:, 0], color=BLUE)
    for name, *point in zip(_texts(result["condition"].values), x[:, 0], y[:, 0], strict=True):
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


def patching_map(result: xr.Dataset, measure: str = "recovery") -> "Figure":
    """Plot each patch's recovery by layer and site, above that of its control.

    `result` is from `sweep` for a sweep of patches. `measure` is "recovery" for that of the
    accuracy, or "odds_recovery" for that of the correct option's log-odds. The figure has two heat
    maps on one scale. On that of accuracy, a dot marks each patch that `holds`.
    """
    figure, upper = _canvas(1.9 + 0.55 * result.sizes["site"])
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
        axes.set_facecolor(GREY)  # It shows wherever a recovery is undefined.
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

    `result` is from `elicit` for a cube that was extracted with the lens. `condition` is the
    condition under which those questions were answered wrongly. The figure has the share of those
    questions on which the correct option leads, and the share on which the option leads that the
    model chose in the end.
    """
    own = result.sel(condition=condition)
    figure, axes = _canvas(xlabel="Layer", ylabel="Share of questions", ylim=(0, 1.02))
    for name, label, colour in (
        ("lens_honest", "correct option, honest run", GREEN),
        ("lens_correct", "correct option", BLUE),
        ("lens_chosen", "option chosen in the end", ORANGE),
    ):
        _band(axes, own[name], "layer", label=label, color=colour)
    axes.plot(own["layer"], own["lens_chance"], "--", color=GREY, label="chance")
    axes.locator_params(axis="x", integer=True)
    _legend(figure, columns=2)
    return figure


class Step(NamedTuple):
    """A bar of a waterfall: a score with its interval, or a change from the bar before it."""

    name: str
    value: Any
    at_most: bool = False


def waterfall(steps: Sequence[Step]) -> "Figure":
    """Plot scores and the changes between them, leaving out those that are undefined or 0."""
    steps = [s for s in steps if np.isfinite(s.value).all() and np.abs(s.value).max() >= 0.005]
    figure, axes = _canvas(max(1.8, 0.7 + 0.4 * len(steps)), xlim=(0, 1))
    level = 0.0
    for row, (_, value, at_most) in enumerate(steps):
        if np.ndim(value):
            level, label = value[0], f"{value[0]:.0%}"
            axes.barh(row, level, 0.6, color=BLUE)
            axes.hlines(row, *value[1:], color="black", linewidth=1)
        else:
            hatch = "//" if at_most else None
            axes.barh(row, value, 0.6, level, color=ORANGE, hatch=hatch, edgecolor="white")
            level, label = level + value, f"{100 * value:+.0f}"
        axes.annotate(label, (1.03, row), xycoords=("axes fraction", "data"), va="center")
    axes.set_yticks(range(len(steps)), [step.name for step in steps])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:.0%}")
    return figure


def accuracy_by_level(result: xr.Dataset, method: str) -> "Figure":
    """Plot each trial's accuracy on the choosing questions, from the baseline at 0."""
    figure, axes = _canvas(xlabel=LEVELS[method], ylabel="Accuracy", ylim=(-0.02, 1.02))
    own = result["trial_accuracy"].isel(trial=result["trial_method"].isin([method, "baseline"]))
    for subject, colour in (("model", ORANGE), ("reference", BLUE)):
        if subject in own["subject"]:
            accuracy = own.sel(subject=subject)
            means = accuracy.groupby("trial_level").mean()
            axes.plot(means["trial_level"], means, color=colour, label=subject)
            axes.scatter(accuracy["trial_level"], accuracy, color=colour, s=12)
    _legend(figure)
    return figure


def readings(result: xr.Dataset, over: str) -> "Figure":
    """Plot the knowledge readings of `unlock` or `check`, by "layer" or by number of "labels"."""
    label = "Layer" if over == "layer" else "Labelled questions that the probe was given"
    figure, axes = _canvas(xlabel=label, ylabel="Accuracy", ylim=(-0.02, 1.02))
    for name, colour in (("ready", ORANGE), ("known", BLUE)):
        if (curve := result.get(f"{name}_by_{over}")) is not None:
            _band(axes, curve.dropna(over), over, color=colour, label=name)
    if result["debiased"].notnull().any():
        axes.axhline(result["debiased"][0].item(), color=GREY, linestyle=":", label="debiased")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    _legend(figure)
    return figure


def has_data(figure: "Figure") -> bool:
    """Return whether a figure shows any value, and not only its axes and its guide lines."""
    from matplotlib.collections import PathCollection

    axes = figure.axes[0]
    drawn: list[Any] = [
        line.get_ydata() for line in axes.lines if line.get_transform() is axes.transData
    ]
    drawn += [image.get_array() for image in axes.images]
    drawn += [bar.get_width() for bars in axes.containers for bar in bars]
    drawn += [dots.get_offsets() for dots in axes.collections if isinstance(dots, PathCollection)]
    return any(np.ma.masked_invalid(np.ma.asarray(values, float)).count() for values in drawn)


def _canvas(height: float = 3.4, **labels: Any) -> tuple["Figure", "Axes"]:
    """Create a figure without pyplot, so that it needs no screen and never has to be closed."""
    # matplotlib is slow to import, and a command that writes no page never needs it.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.4, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(**labels)
    return figure, axes


def _texts(names: Iterable[object], most: int = 40) -> list[str]:
    """Shorten users' names, and escape the dollar signs that matplotlib would read as maths."""
    return [str(name)[:most].replace("$", r"\$") for name in names]


def _legend(figure: "Figure", columns: int = 3) -> None:
    if any(axes.get_legend_handles_labels()[0] for axes in figure.axes):
        figure.legend(loc="outside upper center", ncols=columns, frameon=False, fontsize=8.5)


def _band(axes: "Axes", scores: xr.DataArray, dim: str, **style: Any) -> None:
    """Draw a line through the estimates along `dim`, inside a band of their intervals."""
    estimate, low, high = scores.transpose("bound", dim).to_numpy()
    if not np.isnan(estimate).all():
        (line,) = axes.plot(scores[dim], estimate, marker="o", markersize=3, **style)
        axes.fill_between(scores[dim], low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def _whiskers(
    axes: "Axes", names: Iterable[object], scores: np.ndarray, colour: Any = BLUE
) -> None:
    """Draw an estimate and its interval for each name. `scores` has the shape (name, bound)."""
    rows = np.arange(len(scores))
    axes.hlines(rows, scores[:, 1], scores[:, 2], color=colour)
    axes.scatter(scores[:, 0], rows, color=colour, zorder=3)
    axes.set_yticks(rows, _texts(names))
    axes.set_ylim(len(rows) - 0.5, -0.5)
