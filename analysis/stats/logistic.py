"""Fit linear probes for many label vectors at once.

The features are first rotated onto their principal axes. That does not change an L2-penalised fit,
and leaves at most one axis per prompt. All label vectors then take Newton steps together, each
solved by conjugate gradients, so nearly all the work is in matrix products.
"""

from collections.abc import Callable

import numpy as np
from sklearn.linear_model import LogisticRegression

# A fit takes features (prompt, dim) and labels (prompt, run). It returns weights (dim, run) and
# biases (run,).
Fit = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

# Vectors that vary by less than this share of their length hold only float32 rounding, which
# standardising would blow up into something that a probe can fit.
ROUNDING = 1e-4


def fit_logistic(
    features: np.ndarray, labels: np.ndarray, *, standardise: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Fit L2 logistic regression with C = 1 and a free bias. The weights apply to raw features."""
    centred, mean, deviation = _centre(features)
    if not deviation.any():
        return np.zeros((len(mean), labels.shape[1])), np.zeros(labels.shape[1])
    scale = np.divide(1.0, deviation, out=np.zeros_like(mean), where=deviation > 0)
    if standardise:
        centred *= scale

    wide = centred.shape[1] > len(centred)
    spectrum, axes = np.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    keep = spectrum > spectrum[-1] * 1e-14
    spectrum, axes = spectrum[keep], axes[:, keep]
    rotated = axes * np.sqrt(spectrum) if wide else centred @ axes
    solution, bias = _newton(rotated, spectrum, labels)
    if wide:
        weights = centred.T @ (axes @ (solution / np.sqrt(spectrum)[:, None]))
    else:
        weights = axes @ solution

    if standardise:
        weights *= scale[:, None]
    return weights, bias - mean @ weights


def fit_means(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the difference of the two classes' means, with a score of zero half way between them.

    It is scaled so that the scores have a standard deviation of 1, which lets different layers'
    scores be pooled.
    """
    centred, mean, deviation = _centre(features)
    centred *= deviation > 0
    ones, zeros = (centred.T @ (side / side.sum(axis=0)) for side in (labels == 1, labels == 0))
    weights = ones - zeros
    weights /= (centred @ weights).std(axis=0) + 1e-300
    return weights, -(weights * (mean[:, None] + (ones + zeros) / 2)).sum(axis=0)


def fit_study_1(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit as study 1 did, without standardising.

    The real labels use scikit-learn's solver, as the study did, which stops a little short of the
    optimum. The shuffles use the fast solver.
    """
    weights, bias = fit_logistic(features, labels, standardise=False)
    if weights.any():
        fitted = LogisticRegression(C=1.0, max_iter=1000).fit(features, labels[:, 0])
        weights[:, 0], bias[0] = fitted.coef_[0], fitted.intercept_[0]
    return weights, bias


def _centre(features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return centred float64 features, their means and their standard deviations.

    A deviation is set to 0 where the only variation is rounding error.
    """
    centred = features.astype(np.float64)
    mean = centred.mean(axis=0)
    centred -= mean
    deviation = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(centred))
    deviation *= deviation > 1e-12 * np.abs(mean)
    deviation *= np.linalg.norm(deviation) > ROUNDING * np.linalg.norm(mean)
    return centred, mean, deviation


def _newton(
    rotated: np.ndarray, spectrum: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise the penalised log loss by Newton's method, and return the weights and biases.

    `rotated` (prompt, axis) has orthogonal columns, whose squared lengths are `spectrum`.
    """
    design = np.column_stack([rotated, np.ones(len(rotated))])
    rough = design.astype(np.float32)
    lengths = np.append(spectrum, len(rotated))[:, None]
    penalty = np.append(np.ones_like(spectrum), 0.0)[:, None]
    signs = 2.0 * labels - 1.0
    theta = np.zeros((design.shape[1], labels.shape[1]))
    margins = np.zeros(labels.shape)

    for _ in range(200):
        miss = _miss(margins)
        gradient = penalty * theta - design.T @ (signs * miss)
        curvature = miss * (1 - miss) + 1e-30
        # If every prompt had the same curvature, the Hessian would be this diagonal.
        diagonal = penalty + lengths * curvature.mean(axis=0)
        step = _conjugate_gradients(rough, curvature, penalty, diagonal, -gradient)
        change = signs * (design @ step)
        size = _line_search(margins, change, theta[:-1], step[:-1])
        theta += size * step
        margins += size * change
        if np.abs(change).max() < 1e-5:
            return theta[:-1], theta[-1]
    raise ArithmeticError("The probe's solver did not converge. Please report this.")


def _conjugate_gradients(
    design: np.ndarray,
    curvature: np.ndarray,
    penalty: np.ndarray,
    diagonal: np.ndarray,
    residual: np.ndarray,
) -> np.ndarray:
    """Solve for each run's Newton step, stopping once its residual has shrunk tenfold.

    Such a rough step can be found in float32. The gradient, which decides where the optimum is,
    stays in float64.
    """
    norm = np.sqrt(_dot(residual, residual / diagonal)) + 1e-300
    curvature, penalty, diagonal, residual = (
        array.astype(np.float32) for array in (curvature, penalty, diagonal, residual / norm)
    )
    step = np.zeros_like(residual)
    direction = residual / diagonal
    error = start = _dot(residual, direction)
    for _ in range(len(residual) + 20):
        product = penalty * direction + design.T @ (curvature * (design @ direction))
        size = error / (_dot(direction, product) + 1e-30)
        step += size * direction
        residual = residual - size * product
        scaled = residual / diagonal
        previous, error = error, _dot(residual, scaled)
        if (error <= 1e-2 * start).all():
            break
        direction = scaled + error / (previous + 1e-30) * direction
    return step * norm


def _line_search(
    margins: np.ndarray, change: np.ndarray, weights: np.ndarray, step: np.ndarray
) -> np.ndarray:
    """Return how far each run should go along its step, to about where the loss stops falling.

    On separable data that is several Newton steps away, so going past 1 saves most iterations.
    """
    along, squared = _dot(weights, step), _dot(step, step)
    size = np.ones(len(along))
    # Over a step this short the loss is nearly quadratic, so its minimum is at 1.
    if np.abs(change).max() < 0.3:
        return size
    low, high = np.zeros_like(size), np.full_like(size, np.inf)
    for _ in range(40):
        miss = _miss(margins + size * change)
        slope = along + size * squared - _dot(miss, change)
        newton = size - slope / (squared + _dot(miss * (1 - miss), change**2) + 1e-300)
        if (np.abs(newton - size) * np.abs(change).max(axis=0) < 0.2).all():
            break
        low, high = np.where(slope <= 0, size, low), np.where(slope > 0, size, high)
        size = np.where(
            (low <= newton) & (newton < high), newton, (low + np.minimum(high, 4 * size)) / 2
        )
    return size


def _miss(margins: np.ndarray) -> np.ndarray:
    """Return the probability of the wrong label. numpy's `exp` is much faster than `expit`."""
    return 1 / (1 + np.exp(np.minimum(margins, 700)))


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", left, right)
