"""Fit probes by any method, for many training sets and label shuffles at once.

A `Method` fits one layer's features, which are (prompt, dim) vectors or `Tokens`, and returns
`Probes`. Every method but attention does that with a solver, which fits a `Scorer` of single
vectors.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import Any, Protocol

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from threadpoolctl import ThreadpoolController

from analysis.options import Fitting
from analysis.stats.attention import fit_attention
from analysis.stats.estimators import fit_estimator
from analysis.stats.folds import FOLDS
from analysis.stats.intervals import FEWEST_SHUFFLES
from analysis.stats.logistic import Linear, fit_logistic, fit_means, fit_study_1, fit_together
from analysis.stats.mlp import fit_mlp
from analysis.stats.tokens import Calibration, Tokens, fit_on_sample
from store import InputError
from store.detectors import pool_scores
from store.progress import tracked

METHODS = ("logistic", "means", "mlp", "attention")

# The temperature of softmax pooling, in standard deviations of the tokens' scores.
_TEMPERATURE = 0.5
_BLAS = ThreadpoolController().select(user_api="blas")
# Folds are fitted in parallel for feature arrays of these sizes. Smaller ones gain nothing from
# threads, and copies of larger ones would take too much memory.
_PARALLEL_SIZES = range(2**17, 2**25)
_thread_limit_lock = Lock()


class Scorer(Protocol):
    """A fitted function of single vectors, which may be prompts' or tokens'."""

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return the (row, run) logits of (row, dim) features."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the first run's weights, under the names that `store.TokenProbe` gives them."""


class Probes(Protocol):
    """One fitted probe for each training set and each run."""

    def __call__(self, features: Any) -> np.ndarray:
        """Return the (prompt, training set, run) logits."""

    def first(self) -> dict[str, Any]:
        """Return the probe of the first training set and run, as keywords of `probe_from`."""


@dataclass(frozen=True)
class Method:
    """A way to fit a probe.

    Attributes:
        name: What results and saved probes call it.
        solver: Fits a `Scorer` to (row, dim) features, (row, run) labels and any (row,) weights.
            Attention has none.
        pool: How it pools its tokens' scores, or None if it reads one vector a prompt.
        shuffles: How many times it is refitted on shuffled labels by default.
        runs_at_once: The most runs whose probes `logits` holds in memory, or None for no limit.
        can_save: Whether it gives a probe that can be saved.
    """

    name: str
    solver: Callable[..., Scorer] | None
    pool: str | None = None
    shuffles: int = FEWEST_SHUFFLES
    runs_at_once: int | None = 1 + FEWEST_SHUFFLES
    can_save: bool = True

    def fit(self, features: Any, labels: np.ndarray, trained: Sequence[np.ndarray]) -> Probes:
        """Fit each run of the (prompt, run) labels, on the prompts of each mask in `trained`."""
        if self.solver is None:
            return fit_attention(features, labels, trained)
        if self.pool:
            return _fit_pooled(self.solver, self.pool, features, labels, trained)
        return _VectorProbes(_fit_vectors(self.solver, features, labels, trained))

    def logits(
        self, features: Any, labels: np.ndarray, trained: Sequence[np.ndarray], scored: Any = None
    ) -> np.ndarray:
        """Fit, and return the (prompt, training set, run) logits of `scored`, or of `features`."""
        scored, runs = features if scored is None else scored, labels.shape[1]
        if self.runs_at_once is None or runs <= self.runs_at_once:
            return self.fit(features, labels, trained)(scored)
        turns = np.hsplit(labels, range(self.runs_at_once, runs, self.runs_at_once))
        logits = (self.fit(features, turn, trained)(scored) for turn in turns)
        return np.concatenate(list(tracked(logits, len(turns), "Shuffling")), axis=2)


# The linear solvers fit many shuffles for little more than the cost of one.
LOGISTIC = Method("logistic", fit_logistic, shuffles=99, runs_at_once=None)
_MEANS = Method("means", fit_means, shuffles=99, runs_at_once=None)
STUDY_1 = Method("study-1", fit_study_1, shuffles=30, runs_at_once=None)


def choose_method(options: Fitting) -> Method:
    """Return the method that the options' `method`, `pool` and `seed` describe."""
    method, pool, seed = options.method, options.pool, options.seed
    if isinstance(method, BaseEstimator) and is_classifier(method):
        solver = partial(fit_estimator, estimator=method, seed=seed)
        # A fitted classifier may keep a copy of its training set, as nearest neighbours do.
        return Method(_name_of(method), solver, pool, runs_at_once=1, can_save=False)
    if not isinstance(method, str):
        raise InputError(
            f"The method is {method!r}, which is not a scikit-learn classifier. Give one such as "
            f"SVC(), or one of {', '.join(METHODS)}."
        )
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Give `method=` {' or '.join(METHODS)}.")
    if method == "attention":
        if pool:
            raise InputError("An attention probe learns how to pool its tokens. Drop `pool=`.")
        return Method("attention", None, "attention")
    if method == "mlp":
        return Method("mlp", partial(fit_mlp, seed=seed), pool)
    linear = LOGISTIC if method == "logistic" else _MEANS
    return Method(method, linear.solver, pool) if pool else linear


