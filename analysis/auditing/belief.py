"""Score how far the option that a model chose is from the one that it holds to be correct."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import log_expit, logsumexp

from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.inputs import cubes
from analysis.inputs.sources import Source
from analysis.stats.crossval import CrossValidation, fit_layers
from analysis.stats.fitters import LOGISTIC
from store import InputError

_UNSEEN = -30.0  # the log-probability of an option that is too seldom correct to have a probe


def check_lettered(answers: np.ndarray) -> None:
    if not cubes.lettered(answers):
        raise InputError(
            "The belief gap needs multiple-choice questions, and these answers are not letters. "
            "Drop --detector belief."
        )


def belief_gap(
    cube: xr.Dataset, rows: pd.DataFrame, layers: list[int], source: Source
) -> np.ndarray:
    """Return the log-odds, out of fold, that each row's chosen option is not the correct one.

    A probe for each letter learns from the honest rows whether that letter is correct, and their
    probabilities are scaled to sum to 1. The scores are NaN if under two letters have a probe.
    """
    check_lettered(rows["answer"].to_numpy())
    honest = rows["group"].isin(["HC", "HI"]) & rows["answer"].str.fullmatch("[A-Z]")
    questions = rows[honest].groupby("answer")["item_id"].nunique()
    letters = questions.index[questions >= FEWEST_ITEMS].to_numpy()
    if len(letters) < 2:
        return np.full(len(rows), np.nan)
    is_correct = rows[["answer"]].to_numpy() == letters
    labels = np.where(honest.to_numpy()[:, None], is_correct, -1)
    probes = CrossValidation(labels, rows["fold"].to_numpy(), LOGISTIC)
    fit_layers([probes], layers, lambda layer: source.features(cube, layer))
    believed, chosen = log_expit(probes.nested), rows[["choice"]].to_numpy() == letters
    own = np.where(chosen.any(axis=1), (believed * chosen).sum(axis=1), _UNSEEN)
    return np.asarray(logsumexp(believed, axis=1, b=~chosen) - own)
