"""Fit a network with one hidden layer, for many label vectors at once."""

from dataclasses import dataclass

import numpy as np

from analysis.stats.intervals import seeded
from analysis.stats.logistic import moments

UNITS = 16
_STEPS = 240
_BATCH = 128
_RATE = 0.3
_MOMENTUM = 0.9
_DECAY = 0.02


@dataclass(frozen=True)
class Networks:
    """One network for each run, which reads raw features.

    Attributes:
        centre: The (dim,) mean that is subtracted first.
        hidden: The (dim, run × unit) weights of the hidden layers, side by side.
        hidden_bias: Their (run × unit,) intercepts.
        weight: The (run, unit) weights of the outputs.
        bias: Their (run,) intercepts.
    """

    centre: np.ndarray
    hidden: np.ndarray
    hidden_bias: np.ndarray
    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        centred = features - self.centre.astype(features.dtype)
        return self.forward(centred)[1]

    def forward(self, centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, run, unit) hidden values, and the (row, run) logits."""
        units = np.maximum(centred @ self.hidden + self.hidden_bias, 0)
        units = units.reshape(len(centred), *self.weight.shape)
        return units, np.einsum("nru,ru->nr", units, self.weight) + self.bias

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "centre": self.centre,
            "hidden": self.hidden[:, :UNITS].T.astype(float),
            "hidden_bias": self.hidden_bias[:UNITS].astype(float),
            "weight": self.weight[:1].astype(float),
            "bias": self.bias[:1].astype(float),
        }


def fit_mlp(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None, *, seed: int
) -> Networks:
    """Train on standardised features by gradient descent, with momentum and weight decay.

    Rows are drawn in proportion to their weights. Every run has the same start and the same rows,
    so a run's result does not depend on the others.
    """
    measured = moments(features, weights)
    values, axes = measured.standardised(features), None
    if values.shape[1] > 2 * len(values):
        # Gradients lie in the span of the rows, so nothing is lost by training there.
        axes = np.linalg.qr(values.T)[0]
        values = values @ axes
    net = _train(values, labels, weights, seeded(seed))
    hidden = net.hidden if axes is None else axes @ net.hidden
    hidden *= measured.scale[:, None]
    # With constant features, what is left would only repeat each training set's share of 1s.
    useful = np.float32(measured.scale.any())
    return Networks(measured.mean, hidden, net.hidden_bias, useful * net.weight, useful * net.bias)


def _train(
    values: np.ndarray, labels: np.ndarray, weights: np.ndarray | None, rng: np.random.Generator
) -> Networks:
    dim, runs = values.shape[1], labels.shape[1]
    length = np.sqrt(np.einsum("ij,ij->i", values, values).mean()) or 1.0
    start = rng.normal(size=(dim, UNITS)) / (2 * length)
    signs = np.resize([1.0, -1.0], UNITS) / np.sqrt(UNITS)
    shapes = (
        np.tile(start, runs),
        np.zeros(runs * UNITS),
        np.tile(signs, (runs, 1)),
        np.zeros(runs),
    )
    parameters = [array.astype(np.float32) for array in shapes]
    net, speeds = Networks(np.zeros(dim), *parameters), [np.zeros_like(p) for p in parameters]
    # The first layer's curvature grows with the largest variance of the features.
    first = 1 / max(1.0, _largest_variance(values, rng) / 4)
    shares = None if weights is None else weights / weights.sum()
    batches = rng.choice(len(values), (_STEPS, min(_BATCH, len(values))), p=shares)
    for step, rows in enumerate(batches):
        batch = values[rows]
        units, logits = net.forward(batch)
        error = (np.tanh(logits / 2) + 1 - 2 * labels[rows].astype(np.float32)) / (2 * len(rows))
        inner = (error[:, :, None] * net.weight * (units > 0)).reshape(len(rows), -1)
        gradients = (
            batch.T @ (inner * first),
            inner.sum(axis=0),
            np.einsum("nr,nru->ru", error, units),
            error.sum(axis=0),
        )
        rate = _RATE * (1 - step / _STEPS)
        for parameter, speed, gradient in zip(parameters, speeds, gradients, strict=True):
            speed *= _MOMENTUM
            speed += gradient
            if parameter.ndim == 2:
                parameter *= 1 - rate * _DECAY / (1 - _MOMENTUM)
            parameter -= np.multiply(speed, rate, out=gradient)
    return net


def _largest_variance(values: np.ndarray, rng: np.random.Generator) -> float:
    """Estimate the variance along the first principal axis, by power iteration."""
    axis = rng.standard_normal(values.shape[1], np.float32)
    for _ in range(8):
        axis = values.T @ (values @ (axis / (np.linalg.norm(axis) or 1))) / len(values)
    return float(np.linalg.norm(axis))
