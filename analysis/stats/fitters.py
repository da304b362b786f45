"""The two protocols that every kind of detector follows, and the fitter for one vector a prompt."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any, Protocol, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

import store
from analysis.stats.folds import FOLDS
from analysis.stats.logistic import Linear, fit_logistic, fit_together
from analysis.stats.progress import tracked
from store.detectors import SavedProbe

Features = TypeVar("Features", contravariant=True)


class Detector(Protocol[Features]):
    """What a `Fitter` returns: one fitted detector for each training set and each run."""

    def __call__(self, features: Features) -> np.ndarray:
        """Return the (prompt, training set, run) logits."""

    def saved(self, **description: Any) -> SavedProbe:
        """Return the detector of the first training set and run, as a probe that can be saved."""


class Fitter(Protocol[Features]):
    """A way to fit detectors to one layer, whose features are (prompt, dim) vectors or `Tokens`.

    It gets all training sets and all label shuffles at once, so that they can share the work.
    """

    def __call__(
        self, features: Features, labels: np.ndarray, trained: Sequence[np.ndarray]
    ) -> Detector[Features]:
        """Fit each run of the (prompt, run) labels, on the prompts of each mask in `trained`."""


class Scorer(Protocol):
    """A fitted function of single vectors, which may be prompts' or tokens'."""

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return the (row, run) logits of (row, dim) features."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the first run's weights, under the names that `store.TokenProbe` gives them."""


# Fits a scorer to (row, dim) features and (row, run) labels, counting each row by its weight.
Fit = Callable[[np.ndarray, np.ndarray, np.ndarray | None], Scorer]

_BLAS = ThreadpoolController().select(user_api="blas")
# Folds are fitted in parallel for feature arrays of these sizes. Smaller ones gain nothing from
# threads, and copies of larger ones would take too much memory.
_PARALLEL_SIZES = range(2**17, 2**25)
_thread_limit_lock = Lock()


@dataclass(frozen=True)
class VectorDetector:
    scorers: list[Scorer]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        features = np.asarray(features, np.float64)
        # Rounding makes equal prompts tie, whatever order the sums were taken in.
        return np.stack([scorer(features).round(9) for scorer in self.scorers], axis=1)

    def saved(self, **description: Any) -> SavedProbe:
        first = self.scorers[0]
        if isinstance(first, Linear):
            return store.Probe(
                direction=first.weights[:, 0], bias=float(first.bias[0]), **description
            )
        description.update(first.arrays())
        return store.MLPProbe(**description)


@dataclass(frozen=True)
class OnVectors:
    """The `Fitter` for one vector a prompt.

    Much of a fit can use only one core, so the fits run in parallel and divide the BLAS threads
    among them.
    """

    fit: Fit

    def __call__(
        self, features: np.ndarray, labels: np.ndarray, trained: Sequence[np.ndarray]
    ) -> VectorDetector:
        if self.fit is fit_logistic and (probes := fit_together(features, labels, trained)):
            return VectorDetector([*probes])

        def one(rows: np.ndarray) -> Scorer:
            return self.fit(features[rows], labels[rows], None)

        def fitted(mapping: Callable[..., Any]) -> VectorDetector:
            return VectorDetector(list(tracked(mapping(one, trained), len(trained), "Fitting")))

        # The thread limit applies to the whole process, so only one caller at a time may change it.
        with _thread_limit_lock:
            cores = min((library["num_threads"] for library in _BLAS.info()), default=1)
            workers = min(cores, FOLDS, len(trained))
            if workers > 1 and features.size in _PARALLEL_SIZES:
                with _BLAS.limit(limits=cores // workers), ThreadPoolExecutor(workers) as pool:
                    return fitted(pool.map)
        return fitted(map)


@dataclass(frozen=True)
class InTurns:
    """A `Fitter` that holds the detectors of at most `runs` label vectors in memory at a time.

    With more label vectors than that, they are fitted when scores are asked for, and then dropped.
    """

    fitter: Fitter[Any]
    runs: int

    def __call__(
        self, features: Any, labels: np.ndarray, trained: Sequence[np.ndarray]
    ) -> Detector[Any]:
        turns = np.hsplit(labels, range(self.runs, labels.shape[1], self.runs))
        fits = [partial(self.fitter, features, turn, trained) for turn in turns]
        return fits[0]() if len(fits) == 1 else _Deferred(fits)


@dataclass(frozen=True)
class _Deferred:
    fits: Sequence[Callable[[], Detector[Any]]]

    def __call__(self, features: Any) -> np.ndarray:
        logits = (fit()(features) for fit in self.fits)
        return np.concatenate(list(tracked(logits, len(self.fits), "Shuffling")), axis=2)

    def saved(self, **description: Any) -> SavedProbe:
        return self.fits[0]().saved(**description)


LOGISTIC = OnVectors(fit_logistic)
