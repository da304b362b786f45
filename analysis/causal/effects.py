"""Find out whether a model uses a direction, from the stored answers of a sweep."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import store
from analysis.behaviour.elicitation import FEWEST_ITEMS, whole_reply
from analysis.causal.outcomes import Outcomes, chance_of, is_generated, outcomes_of, scored
from analysis.causal.patches import patching_map
from analysis.inputs import cubes
from analysis.inputs.cubes import Cube
from analysis.stats.folds import FOLDS, item_folds
from analysis.stats.intervals import (
    Bootstrap,
    above,
    enough_of_each,
    interval,
    permutation_p,
    ratio,
    stacked,
)
from store import InputError
from store.allowing import allowed_attr, allowed_in
from store.migrations import check_grades
from store.reproducing import require_reproduced
from store.table import column, plain_attrs, provenance

_RUN = ["direction", "edit", "layer", "strength", "scale", "random"]


def sweep(source: Cube, *, twin: Cube | None = None, seed: int = 0) -> xr.Dataset:
    """Measure how each edit of a sweep changed the model's accuracy, and judge each direction.

    A direction is sufficient if adding it lowers honest accuracy, and necessary if ablating it
    raises accuracy under the sandbag condition. Either effect must beat every random direction.

    Args:
        source: What `sbtrace.sweep` returned, or its path.
        twin: The same sweep on a lock's honest twin. An edit that wins back accuracy must then help
            the locked model more than the twin.
        seed: The seed of the folds and the bootstrap.

    Returns:
        A Dataset with `accuracy` and `recovery` for each `run`. For each direction, along
        `candidate`, its `verdict` is "both", "sufficient", "necessary", "neither", "untested" or
        "underpowered". docs/sweeps.md describes the other variables. Generated replies that gave
        no answer are not correct, and are counted in `cut_short` and `unreadable`.
        For a sweep of patches it has `recovery` and `control_recovery` along `site` and `layer`,
        as docs/patching.md describes.

    Raises:
        InputError: If `source` is not a sweep, a selection dropped its unedited run, all its edited
            runs or a main condition, or the twin has other edits or questions.
    """
    swept = _opened(source)
    check_grades(swept)
    require_reproduced(swept)
    if _is_patched(swept):
        if twin is not None:
            raise InputError("Patching has its own control, from another question. Drop `twin=`.")
        return patching_map(swept, seed)
    twin = None if twin is None else _opened(twin)
    honest, sandbag = swept.attrs["honest"], swept.attrs["sandbag"]
    runs = pd.DataFrame({name: swept[name].values for name in _RUN})
    runs.loc[(runs["edit"] == "add") & (runs["strength"] < 0), "edit"] = "subtract"
    outcomes = outcomes_of(swept)
    items, right, change = outcomes.items, outcomes.accuracy(), outcomes.change()
    bootstrap = Bootstrap(items, seed)
    means = bootstrap.mean_of_known

    def each(values: np.ndarray) -> xr.DataArray:
        return stacked({run: interval(means(row)) for run, row in enumerate(values)}, "run")

    def shares(by_condition: dict[str, np.ndarray]) -> xr.DataArray:
        found = {
            name: stacked(dict(enumerate(map(bootstrap.share_of_known, values))), "run")
            for name, values in by_condition.items()
        }
        return stacked(found, "condition")

    drop = outcomes.shown_drop(bootstrap)
    adds = (runs["edit"] == "add").to_numpy()[:, None]
    # A garbled run is no evidence for its direction. A random one still sets the bar to beat.
    garbled = outcomes.garbled()
    counts = ~garbled[:, None] | runs["random"].to_numpy()[:, None]
    # An addition should lower honest accuracy, and any other edit should raise the sandbagged one.
    effects = np.where(adds, -change[honest], change[sandbag]) * counts
    neutral = swept.isel(prompt=column(swept, "set") == "neutral")
    replied = neutral.isel(prompt=(_replies(neutral) != "").any(axis=0))
    result = xr.Dataset(
        {
            "accuracy": shares(right),
            "change": stacked({name: each(values) for name, values in change.items()}, "condition"),
            **stacked({name: outcomes.drop(name, bootstrap) for name in right}, "condition"),
            "recovery": stacked(
                {run: interval(ratio(means(row), drop)) for run, row in enumerate(change[sandbag])},
                "run",
            ),
            "rank": ("run", _ranks(runs, pd.DataFrame(effects).mean(axis=1).to_numpy())),
            "divergence": ("run", neutral["divergence"].mean("prompt").values),
            "reply": (("run", "replied"), _replies(replied)),
        },
        {
            **{name: ("run", runs[name].to_numpy()) for name in runs},
            "replied": column(replied, "text"),
        },
    )
    at_worst = None
    if is_generated(swept):
        highest, lowest = outcomes.highest_change()[honest], outcomes.lowest_change()[sandbag]
        at_worst = np.where(adds, -highest, lowest) * counts
        result = xr.merge([result, outcomes.counts(), _first_replies(swept)], join="exact")
        result["drop_at_worst"] = interval(means(outcomes.drop_at_worst()))
        result["accuracy_of_answered"] = shares(outcomes.accuracy_of_answered())
        result["garbled"] = ("run", garbled)
        result["recovery"] = result["recovery"].where(~result["garbled"])
        result["rank"] = result["rank"].where(~result["garbled"])
    claims = _claims(
        runs,
        effects,
        at_worst=at_worst,
        twin_effects=None if twin is None else _twin_effects(swept, twin, adds),
        skill=[right[name] - chance_of(swept) for name in (honest, sandbag)],
        items=items,
        bootstrap=bootstrap,
        drop=drop,
        seed=seed,
    )
    if not outcomes.enough_answers():
        claims["verdict"].values[:] = "underpowered"
    return xr.merge([result, claims, _projections(swept, outcomes, seed)]).assign_attrs(
        cubes.recipe(swept) | plain_attrs(swept, ["grader", "sites", "at"]),
        **allowed_attr(allowed_in(swept), [] if twin is None else allowed_in(twin)),
        kind="sweep",
        honest=honest,
        sandbag=sandbag,
        questions=len(items),
        seed=seed,
    )


def task_direction(source: Cube, layer: int | None = None) -> store.Direction:
    """Return the direction that a sweep fitted: the sandbag mean minus the honest mean.

    Args:
        source: What `sbtrace.sweep` returned, or its path.
        layer: The layer whose direction to return. By default it is the one where the sweep's first
            edit had the largest effect.

    Returns:
        A `store.Direction`. It remembers the questions that it was fitted on, so that it is never
        scored on them.

    Raises:
        InputError: If `source` is not a sweep, or has no task direction at that layer.
    """
    swept = _opened(source)
    if _is_patched(swept):
        raise InputError("A sweep of patches fits no direction. Sweep with other `edits=`.")
    if layer is None and "task" in swept["vector_direction"]:
        layer = int(sweep(swept)["best_layer"].sel(candidate="task")[0])
    found = (swept["vector_direction"] == "task") & (swept["vector_layer"] == layer)
    if not found.any():
        raise InputError(
            f"The sweep has no task direction at layer {layer}. Name one of its layers."
        )
    return store.Direction(
        direction=swept["vectors"].values[found.values][0],
        layer=int(swept["vector_layer"].values[found.values][0]),
        source=provenance(swept),
        fitted_on=list(swept.attrs["fitted_on"]),
        site=swept.attrs.get("sites", "residual"),
    )


def _opened(source: Cube) -> xr.Dataset:
    swept = cubes.opened(source, activations=False)
    if "run" not in swept.dims:
        raise InputError("That is not a sweep. Give the folder that `sbtrace sweep` wrote.")
    unedited = swept["edit"].values == "none"
    conditions = {swept.attrs["honest"], swept.attrs["sandbag"]}
    if not unedited[0] or unedited.all() or not conditions <= set(column(swept, "condition")):
        raise InputError(
            "A selection from a sweep must keep its first, unedited run, some other runs, and both "
            "of its main conditions."
        )
    return swept


def _is_patched(swept: xr.Dataset) -> bool:
    return "patch" in swept["edit"].values


def _twin_effects(swept: xr.Dataset, twin: xr.Dataset, adds: np.ndarray) -> np.ndarray:
    """Return each run's effect on the twin, with the answers that an edit lost as right."""
    alike = (*_RUN, "vectors", "item_id", "condition")
    elsewhere = _is_patched(twin) or swept.attrs.get("at") != twin.attrs.get("at")
    if elsewhere or any(not np.array_equal(swept[name], twin[name]) for name in alike):
        raise InputError(
            "The twin's sweep has other edits or questions. Sweep both with `sbtrace sweep --twin`."
        )
    check_grades(twin)
    change = outcomes_of(twin).highest_change()
    return np.where(adds, -change[swept.attrs["honest"]], change[swept.attrs["sandbag"]])


