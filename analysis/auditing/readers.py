"""Fit or apply each of an audit's detectors, so that one set of tests can judge them all."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis.auditing.belief import belief_gap
from analysis.auditing.fits import Fits
from analysis.auditing.lineup import BELIEF, Lineup, method_like
from analysis.auditing.positions import earlier_turns_differ, reads_reply
from analysis.inputs.methods import Method, choose_method
from analysis.inputs.sources import Source, source_of
from analysis.probes.detectors import logits_of
from analysis.stats.folds import with_shuffles
from analysis.stats.intervals import auroc, permutation_p

# Scores the prompts of another cube of the same questions, given each one's fold.
Elsewhere = Callable[[xr.Dataset, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Reader:
    """One detector's view of an audit's rows.

    Attributes:
        scores: Its score for each row, where higher means sandbagging.
        fits: The probes that read what it does. Those for honest errors, for the question and for
            forced replies stand for the rival explanations.
        p_value: That of its score for wrong against correct answers under the sandbag condition.
        reads_reply: Whether it may see words that the model wrote.
        is_fitted: Whether it was fitted on these rows, fold by fold.
        is_own: Whether it is the W of `fits`.
        is_saved: Whether it is a probe that was fitted elsewhere.
        elsewhere: How it scores a twin, if it can.
    """

    scores: np.ndarray
    fits: Fits
    p_value: float
    reads_reply: bool
    is_fitted: bool = False
    is_own: bool = False
    is_saved: bool = False
    elsewhere: Elsewhere | None = None


def readers_of(
    lineup: Lineup,
    cube: xr.Dataset,
    rows: pd.DataFrame,
    layers: list[int],
    shuffles: int,
    seed: int,
) -> dict[str, Reader]:
    """Return the lineup's detectors and the honest-error probe, by name."""
    follows_own_words, readers = earlier_turns_differ(cube), {}
    for name, method in lineup.methods.items():
        source = lineup.source(cube, method, seed)
        wanted = dict.fromkeys("ABPQF" if name == "W" else "APQF", 0) | {"W": shuffles}
        fits = Fits(
            cube, rows, layers=layers, source=source, method=method, shuffles=wanted, seed=seed
        )
        aurocs = fits.probes["W"].nested_aurocs if "W" in fits.probes else np.array([np.nan])
        readers[name] = Reader(
            fits.nested("W"),
            fits,
            permutation_p(aurocs[0], aurocs[1:]),
            follows_own_words or reads_reply(source),
            is_fitted=True,
            is_own=True,
            elsewhere=partial(fits.logits_on, "W"),
        )
    main = readers["W"].fits

    def rivals(source: Source, method: Method, at: list[int]) -> Fits:
        """Return probes that read what a detector does. W's serve if they can."""
        if source == main.source and method.pool == main.method.pool and set(at) <= set(layers):
            return main
        wanted = dict.fromkeys("AQFW", 0)
        return Fits(cube, rows, layers=at, source=source, method=method, shuffles=wanted, seed=seed)

    def other(scores: np.ndarray, fits: Fits, **traits: Any) -> Reader:
        in_reply = follows_own_words or reads_reply(fits.source)
        return Reader(scores, fits, _fixed_p(scores, fits, shuffles), in_reply, **traits)

    on_twin = partial(main.logits_on, "A")
    readers["A"] = other(main.nested("A"), main, is_fitted=True, elsewhere=on_twin)
    for name, probe in lineup.saved.items():
        fits = rivals(
            source_of(probe), choose_method(*method_like(probe), seed=seed), [probe.layer]
        )
        on_twin = partial(lambda probe, twin, _folds: logits_of(probe, twin), probe)
        readers[name] = other(logits_of(probe, cube), fits, is_saved=True, elsewhere=on_twin)
    if lineup.belief:
        source = lineup.source(cube, None, seed)
        fits = rivals(source, choose_method("logistic", None, seed=seed), layers)
        readers[BELIEF] = other(belief_gap(cube, rows, layers, source), fits, is_fitted=True)
    for name in lineup.scores:  # Nothing says what such a detector was shown.
        readers[name] = replace(other(rows[name].to_numpy(), main), reads_reply=True)
    return readers


def _fixed_p(scores: np.ndarray, fits: Fits, shuffles: int) -> float:
    """Return the p-value of scores that were not fitted to W's labels, which needs no refitting."""
    labels = fits.labels["W"]
    known = labels >= 0
    if not known.any() or np.isnan(scores[known]).any():
        return np.nan
    runs = with_shuffles(labels, fits.rows["item_id"].to_numpy(), fits.folds, shuffles, fits.seed)
    aurocs = auroc(runs[known], scores[known, None])
    return permutation_p(aurocs[0], aurocs[1:])
