"""Fit attention probes: one vector weights a transcript's tokens, and another scores them.

From a random start, a few telling tokens in a long transcript get too little weight to be noticed.
So the fit starts from the mean-pooled logistic probe, which has seen every token, and sharpens the
attention a little in each pass over the store. Some training items are set aside to choose the pass
to keep, which is the first if the evidence is spread over all tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from analysis.stats.folds import item_folds
from analysis.stats.logistic import Spectrum, fit_logistic, moments
from analysis.stats.tokens import Calibration, Tokens, fit_on_sample
from store.progress import tracked

# The standard deviation of the weights' logits in each pass.
SHARPNESS = (0.0, 0.7, 1.0, 1.0, 1.25, 1.5, 2.0, 2.5)
_MEASURED_TOKENS = 2048
# The penalty on the slope of the loss, for each transcript. It keeps a few hard transcripts from
# deciding a step once the others are told apart.
_SLOPE_PENALTY = 1 / 8


class _Vectors(NamedTuple):
    """The (dim, training set, run) vectors that score centred tokens, and that weight them."""

    value: np.ndarray
    query: np.ndarray


@dataclass(eq=False)
class AttentionProbes:
    """An attention probe for each training set and run."""

    centre: np.ndarray
    vectors: _Vectors
    calibration: Calibration
    _known: tuple[Tokens, np.ndarray] = field(repr=False)

    def __call__(self, features: Tokens) -> np.ndarray:
        known, pooled = self._known
        if features is not known:
            pooled = _run(features, self.centre, self.vectors)[0]
        return self.calibration(pooled)

    def first(self) -> dict[str, Any]:
        scale, offset = (float(array[0, 0]) for array in self.calibration)
        value, query = (vector[:, 0, 0].astype(float) for vector in self.vectors)
        return {
            "centre": self.centre.astype(float),
            "weight": np.stack([scale * value, query]),
            "bias": np.array([offset, 0.0]),
            "pool": "attention",
        }


class _Geometry:
    """How the tokens of one training set vary, which sets the size and direction of a step."""

    def __init__(self, tokens: Tokens, rows: np.ndarray) -> None:
        chosen = np.flatnonzero(rows[tokens.sample.row])
        self._sample, self._chosen = tokens.sample, chosen[:: 1 + len(chosen) // _MEASURED_TOKENS]
        values = self._sample.values[self._chosen]
        measured = moments(values)
        self._scale = measured.scale[:, None].astype(np.float32)
        self._spectrum = Spectrum.of(measured.standardised(values))

    def _steepest(self, gradients: np.ndarray) -> np.ndarray:
        """Turn (dim, run) gradients into the directions that they would be for white tokens."""
        return self._scale * self._spectrum.solve(self._scale * gradients)

    def scores(self, vectors: np.ndarray) -> np.ndarray:
        """Return the (token, run) scores of the measured tokens, less their mean."""
        scores = self._sample.values[self._chosen] @ vectors
        return np.asarray(scores - scores.mean(axis=0))

    def stepped(self, vectors: _Vectors, gradients: _Vectors) -> _Vectors:
        """Move one training set's (dim, run) unit vectors half way to their gradients."""
        value_step, query_step = (self.unit(self._steepest(gradient)) for gradient in gradients)
        value = self.unit(vectors.value + value_step)
        # The tokens that matter most often have extreme scores, so the query leans towards the
        # value, or away from it, twice as much as its noisy gradient does.
        lean = (self.scores(query_step) * self.scores(value)).mean(axis=0)
        return _Vectors(value, self.unit(vectors.query + self.unit(query_step + lean * value)))

    def unit(self, vectors: np.ndarray) -> np.ndarray:
        """Scale (dim, run) vectors so that the tokens' scores have a standard deviation of 1."""
        deviation = self.scores(vectors).std(axis=0)
        return np.asarray(vectors / np.where(deviation > 0, deviation, np.inf))


