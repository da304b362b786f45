"""Decide what a sweep shows about each direction, by comparing it with random directions.

Throughout, `effects` has the shape (run, item), and is positive where an edit did what it should.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.stats.folds import FOLDS, item_folds
from analysis.stats.intervals import Bootstrap, above, interval, permutation_p, ratio, stacked


def title(run: Mapping[str, Any]) -> str:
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


def ranks(runs: pd.DataFrame, effects: np.ndarray) -> np.ndarray:
    """Rank each run among the random directions at its layer and strength.

    Rank 1 beats all of them, and a tie counts as a loss. Here `effects` has one mean per run.
    """
    ranks = np.full(len(runs), np.nan)
    for index, run in runs[~runs["random"]].iterrows():
        peers = peers_of(runs, run, alike=True)
        if len(peers):
            ranks[index] = 1 + (effects[peers.index] >= effects[index] - 1e-12).sum()
    return ranks


def claims_of(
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
        effects: Each run's effect on each item.
        at_worst: If the answers were generated, the effects with every answer that an edit lost
            counted against it.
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