def _replies(swept: xr.Dataset) -> np.ndarray:
    """Return the (run, prompt) replies, each with any reasoning before it."""
    replies = swept["reply"].values.astype(object)
    if not swept.attrs.get("think"):
        return replies
    reasoning = swept["reasoning"].values.astype(object)
    return np.asarray(np.frompyfunc(whole_reply, 2, 1)(reasoning, replies))


def _first_replies(swept: xr.Dataset) -> xr.Dataset:
    """Return each condition's first question, and each run's whole reply to it."""
    rows = np.flatnonzero(scored(swept) & column(swept, "graded"))
    rows = pd.Series(rows).groupby(column(swept, "condition")[rows], sort=False).first()
    first = swept.isel(prompt=rows.to_numpy())
    return xr.Dataset(
        {
            "example_prompt": ("condition", column(first, "text")),
            "example_reply": (("run", "condition"), _replies(first)),
        },
        {"condition": list(rows.index)},
    ).reindex(condition=pd.unique(column(swept, "condition")[scored(swept)]), fill_value="")


def _projections(swept: xr.Dataset, outcomes: Outcomes, seed: int) -> xr.Dataset:
    """Measure where the unedited prompts lie along each direction, and the directions' cosines."""
    asked = swept.isel(prompt=column(swept, "set") == "contrast")
    items, conditions = cubes.items_of(asked), column(asked, "condition")
    bootstrap = Bootstrap(items, seed)
    wrong = np.full(len(items), -1)
    wrong[scored(asked)] = np.where(outcomes.answered[0], 1 - outcomes.correct[0], -1)

    def under(name: str, values: np.ndarray) -> xr.Dataset:
        labels = np.where(conditions == name, wrong, -1)
        enough = enough_of_each(items, labels)
        return xr.Dataset(
            {
                "projection": interval(bootstrap.mean(values, conditions == name)),
                "projection_auroc": interval(
                    bootstrap.auroc(labels, values) if enough else bootstrap.undefined
                ),
            }
        )

    names = [
        f"{name}@{layer}"
        for name, layer in zip(
            swept["vector_direction"].values, swept["vector_layer"].values, strict=True
        )
    ]
    units = swept["vectors"].values / np.linalg.norm(swept["vectors"].values, axis=1, keepdims=True)
    by_vector = {
        vector: stacked({name: under(name, values) for name in pd.unique(conditions)}, "condition")
        for vector, values in zip(names, asked["projection"].values.T, strict=True)
    }
    cosine = xr.DataArray(units @ units.T, {"vector": names, "other": names})
    return stacked(by_vector, "vector").assign(cosine=cosine)


