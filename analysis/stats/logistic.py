"""Fit linear probes for many label vectors at once.

A small problem, or one with many label vectors, is first rotated onto its principal axes. That does
not change an L2-penalised fit, leaves at most one axis per row, and makes the solver's steps easy.
A large problem cannot repay the rotation, so only its leading axes are found, to guide the steps.
There, a few label vectors on many training sets are also solved in the same steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from analysis.stats.newton import newton
from analysis.stats.whitening import Spectrum

# Vectors that vary by less than this share of their length hold only float32 rounding, which
# standardising would blow up into something that a probe can fit.
ROUNDING = 1e-4

# Training sets are fitted together with at most this many label vectors, and above this size.
_FEW_RUNS, _SMALL = 4, 512
_CHUNK = 2**18  # Features are widened to float64 this many values at a time.


class Linear(NamedTuple):
    """One linear probe for each run: (dim, run) weights of raw features, and (run,) biases."""

    weights: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights + self.bias

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the first run's probe as the arrays of a `store.TokenProbe`."""
        weight = self.weights[:, :1].T
        return {"centre": np.zeros(weight.shape[1]), "weight": weight, "bias": self.bias[:1]}


class Moments(NamedTuple):
    """The features' (dim,) means, and the inverses of their standard deviations.

    A scale is 0 where the only variation is rounding error.
    """

    mean: np.ndarray
    scale: np.ndarray

    def standardised(self, features: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Standardise in float64, and keep the result in float32, in `out` if that is given."""
        out = np.empty(features.shape, np.float32) if out is None else out
        for rows in _chunks(features):
            out[rows] = (features[rows] - self.mean) * self.scale
        return out


def moments(features: np.ndarray, weights: np.ndarray | None = None) -> Moments:
    """Measure (row, dim) features, counting each row by its weight."""
    weights = np.ones(len(features)) if weights is None else weights
    total, chunks = weights.sum(), _chunks(features)
    mean = np.sum([weights[rows] @ features[rows] for rows in chunks], axis=0) / total
    squares = np.sum([weights[rows] @ (features[rows] - mean) ** 2 for rows in chunks], axis=0)
    deviation = np.sqrt(squares / total)
    deviation *= deviation > 1e-12 * np.abs(mean)
    deviation *= np.linalg.norm(deviation) > ROUNDING * np.linalg.norm(mean)
    return Moments(mean, np.divide(1.0, deviation, out=np.zeros_like(mean), where=deviation > 0))


def fit_logistic(
    features: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    standardise: bool = True,
) -> Linear:
    """Fit L2 logistic regression with C = 1 and a free bias, counting each row by its weight."""
    weights = np.ones(len(features)) if weights is None else weights
    mean, scale = measured = moments(features, weights)
    if not scale.any():
        return Linear(np.zeros((len(mean), labels.shape[1])), np.zeros(labels.shape[1]))
    if not standardise:
        scale = np.ones_like(scale)
    if not standardise or _repays_rotation(len(features), len(mean), labels.shape[1]):
        centred = features - mean
        centred *= scale
        direction, bias = _solve_rotated(centred, labels, weights)
    else:
        direction, bias = _solve_unrotated(_design(features, measured), labels, weights)
    direction *= scale[:, None]
    return Linear(direction, bias - mean @ direction)


def fit_together(
    features: np.ndarray, labels: np.ndarray, trained: Sequence[np.ndarray]
) -> list[Linear] | None:
    """Do as `fit_logistic` does on each training set, or return None if that is better done apart.

    Each training set becomes a run that gives the other rows no weight. Standardising a feature by
    that set is the same as scaling its penalty by its variance there.
    """
    rows, runs = np.any(trained, axis=0), labels.shape[1]
    if len(trained) == 1 or runs > _FEW_RUNS or min(rows.sum(), features.shape[1]) <= _SMALL:
        return None
    features, members = features[rows], np.array(trained, float)[:, rows]
    mean, scale = measured = moments(features)
    design, shares = _design(features, measured), members / members.sum(axis=1, keepdims=True)
    first, second = (
        sum(shares[:, part] @ design[part, :-1].astype(float) ** power for part in _chunks(design))
        for power in (1, 2)
    )
    variances = np.where(scale > 0, second - first**2, 1.0)
    if not scale.any() or variances.min() < 1e-3:  # Some feature hardly varies in some set.
        return None
    weights, penalty = (array.T.repeat(runs, axis=1) for array in (members, variances))
    direction, bias = _solve_unrotated(
        design, np.tile(labels[rows], len(trained)), weights, penalty
    )
    direction *= scale[:, None]
    parts = (np.hsplit(array, len(trained)) for array in (direction, bias - mean @ direction))
    return list(map(Linear, *parts))


def fit_means(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> Linear:
    """Fit the difference of the two classes' means, with a score of zero half way between them.

    It is scaled so that the scores have a standard deviation of 1, which lets different layers'
    scores be pooled.
    """
    weights = np.ones(len(features)) if weights is None else weights
    mean, scale = moments(features, weights)
    centred = features - mean
    centred *= scale > 0
    sides = (weights[:, None] * (labels == side) for side in (1, 0))
    ones, zeros = (centred.T @ (side / side.sum(axis=0)) for side in sides)
    direction = ones - zeros
    direction /= np.sqrt(np.average((centred @ direction) ** 2, axis=0, weights=weights)) + 1e-300
    return Linear(direction, -(direction * (mean[:, None] + (ones + zeros) / 2)).sum(axis=0))


def fit_study_1(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> Linear:
    """Fit as study 1 did, without standardising.

    The real labels use scikit-learn's solver, as the study did, which stops a little short of the
    optimum. The shuffles use the fast solver.
    """
    direction, bias = fit_logistic(features, labels, weights, standardise=False)
    if direction.any():
        fitted = LogisticRegression(C=1.0, max_iter=1000).fit(features, labels[:, 0], weights)
        direction[:, 0], bias[0] = fitted.coef_[0], fitted.intercept_[0]
    return Linear(direction, bias)


def _repays_rotation(rows: int, dim: int, runs: int) -> bool:
    """Return whether a rotation, whose cost grows as the cube of its size, saves time in all."""
    return min(rows, dim) <= max(128 if rows > dim else 1024, 16 * runs)


def _solve_rotated(
    centred: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    wide = centred.shape[1] > len(centred)
    spectrum, axes = np.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    keep = spectrum > spectrum[-1] * 1e-14
    spectrum, axes = spectrum[keep], axes[:, keep]
    rotated = axes * np.sqrt(spectrum) if wide else centred @ axes
    lengths = np.append(spectrum, len(rotated)).astype(np.float32)[:, None]
    penalty = np.append(np.ones_like(spectrum), 0).astype(np.float32)[:, None]

    def precondition(curvature: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        # If every row had the same curvature, the Hessian would be this diagonal.
        return vectors / (penalty + lengths * curvature)

    design = np.column_stack([rotated, np.ones(len(rotated))])
    solution, bias = newton(design, labels, weights, precondition)
    if wide:
        return centred.T @ (axes @ (solution / np.sqrt(spectrum)[:, None])), bias
    return axes @ solution, bias


def _design(features: np.ndarray, measured: Moments) -> np.ndarray:
    design = np.ones((len(features), features.shape[1] + 1), np.float32)
    measured.standardised(features, out=design[:, :-1])
    return design


def _solve_unrotated(
    design: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    spectrum = Spectrum.of(design[:, :-1])

    def precondition(curvature: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        total = len(design) * curvature
        return np.vstack([spectrum.solve(vectors[:-1], total, ridge=1.0), vectors[-1] / total])

    return newton(design, labels, weights, precondition, penalty)


def _chunks(features: np.ndarray) -> list[slice]:
    size = max(1, _CHUNK // features.shape[1])
    return [slice(start, start + size) for start in range(0, len(features), size)]
