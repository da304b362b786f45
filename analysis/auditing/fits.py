"""Cross-validate an audit's probes of one kind, and compute every out-of-fold score of theirs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis.auditing.groups import probe_labels
from analysis.inputs.methods import Method
from analysis.inputs.sources import Source
from analysis.stats.crossval import CrossValidation, fit_layers, project
from analysis.stats.fitters import LOGISTIC, Detector
from analysis.stats.folds import with_shuffles
from analysis.stats.logistic import fit_logistic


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
                self.method.fitter,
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
            found["A_naive"] = self._fit("A", features, [-1])(features)[:, 0, 0]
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
            detector = self._fit(name, self.features(layer), [fold])
            logits[folds == fold] = detector(self.source.features(cube, layer))[folds == fold, 0, 0]
        return logits

    def cosine(self) -> float:
        """Return the cosine between A and W, each fitted on all its rows at W's best layer."""
        if not self._has_directions:
            return np.nan
        features = self.features(self.probes["W"].best_layer)
        a, w = (_unit(self._linear(name, features)[0]) for name in "AW")
        return float((a * w).sum())

    @property
    def _has_directions(self) -> bool:
        return self.method.fitter == LOGISTIC and {"A", "W"} <= self.probes.keys()

    def _chosen(self, name: str) -> list[int]:
        return self.probes[name].chosen[:, 0].tolist()

    def _fit(self, name: str, features: Any, unseen: Iterable[int]) -> Detector[Any]:
        trained = [(self.labels[name] >= 0) & (self.folds != fold) for fold in unseen]
        return self.method.fitter(features, self.labels[name][:, None], trained)

    def _linear(
        self, name: str, features: np.ndarray, unseen: int = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        train = (self.labels[name] >= 0) & (self.folds != unseen)
        return fit_logistic(features[train], self.labels[name][train, None])

    def _without_a(self) -> np.ndarray:
        """Score W with A's direction removed, at the layer that W chose in each fold."""
        residual = np.zeros(len(self.rows))
        for fold, layer in enumerate(self._chosen("W")):
            features, test = self.features(layer), self.folds == fold
            unit = _unit(self._linear("A", features, fold)[0])
            features = features - (features @ unit) * unit.T
            residual[test] = project(features[test], *self._linear("W", features, fold))[:, 0]
        return residual


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1.0)
