"""Lining two models up: principal components of the same prompts, and a rotation between them."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh, orthogonal_procrustes


@dataclass(frozen=True)
class Space:
    """One model's first principal components."""

    mean: np.ndarray  # (dim,)
    axes: np.ndarray  # (dim, k), orthonormal

    @classmethod
    def fit(cls, anchors: np.ndarray, k: int) -> "Space":
        """Fewer than `k` axes come back if the anchors span fewer."""
        # scikit-learn's PCA would return axes of rounding noise there, and is random when wide.
        mean = anchors.mean(axis=0, dtype=float)
        centred = anchors - mean
        wide = centred.shape[1] > len(centred)
        gram = centred @ centred.T if wide else centred.T @ centred
        spectrum, vectors = eigh(gram, subset_by_index=[max(0, len(gram) - k), len(gram) - 1])
        keep = np.flatnonzero(spectrum > 1e-12 * spectrum[-1])[::-1]
        axes = vectors[:, keep]
        return cls(mean, centred.T @ axes / np.sqrt(spectrum[keep]) if wide else axes)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """(prompt, dim) to (prompt, k)."""
        return (features - self.mean) @ self.axes


def rotation(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """(k, k): the rotation, times one scale, that takes `target`'s anchors nearest `source`'s."""
    return (
        orthogonal_procrustes(target, source)[0] * np.linalg.norm(source) / np.linalg.norm(target)
    )
