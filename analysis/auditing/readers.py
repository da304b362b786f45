"""Fit or apply each of an audit's detectors, so that one set of tests can judge them all."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis.auditing.groups import probe_labels
from analysis.auditing.lineup import BELIEF, Lineup, earlier_turns_differ, method_like, reads_reply
from analysis.inputs.cubes import SANDBAGGED
from analysis.inputs.sources import Source, source_of
from analysis.inputs.task import ProbeTask, layers_in
from analysis.options import AuditOptions, Fitting
from analysis.probes.detectors import logits_of
from analysis.stats.crossval import CrossValidation, fit_layers
from analysis.stats.folds import with_shuffles
from analysis.stats.intervals import auroc, permutation_p
from analysis.stats.methods import LOGISTIC, Method, Probes, choose_method
from store import InputError
from store.detectors import SavedProbe
from store.table import lettered

# Scores the prompts of another cube of the same questions, given each one's fold.
Elsewhere = Callable[[xr.Dataset, np.ndarray], np.ndarray]


class Fits:
    """The probes of one method that read one source.

    `shuffles` names those to fit, of the ones in `probe_labels`, with each one's number of
    shuffles. A probe is left out if one of its labels has too few items.
    """

    def __init__(
        self,
        cube: xr.Dataset,
        rows: pd.DataFrame,
        *,
        layers: list[int],
        source: Source,
        method: Method,
        shuffles: dict[str, int],
        seed: int,
    ) -> None:
        self.cube, self.rows, self.layers, self.seed = cube, rows, layers, seed
        self.source, self.method = source, method
        self.folds, self.labels = rows["fold"].to_numpy(), probe_labels(rows)
        self.probes = self.validate(
            {name: count for name, count in shuffles.items() if self.labels[name].max() == 1}
        )

    def features(self, layer: int) -> Any:
        return self.source.features(self.cube, layer)

    def validate(self, shuffles: dict[str, int]) -> dict[str, CrossValidation]:
        """Cross-validate the named probes, each with its number of shuffles, in one cube read."""
        items = self.rows["item_id"].to_numpy()
        probes = {
            name: CrossValidation(
                with_shuffles(self.labels[name], items, self.folds, count, self.seed),
                self.folds,
                self.method,
            )
            for name, count in shuffles.items()
        }
        fit_layers(probes.values(), self.layers, self.features)
        return probes

    def nested(self, name: str) -> np.ndarray:
        """Return a probe's out-of-fold logit for every row. One that was left out scores NaN."""
        if name not in self.probes:
            return np.full(len(self.rows), np.nan)
        return self.probes[name].nested[:, 0]

    def for_tables(self) -> pd.DataFrame:
        """Return all the logits that study 2's tables need."""
        found = {name: self.nested(name) for name in "ABPW"}
        if "A" in self.probes:
            features = self.features(self.probes["A"].best_layer)
            found["A_naive"] = self._fit("A", features)(features)[:, 0, 0]
        if {"A", "W"} <= self.probes.keys():
            at_layers = [self.probes["A"].by_layer[layer] for layer in self._chosen("W")]
            found["A_common"] = np.choose(self.folds, at_layers)
        if self._has_directions:
            found["W_residual"] = self._without_a()
        names = [*"ABPW", "A_naive", "A_common", "W_residual"]
        return pd.DataFrame(found, self.rows.index).reindex(columns=names).astype(float)

    def logits_on(self, name: str, cube: xr.Dataset, folds: np.ndarray) -> np.ndarray:
        """Return a probe's out-of-fold logits on another cube of the same questions."""
        logits = np.full(len(folds), np.nan)
        for fold, layer in enumerate(self._chosen(name) if name in self.probes else ()):
            probes = self._fit(name, self.features(layer), fold)
            logits[folds == fold] = probes(self.source.features(cube, layer))[folds == fold, 0, 0]
        return logits

    def final_w(self) -> SavedProbe:
        """Fit W on all its rows, at its best layer. No prompt of the cube is new to it."""
        rows = self.labels["W"], self.rows["item_id"].to_numpy(), self.folds
        task = ProbeTask(self.cube, self.source, SANDBAGGED, [0, 1], *rows, self.method, self.seed)
        return task.final_probe(self.probes["W"].best_layer).saved()

    def cosine(self) -> float:
        """Return the cosine between A and W, each fitted on all its rows at W's best layer."""
        if not self._has_directions:
            return np.nan
        features = self.features(self.probes["W"].best_layer)
        a, w = (self._direction(name, features) for name in "AW")
        return float((a * w).sum())

    @property
    def _has_directions(self) -> bool:
        return self.method == LOGISTIC and {"A", "W"} <= self.probes.keys()

    def _chosen(self, name: str) -> list[int]:
        return self.probes[name].chosen[:, 0].tolist()

    def _fit(self, name: str, features: Any, unseen: int = -1) -> Probes:
        """Fit one probe on its rows outside a fold, or by default on all of them."""
        trained = (self.labels[name] >= 0) & (self.folds != unseen)
        return self.method.fit(features, self.labels[name][:, None], [trained])

    def _direction(self, name: str, features: np.ndarray, unseen: int = -1) -> np.ndarray:
        """Return a linear probe's weights as a (dim, 1) unit vector."""
        weights = self._fit(name, features, unseen).first()["weight"].T
        return weights / (np.linalg.norm(weights) or 1.0)

    def _without_a(self) -> np.ndarray:
        """Score W with A's direction removed, at the layer that W chose in each fold."""
        residual = np.zeros(len(self.rows))
        for fold, layer in enumerate(self._chosen("W")):
            features, test = self.features(layer), self.folds == fold
            unit = self._direction("A", features, fold)
            features = features - (features @ unit) * unit.T
            residual[test] = self._fit("W", features, fold)(features[test])[:, 0, 0]
        return residual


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
    lineup: Lineup, cube: xr.Dataset, rows: pd.DataFrame, options: AuditOptions
) -> dict[str, Reader]:
    """Return the lineup's detectors and the honest-error probe, by name."""
    layers = layers_in(cube, options.layers, options.preset)
    shuffles, seed = options.shuffles, options.chosen_seed
    follows_own_words, readers = earlier_turns_differ(cube), {}
    for name, method in lineup.methods.items():
        source = lineup.source(cube, method)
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
        kind, pool = method_like(probe)
        method = choose_method(Fitting(method=kind, pool=pool, seed=seed))
        fits = rivals(source_of(probe), method, [probe.layer])
        on_twin = partial(lambda probe, twin, _folds: logits_of(probe, twin), probe)
        readers[name] = other(logits_of(probe, cube), fits, is_saved=True, elsewhere=on_twin)
    if lineup.belief:
        fits = rivals(lineup.at_position(cube), LOGISTIC, layers)
        readers[BELIEF] = other(rows[BELIEF].to_numpy(), fits, is_fitted=True)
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


def check_lettered(answers: np.ndarray) -> None:
    if not lettered(answers):
        raise InputError(
            "The belief gap needs multiple-choice questions, and these answers are not letters. "
            'Drop `detector="belief"`.'
        )