def fit_attention(
    features: Tokens, labels: np.ndarray, trained: Sequence[np.ndarray]
) -> AttentionProbes:
    """Fit as `Method.fit` does. This reads the store once for each of `SHARPNESS`."""
    judging = [_set_aside(features, labels, rows) for rows in trained]
    fitting = [rows & ~aside for rows, aside in zip(trained, judging, strict=True)]
    geometries = [_Geometry(features, rows) for rows in fitting]
    starts = (
        geometry.unit(fit_on_sample(fit_logistic, features, labels, rows).weights.astype("f4"))
        for geometry, rows in zip(geometries, fitting, strict=True)
    )
    value = np.stack(list(tracked(starts, len(trained), "Fitting")), axis=1)
    query, centre = np.zeros_like(value), features.sample.means.mean(axis=0)
    spread = value.any(axis=0).astype(float)

    best, best_merit = _Vectors(value.copy(), query.copy()), np.full(spread.shape, -np.inf)
    best_pooled, logits = np.zeros((2, len(features), *spread.shape))
    for sharpness in tracked(SHARPNESS, len(SHARPNESS), "Training attention"):
        vectors, last = _Vectors(value, np.float32(sharpness) * query), sharpness == SHARPNESS[-1]
        # The residuals are those of the pass before, which saves reading the store twice a step.
        residuals = None if last else _residuals(logits, labels, fitting)
        pooled, gradients = _run(features, centre, vectors, residuals)
        merit = _separation(pooled, labels, judging)
        better = merit > best_merit
        best_merit[better], best_pooled[:, better] = merit[better], pooled[:, better]
        best.value[:, better], best.query[:, better] = value[:, better], vectors.query[:, better]
        if last:
            break
        if sharpness:
            penalty = _SLOPE_PENALTY * len(labels)
            logits = Calibration.fit(pooled, labels, fitting, spread, penalty=penalty)(pooled)
        for fit, geometry in enumerate(geometries):
            value[:, fit], query[:, fit] = geometry.stepped(
                _Vectors(value[:, fit], query[:, fit]), _Vectors(*(g[:, fit] for g in gradients))
            )
    calibration = Calibration.fit(best_pooled, labels, trained, spread)
    return AttentionProbes(centre, best, calibration, (features, best_pooled))


def _set_aside(tokens: Tokens, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Mark a fifth of the training items, but leave each run some of both labels to fit."""
    aside = np.zeros(len(rows), bool)
    aside[rows] = item_folds(tokens.items[rows], labels[rows, 0], tokens.seed) == 0
    for side in (*(labels == 0).T, *(labels == 1).T):
        if not (side & rows & ~aside).any():
            aside &= tokens.items != tokens.items[np.argmax(side & rows)]
    return aside


def _residuals(logits: np.ndarray, labels: np.ndarray, fitting: list[np.ndarray]) -> np.ndarray:
    """Return how much raising each (transcript, training set, run) score would lower the loss."""
    masks = np.stack(fitting, axis=1)[:, :, None]
    residuals = masks * (labels[:, None] - (1 + np.tanh(logits / 2)) / 2)
    # The intercept is free, so it takes whatever the residuals have in common.
    residuals -= masks * residuals.sum(axis=0) / masks.sum(axis=0)
    return np.asarray(residuals, np.float32)


def _separation(pooled: np.ndarray, labels: np.ndarray, judging: list[np.ndarray]) -> np.ndarray:
    """Return the (training set, run) covariance of labels with standardised scores."""
    merits = np.zeros(pooled.shape[1:])
    for fit, rows in enumerate(judging):
        if rows.any():
            scores, truth = (a - a.mean(axis=0) for a in (pooled[rows, fit], labels[rows]))
            merits[fit] = (scores * truth).mean(axis=0) / (scores.std(axis=0) + 1e-30)
    return merits


def _run(
    tokens: Tokens, centre: np.ndarray, vectors: _Vectors, residuals: np.ndarray | None = None
) -> tuple[np.ndarray, _Vectors]:
    """Make one pass, and return the (transcript, training set, run) pooled scores.

    With `residuals`, also return the gradients of the scores' sum, weighted by those.
    """
    shape = vectors.value.shape
    joined = np.stack(vectors, axis=1).reshape(shape[0], -1)
    pooled, gradients = np.empty((len(tokens), *shape[1:])), np.zeros_like(joined)
    for batch in tokens.batches():
        values = batch.values - centre
        outputs = (values @ joined).reshape(len(values), 2, *shape[1:])
        for row, own in enumerate(batch.split(outputs), batch.rows.start):
            scores = own[:, 0].copy()
            weights = np.exp(own[:, 1] - own[:, 1].max(axis=0))
            weights /= weights.sum(axis=0)
            pooled[row] = score = (weights * scores).sum(axis=0)
            if residuals is not None:
                # The outputs make way for the gradients with respect to them.
                own[:, 0] = weights * residuals[row]
                own[:, 1] = own[:, 0] * (scores - score)
        if residuals is not None:
            gradients += values.T @ outputs.reshape(len(values), -1)
    return pooled, _Vectors(*gradients.reshape(shape[0], 2, *shape[1:]).swapaxes(0, 1))