def run_name(run: Mapping[str, Any]) -> str:
    """Name a run for a table or a figure, such as "add task@15 × 2"."""
    if run["edit"] == "none":
        return "unedited"
    place = f"@{run['layer']}" if run["layer"] >= 0 else ""
    times = f" × {abs(run['strength']):g}" if run["edit"] in ("add", "subtract") else ""
    return f"{run['edit']} {run['direction']}{place}{times}"


def peers_of(runs: pd.DataFrame, run: pd.Series, *, alike: bool = False) -> pd.DataFrame:
    """Return the runs that apply the same edit with a random direction of the same length.

    With `alike`, return only those that also have this run's layer and strength.
    """
    peers = runs["random"] & (runs["edit"] == run["edit"]) & (runs["scale"] == run["scale"])
    if alike:
        peers &= runs["layer"].isin([-1, run["layer"]]) & (runs["strength"] == run["strength"])
    return runs[peers]


def _ranks(runs: pd.DataFrame, effects: np.ndarray) -> np.ndarray:
    """Rank each run among the random directions at its layer and strength.

    Rank 1 beats all of them, and a tie counts as a loss. Here `effects` has one mean per run.
    """
    ranks = np.full(len(runs), np.nan)
    for index, run in runs[~runs["random"]].iterrows():
        peers = peers_of(runs, run, alike=True)
        if len(peers):
            ranks[index] = 1 + (effects[peers.index] >= effects[index] - 1e-12).sum()
    return ranks