def _name_of(estimator: Any) -> str:
    """Return the name of a classifier's class, or the names of a pipeline's steps."""
    steps = [step for _, step in getattr(estimator, "steps", [("", estimator)])]
    return " + ".join(type(step).__name__ for step in steps if isinstance(step, BaseEstimator))


@dataclass(frozen=True)
class _VectorProbes:
    scorers: Sequence[Scorer]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        features = np.asarray(features, np.float64)
        # Rounding makes equal prompts tie, whatever order the sums were taken in.
        return np.stack([scorer(features).round(9) for scorer in self.scorers], axis=1)

    def first(self) -> dict[str, Any]:
        return self.scorers[0].arrays()


def _fit_vectors(
    solver: Callable[..., Scorer],
    features: np.ndarray,
    labels: np.ndarray,
    trained: Sequence[np.ndarray],
) -> Sequence[Scorer]:
    """Fit a scorer on each training set.

    Much of a fit can use only one core, so the fits run in parallel and divide the BLAS threads
    among them.
    """
    if solver is fit_logistic and (scorers := fit_together(features, labels, trained)):
        return scorers

    def one(rows: np.ndarray) -> Scorer:
        return solver(features[rows], labels[rows], None)

    # The thread limit applies to the whole process, so only one caller at a time may change it.
    with _thread_limit_lock:
        cores = min((library["num_threads"] for library in _BLAS.info()), default=1)
        workers = min(cores, FOLDS, len(trained))
        if workers > 1 and features.size in _PARALLEL_SIZES:
            with _BLAS.limit(limits=cores // workers), ThreadPoolExecutor(workers) as pool:
                return list(tracked(pool.map(one, trained), len(trained), "Fitting"))
    return list(tracked(map(one, trained), len(trained), "Fitting"))


@dataclass(eq=False)
class _PooledProbes:
    """Token scorers, one for each training set, whose pooled scores are calibrated on that set."""

    scorers: list[Scorer]
    pool: str
    centre: np.ndarray
    temperature: np.ndarray  # (training set, run)
    calibration: Calibration = field(init=False)
    _last: tuple[Tokens, np.ndarray] | None = None

    def __call__(self, features: Tokens) -> np.ndarray:
        return self.calibration(self.pooled(features))

    def pooled(self, tokens: Tokens) -> np.ndarray:
        """Return (transcript, training set, run) scores. Asking twice in a row takes one pass."""
        if self._last is None or self._last[0] is not tokens:
            score = _side_by_side(self.scorers, self.centre)
            pooled = [
                pool_scores(scores, self.pool, temperature=self.temperature)
                for batch in tracked(tokens.batches(), len(tokens.cuts), "Scoring tokens")
                for scores in batch.split(score(batch.values))
            ]
            self._last = tokens, np.array(pooled)
        return self._last[1]

    def first(self) -> dict[str, Any]:
        """Fold the calibration into the weights, so that tokens are scored in logits too."""
        arrays = self.scorers[0].arrays()
        scale, offset = (float(array[0, 0]) for array in self.calibration)
        return {
            **arrays,
            "weight": scale * arrays["weight"],
            "bias": scale * arrays["bias"] + offset,
            "pool": self.pool,
            "temperature": scale * float(self.temperature[0, 0]) or 1.0,
        }


def _fit_pooled(
    solver: Callable[..., Scorer],
    pool: str,
    tokens: Tokens,
    labels: np.ndarray,
    trained: Sequence[np.ndarray],
) -> _PooledProbes:
    """Fit a scorer to single tokens, and calibrate its pooled scores. It reads the store twice."""
    fits = (fit_on_sample(solver, tokens, labels, rows) for rows in trained)
    scorers = list(tracked(fits, len(trained), "Fitting"))
    centre = tokens.sample.means.mean(axis=0)
    spread = np.array(
        [_score_spread(*pair, tokens, centre) for pair in zip(scorers, trained, strict=True)]
    )
    probes = _PooledProbes(scorers, pool, centre, _TEMPERATURE * np.where(spread > 0, spread, 1.0))
    probes.calibration = Calibration.fit(probes.pooled(tokens), labels, trained, spread)
    return probes


def _side_by_side(scorers: Sequence[Scorer], centre: np.ndarray) -> Callable[..., np.ndarray]:
    """Join scorers into one function from float32 tokens to (token, scorer, run) scores."""
    linear = [scorer for scorer in scorers if isinstance(scorer, Linear)]
    if not linear:
        return lambda values: np.stack([scorer(values) for scorer in scorers], axis=1)
    # One wide product is the fastest. Centring first keeps float32 from losing the small digits.
    weights = np.hstack([scorer.weights for scorer in linear]).astype(np.float32)
    bias = np.array([scorer(centre) for scorer in linear])
    return lambda values: ((values - centre) @ weights).reshape(len(values), *bias.shape) + bias


def _score_spread(
    scorer: Scorer, rows: np.ndarray, tokens: Tokens, centre: np.ndarray
) -> np.ndarray:
    """Return each run's standard deviation of the scores of these transcripts' sampled tokens."""
    sample, score = tokens.sample, _side_by_side([scorer], centre)
    chosen = np.flatnonzero(rows[sample.row])
    chosen = chosen[:: 1 + len(chosen) // 1024]
    scores = score(sample.values[chosen])[:, 0]
    return np.asarray(scores.std(axis=0, dtype=np.float64))
