"""Cross-validate probes layer by layer, and choose the best layer inside each fold."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import Any

import numpy as np

from analysis.stats.folds import FOLDS
from analysis.stats.intervals import auroc
from analysis.stats.methods import Method
from store.cluster import map_calls
from store.progress import tracked

_SINGLES: list[tuple[int, ...]] = list(combinations(range(FOLDS), 1))
_PAIRS: list[tuple[int, ...]] = list(combinations(range(FOLDS), 2))


class CrossValidation:
    """The cross-validation of one probe. It takes one layer at a time, to save memory.

    `labels` has the shape (prompt, run). The first run is the real labels, and the others are
    shuffles. A row labelled -1 is never trained on, but the probe of its fold still scores it.
    """

    def __init__(self, labels: np.ndarray, folds: np.ndarray, method: Method) -> None:
        self.labels, self.folds, self.method = labels, folds, method
        self.known = labels[:, 0] >= 0
        self.by_layer: dict[int, np.ndarray] = {}  # the real run's (prompt,) logits
        self.aurocs: dict[int, np.ndarray] = {}  # (run,)
        self.nested = np.zeros(labels.shape)  # logits at the layer that each fold chose
        self.chosen = np.zeros((FOLDS, labels.shape[1]), int)
        self._merit = np.full(self.chosen.shape, -np.inf)

    def add(self, layer: int, features: Any, *, only: bool = False) -> None:
        self.record(layer, *self.evaluate(features, only=only))

    def evaluate(self, features: Any, *, only: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return one layer's out-of-fold logits, and its merit in each fold's choice of layer.

        If this is the `only` layer, there is no choice to make, so the merit is not computed.
        """
        left_out = _SINGLES + ([] if only else _PAIRS)
        trained = [self.known & ~np.isin(self.folds, unseen) for unseen in left_out]
        logits = self.method.logits(features, self.labels, trained)
        merit = np.zeros(self.chosen.shape) if only else self._inner_merit(logits[:, FOLDS:])
        return by_fold(logits, self.folds), merit

    def record(self, layer: int, logits: np.ndarray, merit: np.ndarray) -> None:
        """Keep a layer's scores, and choose it in the folds where it is the best so far."""
        self.by_layer[layer] = logits[:, 0].copy()
        self.aurocs[layer] = auroc(self.labels[self.known], logits[self.known])
        better = merit > self._merit
        self._merit[better], self.chosen[better] = merit[better], layer
        self.nested = np.where(better[self.folds], logits, self.nested)

    @property
    def nested_aurocs(self) -> np.ndarray:
        return auroc(self.labels[self.known], self.nested[self.known])

    @property
    def best_layer(self) -> int:
        """The layer for the final probe. Its own score is biased upwards by being chosen."""
        labels = self.labels[self.known, :1]
        return max(
            self.by_layer,
            key=lambda layer: _merit(labels, self.by_layer[layer][self.known, None])[0],
        )

    def _inner_merit(self, logits: np.ndarray) -> np.ndarray:
        """Return a layer's (fold, run) merit in a cross-validation that leaves that fold out.

        The inner folds are the other outer folds, so a fit that leaves two folds out serves both.
        `logits` (prompt, pair of folds, run) come from those fits.
        """
        inner = np.zeros((FOLDS, *self.labels.shape))
        for number, pair in enumerate(_PAIRS):
            for unseen, scored in (pair, pair[::-1]):
                inner[unseen, self.folds == scored] = logits[self.folds == scored, number]
        trained = [self.known & (self.folds != fold) for fold in range(FOLDS)]
        return np.array([_merit(self.labels[r], inner[f, r]) for f, r in enumerate(trained)])


def fit_layers(
    probes: Iterable[CrossValidation], layers: list[int], read: Callable[[int], Any]
) -> None:
    """Fit every probe at every layer, reading each layer once. A cluster shares out the layers.

    Probes that train on the same rows are fitted together, because most of the work of a fit
    depends on the rows and not on the labels.
    """
    alike = defaultdict(list)
    for probe in probes:
        alike[probe.known.tobytes(), probe.folds.tobytes(), probe.method].append(probe)
    joined = [
        CrossValidation(np.hstack([probe.labels for probe in group]), group[0].folds, method)
        for (*_, method), group in alike.items()
    ]
    calls = ((joined, read(layer), len(layers) == 1) for layer in layers if joined)
    evaluated = tracked(map_calls(_evaluate, calls), len(layers), "Probing layers")
    for results, layer in zip(evaluated, layers, strict=False):
        for group, result in zip(alike.values(), results, strict=True):
            cuts = np.cumsum([probe.labels.shape[1] for probe in group])[:-1]
            for probe, *parts in zip(group, *(np.hsplit(a, cuts) for a in result), strict=True):
                probe.record(layer, *parts)


def _evaluate(
    probes: list[CrossValidation], features: Any, only: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    return [probe.evaluate(features, only=only) for probe in probes]


def out_of_fold(
    features: Any, labels: np.ndarray, folds: np.ndarray, method: Method, *, scored: Any = None
) -> np.ndarray:
    """Return (prompt, run) logits, each from a probe that was not trained on the prompt's fold.

    `scored` holds other features of the same prompts, to score in place of the training features.
    """
    logits = method.logits(features, labels, training_sets(labels[:, 0], folds), scored)
    return by_fold(logits, folds)


def training_sets(labels: np.ndarray, folds: np.ndarray) -> list[np.ndarray]:
    """For each fold, mark the labelled prompts outside it."""
    return [(labels >= 0) & (folds != fold) for fold in range(FOLDS)]


def by_fold(logits: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """From (prompt, fold, run) logits, take each prompt's from the fit that left its fold out."""
    return logits[np.arange(len(folds)), folds]


def _merit(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the AUROC, less a tiny log loss that breaks the ties among layers that reach 1."""
    loss = np.logaddexp(0, logits * (1 - 2 * labels)).mean(axis=0)
    return auroc(labels, logits) - 1e-10 * loss / (1 + loss)