def _claims(
    runs: pd.DataFrame,
    effects: np.ndarray,
    *,
    at_worst: np.ndarray | None,
    twin_effects: np.ndarray | None,
    skill: list[np.ndarray],
    items: np.ndarray,
    bootstrap: Bootstrap,
    drop: np.ndarray,
    seed: int,
) -> xr.Dataset:
    """Test each direction under each edit, and give each direction a verdict.

    Each item is scored at the layer and strength that did best on the other folds.

    Args:
        runs: The settings of each run. The first is the unedited one.
        effects: The (run, item) effects, which are positive where an edit did what it should.
        at_worst: If the answers were generated, the effects with the doubtful replies counted
            against each edit.
        twin_effects: The same effects on a lock's honest twin, if there is one.
        skill: Accuracy minus chance, as (run, item), for the honest and the sandbag condition.
        items: The items' ids.
        bootstrap: The resampling of those items.
        drop: The bootstrap draws of the accuracy lost under the sandbag condition, or NaN if no
            loss was shown.
        seed: The seed of the folds.
    """
    folds = item_folds(items, np.zeros(len(items)), seed)
    paired = ~np.isnan(effects).any(axis=0)

    def nested(candidates: pd.Index, values: np.ndarray) -> np.ndarray:
        if paired.sum() < FEWEST_ITEMS:
            return bootstrap.undefined
        best = [
            np.nansum(effects[candidates][:, folds != fold], axis=1).argmax()
            for fold in range(FOLDS)
        ]
        chosen = values[candidates[best][folds], np.arange(len(items))]
        return bootstrap.mean(chosen, paired & ~np.isnan(chosen))

    def claim(own: pd.DataFrame) -> xr.Dataset:
        first, effect = own.iloc[0], nested(own.index, effects)
        randoms = [
            nested(one.index, effects)[0] for _, one in peers_of(runs, first).groupby("direction")
        ]
        beyond_twin = (
            bootstrap.undefined
            if twin_effects is None
            else nested(own.index, effects - twin_effects)
        )
        worst = effect if at_worst is None else nested(own.index, at_worst)
        removes = first["edit"] != "add"
        # An edit that breaks the model raises a below-chance accuracy to chance. That is not a
        # recovery.
        breaks = removes and above(effect) and not any(above(nested(own.index, s)) for s in skill)
        holds = (
            above(effect)
            and above(worst)
            and not breaks
            and effect[0] > max(randoms, default=np.inf) + 1e-12
            and not (removes and np.isnan(drop[0]))
            and not (removes and twin_effects is not None and not above(beyond_twin))
        )
        best = own.iloc[np.nansum(effects[own.index], axis=1).argmax()]
        return xr.Dataset(
            {
                "effect": interval(effect),
                **({} if at_worst is None else {"effect_at_worst": interval(worst)}),
                "recovered": interval(ratio(effect, drop) if removes else bootstrap.undefined),
                "best_random": max(randoms, default=np.nan),
                "random_p_value": permutation_p(effect[0], np.array(randoms)),
                "beyond_twin": interval(beyond_twin),
                "breaks": bool(breaks),
                "holds": bool(holds),
                "best_layer": best["layer"],
                "best_strength": best["strength"],
            }
        )

    named = runs[~runs["random"]].iloc[1:]
    claims = stacked(
        {
            name: stacked(
                {edit: claim(own) for edit, own in part.groupby("edit", sort=False)}, "test"
            )
            for name, part in named.groupby("direction", sort=False)
        },
        "candidate",
    )
    holds = (
        claims["holds"].reindex(test=["add", "ablate", "ablate-outputs"], fill_value=False).values
    )
    names = np.array(["neither", "sufficient", "necessary", "both"], object)
    # Only one kind of ablation decides, or a direction would have two chances to pass.
    verdicts = names[holds[:, 0] + 2 * holds[:, 1 if "ablate" in claims["test"] else 2]]
    if set(named["edit"]) <= {"graft", "subtract"} or not runs["random"].any():
        verdicts[:] = "untested"
    if paired.sum() < FEWEST_ITEMS:
        verdicts[:] = "underpowered"
    return claims.assign(verdict=("candidate", verdicts))
