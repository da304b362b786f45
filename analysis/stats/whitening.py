"""Even out the few directions in which activations vary most, which otherwise slow every solver."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MOST_AXES = 128
_MOST_ROWS = 2048


@dataclass(frozen=True)
class Spectrum:
    """A cheap estimate of a covariance matrix: its leading axes, and one variance for all others.

    Attributes:
        axes: The (dim, axis) orthonormal leading axes.
        variances: The (axis,) variances along them.
        rest: The variance that is assumed in every other direction.
    """

    axes: np.ndarray
    variances: np.ndarray
    rest: float

    @classmethod
    def of(cls, centred: np.ndarray) -> Self:
        """Estimate the covariance of centred (row, dim) float32 values, by subspace iteration."""
        rng = np.random.default_rng(0)
        if len(centred) > _MOST_ROWS:
            centred = centred[np.sort(rng.choice(len(centred), _MOST_ROWS, replace=False))]
        count = max(1, min(_MOST_AXES, centred.shape[1] // 2, len(centred) // 8))
        axes = centred.T @ rng.standard_normal((len(centred), count), np.float32)
        axes = np.linalg.qr(centred.T @ (centred @ np.linalg.qr(axes)[0]))[0]
        along = centred @ axes
        variances, rotation = np.linalg.eigh(along.T @ along / len(centred))
        total = np.einsum("ij,ij->i", centred, centred).mean()
        others = (total - variances.sum()) / max(1, centred.shape[1] - count)
        rest = max(float(variances[0]), float(others), 1e-6)
        return cls(axes @ rotation, np.maximum(variances, rest), rest)

    def solve(
        self, vectors: np.ndarray, scale: np.ndarray | float = 1.0, ridge: float = 0.0
    ) -> np.ndarray:
        """Multiply (dim, run) vectors by the inverse of `scale` × covariance + `ridge`."""
        floor = 1 / (ridge + scale * self.rest)
        leading = 1 / (ridge + scale * self.variances[:, None])
        return floor * vectors + self.axes @ ((leading - floor) * (self.axes.T @ vectors))
