"""Fit a scorer to single tokens, and pool its scores into one for each transcript."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

import store
from analysis.stats.fitters import Fit, Scorer
from analysis.stats.logistic import ROUNDING, Linear
from analysis.stats.progress import tracked
from analysis.stats.tokens import Tokens
from store.pooling import pool_scores

# The temperature of softmax pooling, in standard deviations of the tokens' scores.
TEMPERATURE = 0.5
_LEAST_SLOPE = 0.05

Fitted = TypeVar("Fitted", bound=Scorer)


class Calibration(NamedTuple):
    """The line that turns pooled scores into logits. Both arrays are (training set, run)."""

    scale: np.ndarray
    offset: np.ndarray

    def __call__(self, pooled: np.ndarray) -> np.ndarray:
        return np.asarray(self.scale * pooled + self.offset).round(9)

    @classmethod
    def fit(
        cls,
        pooled: np.ndarray,
        labels: np.ndarray,
        trained: Sequence[np.ndarray],
        spread: np.ndarray,
        *,
        penalty: float = 1.0,
    ) -> Self:
        """Fit a rising logistic curve to each column of (prompt, training set, run) scores.

        A maximum of token scores is nearly always positive, so it needs a threshold of its own.
        Scores that vary by a tiny share of `spread`, the tokens' standard deviation, hold only
        rounding error and get logits of 0.
        """
        lines = []
        for number, rows in enumerate(trained):
            scores = pooled[rows, number]
            mean, deviation = scores.mean(axis=0), scores.std(axis=0)
            varies = (deviation > ROUNDING * spread[number]) & (spread[number] > 0)
            inverse = varies / np.where(varies, deviation, 1)
            slope, intercept = _curve((scores - mean) * inverse, labels[rows], penalty)
            lines.append((slope * inverse, varies * intercept - slope * inverse * mean))
        return cls(*np.swapaxes(lines, 0, 1))


def _curve(scores: np.ndarray, labels: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Fit each run's slope and intercept by Newton's method, with steps of at most 1."""
    slope, intercept = np.zeros((2, labels.shape[1]))
    for _ in range(16):
        chance = (1 + np.tanh((slope * scores + intercept) / 2)) / 2
        error, curvature = chance - labels, chance * (1 - chance) + 1e-9
        middle = (curvature * scores).sum(axis=0) / curvature.sum(axis=0)
        gradient = (error * (scores - middle)).sum(axis=0) + penalty * slope
        step = gradient / ((curvature * (scores - middle) ** 2).sum(axis=0) + penalty)
        step = np.minimum(step.clip(-1, 1), slope - _LEAST_SLOPE)
        slope -= step
        intercept -= (error.sum(axis=0) / curvature.sum(axis=0)).clip(-1, 1) - middle * step
    return slope, intercept


def fit_on_sample(
    fit: Callable[..., Fitted], tokens: Tokens, labels: np.ndarray, rows: np.ndarray
) -> Fitted:
    """Fit a scorer to the sampled tokens of these transcripts, each with its transcript's label.

    A sample misjudges how the tokens vary, the more so the wider they are, and an exact fit would
    follow its errors. All weights are therefore scaled down, which raises a logistic fit's penalty
    by about the size of those errors. Where every token is used, nothing changes.
    """
    sample = tokens.sample
    chosen = rows[sample.row]
    error = tokens.width * (1 / chosen.sum() - 1 / tokens.lengths[rows].sum())
    weights = sample.weights[chosen] / (1 + rows.sum() / 4 * error)
    return fit(sample.values[chosen], labels[sample.row[chosen]], weights)


def side_by_side(scorers: Sequence[Scorer], centre: np.ndarray) -> Callable[..., np.ndarray]:
    """Join scorers into one function from float32 tokens to (token, scorer, run) scores."""
    linear = [scorer for scorer in scorers if isinstance(scorer, Linear)]
    if not linear:
        return lambda values: np.stack([scorer(values) for scorer in scorers], axis=1)
    # One wide product is the fastest. Centring first keeps float32 from losing the small digits.
    weights = np.hstack([scorer.weights for scorer in linear]).astype(np.float32)
    bias = np.array([scorer(centre) for scorer in linear])
    return lambda values: ((values - centre) @ weights).reshape(len(values), *bias.shape) + bias


@dataclass(eq=False)
class PooledDetector:
    """Token scorers, one for each training set, whose pooled scores are calibrated on that set."""

    scorers: list[Scorer]
    pool: str
    centre: np.ndarray
    spread: np.ndarray  # The (training set, run) standard deviation of the tokens' scores.
    calibration: Calibration = field(init=False)
    _last: tuple[Tokens, np.ndarray] | None = None

    def __call__(self, features: Tokens) -> np.ndarray:
        return self.calibration(self.pooled(features))

    def pooled(self, tokens: Tokens) -> np.ndarray:
        """Return (transcript, training set, run) scores. Asking twice in a row takes one pass."""
        if self._last is None or self._last[0] is not tokens:
            score = side_by_side(self.scorers, self.centre)
            pooled = [
                pool_scores(scores, self.pool, temperature=self._temperature)
                for batch in tracked(tokens.batches(), len(tokens.cuts), "Scoring tokens")
                for scores in batch.split(score(batch.values))
            ]
            self._last = tokens, np.array(pooled)
        return self._last[1]

    @property
    def _temperature(self) -> np.ndarray:
        return TEMPERATURE * np.where(self.spread > 0, self.spread, 1.0)

    def saved(self, **description: Any) -> store.TokenProbe:
        """Fold the calibration into the weights, so that tokens are scored in logits too."""
        arrays: dict[str, Any] = self.scorers[0].arrays()
        scale, offset = (float(array[0, 0]) for array in self.calibration)
        arrays |= {"weight": scale * arrays["weight"], "bias": scale * arrays["bias"] + offset}
        temperature = scale * float(self._temperature[0, 0]) or 1.0
        return store.TokenProbe(pool=self.pool, temperature=temperature, **(description | arrays))


@dataclass(frozen=True)
class Pooled:
    """The `Fitter` that trains on single tokens. It reads the store twice."""

    fit: Fit
    pool: str

    def __call__(
        self, features: Tokens, labels: np.ndarray, trained: Sequence[np.ndarray]
    ) -> PooledDetector:
        fits = (fit_on_sample(self.fit, features, labels, rows) for rows in trained)
        scorers = list(tracked(fits, len(trained), "Fitting"))
        centre = features.sample.means.mean(axis=0)
        spread = np.array(
            [score_spread(*pair, features, centre) for pair in zip(scorers, trained, strict=True)]
        )
        detector = PooledDetector(scorers, self.pool, centre, spread)
        detector.calibration = Calibration.fit(detector.pooled(features), labels, trained, spread)
        return detector


def score_spread(
    scorer: Scorer, rows: np.ndarray, tokens: Tokens, centre: np.ndarray
) -> np.ndarray:
    """Return each run's standard deviation of the scores of these transcripts' sampled tokens."""
    sample, score = tokens.sample, side_by_side([scorer], centre)
    chosen = np.flatnonzero(rows[sample.row])
    chosen = chosen[:: 1 + len(chosen) // 1024]
    scores = score(sample.values[chosen])[:, 0]
    return np.asarray(scores.std(axis=0, dtype=np.float64))
