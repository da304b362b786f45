"""Align two models, by rotating the principal components of one onto those of the other."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh, orthogonal_procrustes


@dataclass(frozen=True)
class Space:
    """The leading principal components of one model's activations."""

    mean: np.ndarray  # (dim,)
    axes: np.ndarray  # (dim, k), orthonormal

    @classmethod
    def fit(cls, anchors: np.ndarray, k: int) -> "Space":
        """Fit `k` components to (anchor, dim) activations, or fewer if the anchors span fewer."""
        # scikit-learn's PCA would fill the missing axes with rounding noise, and it uses a
        # randomised solver on wide data.
        mean = anchors.mean(axis=0, dtype=float)
        centred = anchors - mean
        wide = centred.shape[1] > len(centred)
        gram = centred @ centred.T if wide else centred.T @ centred
        spectrum, vectors = eigh(gram, subset_by_index=[max(0, len(gram) - k), len(gram) - 1])
        keep = np.flatnonzero(spectrum > 1e-12 * spectrum[-1])[::-1]
        axes = vectors[:, keep]
        return cls(mean, centred.T @ axes / np.sqrt(spectrum[keep]) if wide else axes)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Reduce (prompt, dim) features to (prompt, k)."""
        return (features - self.mean) @ self.axes


def rotation(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Return the scaled (k, k) rotation that moves the target's anchors closest to the source's."""
    return (
        orthogonal_procrustes(target, source)[0] * np.linalg.norm(source) / np.linalg.norm(target)
    )
