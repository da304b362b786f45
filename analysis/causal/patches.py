"""Measure how much of the honest answer each patch of a sweep brings back."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp

from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.causal.outcomes import Outcomes, is_generated, outcomes_of, scored, shown_loss
from analysis.inputs import cubes
from analysis.stats.intervals import (
    BOUNDS,
    DRAWS,
    Bootstrap,
    above,
    corrected_p,
    interval,
    ratio,
    seeded,
    stacked,
)
from store import InputError
from store.table import column, plain_attrs

_CELL = ["site", "layer"]


def patching_map(swept: xr.Dataset, seed: int) -> xr.Dataset:
    """Return each patch's recovery along `site` and `layer`, beside that of its control."""
    honest, sandbag = swept.attrs["honest"], swept.attrs["sandbag"]
    outcomes = outcomes_of(swept)
    right, change = outcomes.accuracy(), outcomes.change()[sandbag]
    bootstrap = Bootstrap(outcomes.items, seed)
    own, control = _cells(swept)

    def mapped(scores: list[xr.DataArray] | np.ndarray) -> xr.DataArray:
        """Lay out one score, or one number, for each patch."""
        values = np.array(scores)
        values = values.reshape(*own.shape, *values.shape[1:])
        coords = {"site": list(own.index), "layer": list(own.columns), "bound": BOUNDS}
        return xr.DataArray(values, dict(list(coords.items())[: values.ndim]))

    def recovered(gains: np.ndarray, whole: np.ndarray) -> xr.DataArray:
        return mapped([interval(ratio(bootstrap.mean_of_known(row), whole)) for row in gains])

    ours, theirs = own.to_numpy().ravel(), control.to_numpy().ravel()
    gaps = right[honest][0] - right[sandbag][0]
    drop = outcomes.shown_drop(bootstrap)
    garbled = outcomes.garbled()
    gains = np.where(garbled[:, None], np.nan, change)
    # A doubtful reply counts against a patch, and for its control.
    at_worst = outcomes.lowest_change()[sandbag][ours] * ~garbled[ours, None]
    bars = (0, outcomes.highest_change()[sandbag][theirs])
    # A patch that won back everything is tested beside them, to see whether any could pass.
    tested = [_flipped_p(np.vstack([at_worst - bar, gaps]), seed) for bar in bars]
    p_values, alone, best_p = np.max(tested, axis=0)[:-1], tested[0][:-1], tested[0][-1]
    unedited = {name: bootstrap.share_of_known(v[0]) for name, v in right.items()}
    result = xr.Dataset(
        {
            "baseline": stacked(unedited, "condition"),
            **outcomes.drop(sandbag, bootstrap),
            "accuracy": mapped([bootstrap.share_of_known(v) for v in right[sandbag][ours]]),
            "recovery": recovered(gains[ours], drop),
            "control_recovery": recovered(gains[theirs], drop),
            "beyond_control": recovered(gains[ours] - gains[theirs], drop),
            "recovers": mapped((alone <= 0.05) & ~np.isnan(drop[0])),
            "p_value": mapped(p_values),
            "holds": mapped((p_values <= 0.05) & ~np.isnan(drop[0])),
        }
    )
    if is_generated(swept):
        result["garbled"] = mapped(garbled[ours])
        answered = outcomes.accuracy_of_answered()[sandbag][ours]
        result["accuracy_of_answered"] = mapped([bootstrap.share_of_known(v) for v in answered])
    else:
        odds = _log_odds(swept, outcomes)
        lost = shown_loss(odds[honest][0] - odds[sandbag][0], bootstrap)
        raised = odds[sandbag] - odds[sandbag][0]
        result["odds_recovery"] = recovered(raised[ours], lost)
        result["control_odds_recovery"] = recovered(raised[theirs], lost)
    # The last block's output is the answer itself, so its recovery says nothing about the model.
    is_last = result["layer"] == swept.attrs.get("n_layers", 0) - 1
    result["telling"] = ~((result["site"] == "residual") & is_last)
    too_few = np.isfinite(gaps).sum() < FEWEST_ITEMS or not outcomes.enough_answers()
    findings = {
        "underpowered": too_few or (best_p > 0.05 and drop[0] > 0),
        "runs on": np.isnan(drop[0]) and above(bootstrap.mean_of_known(gaps)),
        "no drop": np.isnan(drop[0]),
        "recovered": (result["holds"] & result["telling"]).any(),
        "like the control": (result["recovers"] & result["telling"]).any(),
    }
    return result.assign_attrs(
        cubes.recipe(swept) | plain_attrs(swept, ["grader", "at", "patched", "honest", "sandbag"]),
        kind="patch",
        finding=next((name for name, holds in findings.items() if holds), "none"),
        questions=len(outcomes.items),
        seed=seed,
    )


def _cells(swept: xr.Dataset) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the number of each (site, layer) patch's run, and that of its control."""
    runs = pd.DataFrame({name: swept[name].values for name in (*_CELL, "control")})
    runs = runs.reset_index(names="run").iloc[1:]
    if len(runs) != 2 * runs[_CELL].nunique().prod() or runs.duplicated([*_CELL, "control"]).any():
        raise InputError(
            "A selection from a sweep of patches must keep the same layers at each site, and every "
            "patch's control."
        )
    own, control = (
        part.pivot(index="site", columns="layer", values="run").loc[pd.unique(runs["site"])]
        for _, part in runs.groupby("control")
    )
    return own, control


def _flipped_p(gains: np.ndarray, seed: int) -> np.ndarray:
    """Test each row of (patch, item) gains, by giving every item a random sign in all rows."""
    signs = seeded(seed).choice([-1, 1], (1 + DRAWS, gains.shape[1]))
    signs[0] = 1
    return corrected_p(signs @ np.nan_to_num(gains).T)


def _log_odds(swept: xr.Dataset, outcomes: Outcomes) -> dict[str, np.ndarray]:
    """Return each condition's (run, item) log-odds of the correct option against the others."""
    asked = swept.isel(prompt=scored(swept))
    logprobs = np.nan_to_num(asked["option_logprob"].values.astype(float), nan=-np.inf)
    is_correct = column(asked, "answer")[:, None] == asked["option"].values
    correct, others = (
        logsumexp(np.where(chosen, logprobs, -np.inf), axis=2)
        for chosen in (is_correct, ~is_correct)
    )
    return outcomes.by_item(correct - others)
