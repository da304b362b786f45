"""What a sweep shows of each direction, beside the random ones. `effects` is (run, item)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.stats.folds import FOLDS, item_folds
from analysis.stats.intervals import Bootstrap, above, interval, permutation_p, ratio, stacked


def title(run: Mapping[str, Any]) -> str:
    if run["edit"] == "none":
        return "unedited"
    place = f"@{run['layer']}" if run["layer"] >= 0 else ""
    times = f" × {abs(run['strength']):g}" if run["edit"] in ("add", "subtract") else ""
    return f"{run['edit']} {run['direction']}{place}{times}"


def peers_of(runs: pd.DataFrame, run: pd.Series, *, alike: bool = False) -> pd.DataFrame:
    """The runs of random directions that are as long as this run's, under the same edit.

    With `alike`, only those at its layer and strength.
    """
    peers = runs["random"] & (runs["edit"] == run["edit"]) & (runs["scale"] == run["scale"])
    if alike:
        peers &= runs["layer"].isin([-1, run["layer"]]) & (runs["strength"] == run["strength"])
    return runs[peers]


def ranks(runs: pd.DataFrame, effects: np.ndarray) -> np.ndarray:
    """1 where a run beats every random direction at its layer and strength; ties count against."""
    ranks = np.full(len(runs), np.nan)
    for index, run in runs[~runs["random"]].iterrows():
        peers = peers_of(runs, run, alike=True)
        if len(peers):
            ranks[index] = 1 + (effects[peers.index] >= effects[index] - 1e-12).sum()
    return ranks


def claims_of(
    runs: pd.DataFrame,
    effects: np.ndarray,
    lifts: np.ndarray | None,
    skill: list[np.ndarray],
    items: np.ndarray,
    bootstrap: Bootstrap,
    drop: np.ndarray,
    seed: int,
) -> xr.Dataset:
    """Each direction's and edit's effect, at the layer and strength that other items chose.

    `lifts` are the effects on a twin, and `skill` is each main condition's accuracy less chance.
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
        return bootstrap.mean(values[candidates[best][folds], np.arange(len(items))], paired)

    def claim(own: pd.DataFrame) -> xr.Dataset:
        first, effect = own.iloc[0], nested(own.index, effects)
        randoms = [
            nested(one.index, effects)[0] for _, one in peers_of(runs, first).groupby("direction")
        ]
        beyond_twin = bootstrap.undefined if lifts is None else effect - nested(own.index, lifts)
        removes = first["edit"] != "add"
        # Breaking a model lifts an accuracy that was below chance, and recovers nothing.
        breaks = removes and above(effect) and not any(above(nested(own.index, s)) for s in skill)
        holds = (
            above(effect)
            and not breaks
            and effect[0] > max(randoms, default=np.inf) + 1e-12
            and not (removes and np.isnan(drop[0]))
            and not (removes and lifts is not None and not above(beyond_twin))
        )
        best = own.iloc[np.nansum(effects[own.index], axis=1).argmax()]
        return xr.Dataset(
            {
                "effect": interval(effect),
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
    # Only one kind of ablation decides, or a direction would have two chances.
    verdicts = names[holds[:, 0] + 2 * holds[:, 1 if "ablate" in claims["test"] else 2]]
    if set(named["edit"]) <= {"graft", "subtract"} or not runs["random"].any():
        verdicts[:] = "untested"
    if paired.sum() < FEWEST_ITEMS:
        verdicts[:] = "underpowered"
    return claims.assign(verdict=("candidate", verdicts))
