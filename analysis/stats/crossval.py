"""Out-of-fold scores, layer by layer, with the layer itself chosen inside each fold."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from threading import Lock

import numpy as np
from threadpoolctl import ThreadpoolController

from analysis.stats.folds import FOLDS
from analysis.stats.intervals import auroc
from analysis.stats.logistic import Fit
from store.cluster import map_calls

Fitted = tuple[np.ndarray, np.ndarray]  # weights (dim, run) and biases (run,)

_SINGLES: list[tuple[int, ...]] = list(combinations(range(FOLDS), 1))
_PAIRS: list[tuple[int, ...]] = list(combinations(range(FOLDS), 2))
_BLAS = ThreadpoolController().select(user_api="blas")
# Fewer features than this do not repay the threads, and more would take too much memory in copies.
_SIDE_BY_SIDE = range(2**17, 2**25)
_sharing_out = Lock()


class CrossValidation:
    """One probe, fed a layer at a time so that a cube need not fit in memory.

    `labels` is (prompt, run): the real labels, then any shuffles. A row labelled -1 is never
    trained on, but is still scored by the probe of its fold.
    """

    def __init__(self, labels: np.ndarray, folds: np.ndarray, fit: Fit) -> None:
        self.labels, self.folds, self.fit = labels, folds, fit
        self.known = labels[:, 0] >= 0
        self.by_layer: dict[int, np.ndarray] = {}  # the real run's (prompt,) logits
        self.aurocs: dict[int, np.ndarray] = {}  # (run,)
        self.nested = np.zeros(labels.shape)  # logits at the layer that each fold chose
        self.chosen = np.zeros((FOLDS, labels.shape[1]), int)
        self._merit = np.full(self.chosen.shape, -np.inf)

    def add(self, layer: int, features: np.ndarray, *, only: bool = False) -> None:
        self.record(layer, *self.evaluate(features, only=only))

    def evaluate(self, features: np.ndarray, *, only: bool) -> tuple[np.ndarray, np.ndarray]:
        """One layer's logits and merit. If it is the `only` one, there is nothing to choose."""
        left_out = [np.isin(self.folds, unseen) for unseen in _SINGLES + ([] if only else _PAIRS)]
        fits = fits_without(self.fit, features, self.labels, left_out)
        logits = by_fold(features, self.folds, fits[:FOLDS])
        merit = np.zeros(self.chosen.shape) if only else self._inner_merit(features, fits[FOLDS:])
        return logits, merit

    def record(self, layer: int, logits: np.ndarray, merit: np.ndarray) -> None:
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
        """The layer to fit a final probe at. Its own score is flattered by this choice."""
        labels = self.labels[self.known, :1]
        return max(
            self.by_layer,
            key=lambda layer: _merit(labels, self.by_layer[layer][self.known, None])[0],
        )

    def _inner_merit(self, features: np.ndarray, fits: list[Fitted]) -> np.ndarray:
        """(fold, run): how well this layer does in a cross-validation that never sees that fold.

        The inner folds are the other outer folds, so each fit that leaves two out serves both.
        """
        inner = np.zeros((FOLDS, *self.labels.shape))
        for scored in range(FOLDS):
            rows = self.known & (self.folds == scored)
            values = features[rows].astype(float)
            for pair, fitted in zip(_PAIRS, fits, strict=True):
                if scored in pair:
                    inner[sum(pair) - scored, rows] = project(values, *fitted)
        trained = [self.known & (self.folds != fold) for fold in range(FOLDS)]
        return np.array([_merit(self.labels[r], inner[f, r]) for f, r in enumerate(trained)])


def feed(
    probes: Iterable[CrossValidation], layers: list[int], read: Callable[[int], np.ndarray]
) -> None:
    """Give each probe each layer, which is read once. On a cluster, layers go to workers.

    Probes that train on the same rows are fitted as one, since most of a fit is the rows'.
    """
    alike = defaultdict(list)
    for probe in probes:
        alike[probe.known.tobytes(), probe.folds.tobytes(), probe.fit].append(probe)
    joined = [
        CrossValidation(np.hstack([probe.labels for probe in group]), group[0].folds, fit)
        for (*_, fit), group in alike.items()
    ]
    calls = ((joined, read(layer), len(layers) == 1) for layer in layers if joined)
    for layer, results in zip(layers, map_calls(_evaluate, calls), strict=False):
        for group, result in zip(alike.values(), results, strict=True):
            cuts = np.cumsum([probe.labels.shape[1] for probe in group])[:-1]
            for probe, *parts in zip(group, *(np.hsplit(a, cuts) for a in result), strict=True):
                probe.record(layer, *parts)


def _evaluate(
    probes: list[CrossValidation], features: np.ndarray, only: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    return [probe.evaluate(features, only=only) for probe in probes]


def out_of_fold(
    features: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    fit: Fit,
    *,
    scored: np.ndarray | None = None,
) -> np.ndarray:
    """(prompt, run) logits, each from a probe that never saw the prompt's fold.

    `scored` are other features of the same prompts, to score in place of those trained on.
    """
    fits = fits_without(fit, features, labels, [folds == fold for fold in range(FOLDS)])
    return by_fold(features if scored is None else scored, folds, fits)


def by_fold(features: np.ndarray, folds: np.ndarray, fits: list[Fitted]) -> np.ndarray:
    """(prompt, run) logits, each from its fold's fit."""
    logits = np.zeros((len(folds), len(fits[0][1])))
    for fold, probe in enumerate(fits):
        logits[folds == fold] = project(features[folds == fold], *probe)
    return logits


def fits_without(
    fit: Fit, features: np.ndarray, labels: np.ndarray, left_out: list[np.ndarray]
) -> list[Fitted]:
    """One fit for each mask of rows to leave out.

    Much of a fit can use only one core, so the fits share out the threads that BLAS may use.
    """

    def one(out: np.ndarray) -> Fitted:
        train = (labels[:, 0] >= 0) & ~out
        return fit(features[train], labels[train])

    # The limit is the whole process's, so only one caller at a time may change it.
    with _sharing_out:
        cores = min((library["num_threads"] for library in _BLAS.info()), default=1)
        if cores > 1 and features.size in _SIDE_BY_SIDE:
            workers = min(cores, FOLDS)
            with _BLAS.limit(limits=cores // workers), ThreadPoolExecutor(workers) as pool:
                return list(pool.map(one, left_out))
    return list(map(one, left_out))


def project(features: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Logits, rounded so that equal prompts tie whatever order the sums were taken in."""
    return (features @ weights + bias).round(9)


def _merit(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """AUROC. Many layers can reach 1, so log loss, scaled too small to matter, breaks ties."""
    loss = np.logaddexp(0, logits * (1 - 2 * labels)).mean(axis=0)
    return auroc(labels, logits) - 1e-10 * loss / (1 + loss)
