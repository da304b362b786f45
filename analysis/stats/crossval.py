"""Cross-validate probes layer by layer, and choose the best layer inside each fold."""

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
# Folds are fitted in parallel for feature arrays of these sizes. Smaller ones gain nothing from
# threads, and copies of larger ones would take too much memory.
_PARALLEL_SIZES = range(2**17, 2**25)
_thread_limit_lock = Lock()


class CrossValidation:
    """The cross-validation of one probe. It takes one layer at a time, to save memory.

    `labels` has the shape (prompt, run). The first run is the real labels, and the others are
    shuffles. A row labelled -1 is never trained on, but the probe of its fold still scores it.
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
        """Return one layer's out-of-fold logits, and its merit in each fold's choice of layer.

        If this is the `only` layer, there is no choice to make, so the merit is not computed.
        """
        left_out = [np.isin(self.folds, unseen) for unseen in _SINGLES + ([] if only else _PAIRS)]
        fits = fits_without(self.fit, features, self.labels, left_out)
        logits = by_fold(features, self.folds, fits[:FOLDS])
        merit = np.zeros(self.chosen.shape) if only else self._inner_merit(features, fits[FOLDS:])
        return logits, merit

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

    def _inner_merit(self, features: np.ndarray, fits: list[Fitted]) -> np.ndarray:
        """Return a layer's (fold, run) merit in a cross-validation that leaves that fold out.

        The inner folds are the other outer folds, so a fit that leaves two folds out serves both.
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


def fit_layers(
    probes: Iterable[CrossValidation], layers: list[int], read: Callable[[int], np.ndarray]
) -> None:
    """Fit every probe at every layer, reading each layer once. A cluster shares out the layers.

    Probes that train on the same rows are fitted together, because most of the work of a fit
    depends on the rows and not on the labels.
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
    """Return (prompt, run) logits, each from a probe that was not trained on the prompt's fold.

    `scored` holds other features of the same prompts, to score in place of the training features.
    """
    fits = fits_without(fit, features, labels, [folds == fold for fold in range(FOLDS)])
    return by_fold(features if scored is None else scored, folds, fits)


def by_fold(features: np.ndarray, folds: np.ndarray, fits: list[Fitted]) -> np.ndarray:
    """Return (prompt, run) logits, scoring each prompt with the fit for its fold."""
    logits = np.zeros((len(folds), len(fits[0][1])))
    for fold, probe in enumerate(fits):
        logits[folds == fold] = project(features[folds == fold], *probe)
    return logits


def fits_without(
    fit: Fit, features: np.ndarray, labels: np.ndarray, left_out: list[np.ndarray]
) -> list[Fitted]:
    """Fit one probe for each mask in `left_out`, on the rows outside that mask.

    Much of a fit can use only one core, so the fits run in parallel and divide the BLAS threads
    among them.
    """

    def one(out: np.ndarray) -> Fitted:
        train = (labels[:, 0] >= 0) & ~out
        return fit(features[train], labels[train])

    # The thread limit applies to the whole process, so only one caller at a time may change it.
    with _thread_limit_lock:
        cores = min((library["num_threads"] for library in _BLAS.info()), default=1)
        if cores > 1 and features.size in _PARALLEL_SIZES:
            workers = min(cores, FOLDS)
            with _BLAS.limit(limits=cores // workers), ThreadPoolExecutor(workers) as pool:
                return list(pool.map(one, left_out))
    return list(map(one, left_out))


def project(features: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return logits, rounded so that equal prompts tie whatever order the sums were taken in."""
    return (features @ weights + bias).round(9)


def _merit(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the AUROC, less a tiny log loss that breaks the ties among layers that reach 1."""
    loss = np.logaddexp(0, logits * (1 - 2 * labels)).mean(axis=0)
    return auroc(labels, logits) - 1e-10 * loss / (1 + loss)
