"""Decide whether a transfer can be trusted, and show what it would claim for pure noise."""

import numpy as np
import xarray as xr

from analysis.stats.alignment import Space, rotation
from analysis.stats.crossval import project
from analysis.stats.intervals import auroc, seeded
from analysis.stats.logistic import fit_logistic

ABOVE_CHANCE = 0.55  # A control is above chance if its whole interval lies above this AUROC.
KS = (2, 4, 8, 16, 32, 64, 128)  # The numbers of principal components that are tried.


def transfers(scores: xr.Dataset) -> bool:
    """Return whether the aligned probe beats chance, shuffled labels and shuffled anchors."""
    return bool(
        scores["aligned"].sel(bound="low") > 0.5
        and scores["p_value"] <= 0.05
        and scores["alignment_p_value"] <= 0.05
    )


def controls_above_chance(scores: xr.Dataset) -> xr.DataArray:
    """Mark each control that scores above chance, which none should."""
    return scores["controls"].sel(bound="low", drop=True) > ABOVE_CHANCE


def unguarded(features: np.ndarray, labels: np.ndarray, seed: int) -> xr.DataArray:
    """Return the AUROC, by k, that pure noise gets if all is fitted on the scored prompts."""
    rng = seeded(seed)
    rows = np.concatenate([np.flatnonzero(labels == side)[:128] for side in (0, 1)])
    features, labels = features[rows], labels[rows, None]
    source = Space.fit(features, len(rows) - 1)(features)
    noises = [rng.normal(size=(len(rows), 16 * len(rows))) for _ in range(5)]
    noises = [Space.fit(noise, source.shape[1])(noise) for noise in noises]
    scores = {}
    for k in sorted({*(n for n in KS if n < source.shape[1]), source.shape[1]}):
        probe = fit_logistic(source[:, :k], labels)
        moved = (noise[:, :k] @ rotation(noise[:, :k], source[:, :k]) for noise in noises)
        scores[k] = np.mean([auroc(labels, project(noise, *probe)) for noise in moved])
    return xr.DataArray(list(scores.values()), {"unguarded_k": list(scores)})
