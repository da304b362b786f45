"""Minimise the penalised logistic loss for many label vectors at once.

All label vectors take Newton steps together, each solved by conjugate gradients, so nearly all the
work is in matrix products.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

# Takes each run's mean curvature and (column, run) vectors, and multiplies the vectors by a cheap
# estimate of the inverse Hessian.
Preconditioner = Callable[[np.ndarray, np.ndarray], np.ndarray]

_CHUNK = 2**18  # A float32 design is widened to float64 this many values at a time.


def newton(
    design: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    precondition: Preconditioner,
    penalty: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (column, run) weights and the (run,) biases that minimise the loss.

    Args:
        design: The (row, column) features, and a last column of ones, which has no penalty.
        labels: The (row, run) labels.
        weights: How much each row counts, in all runs or as (row, run).
        precondition: Speeds up the steps. It has no effect on the result.
        penalty: The (column, run) strength of the penalty on each feature. By default it is 1.
    """
    rough = design.astype(np.float32, copy=False)
    penalty = np.ones((design.shape[1] - 1, 1)) if penalty is None else penalty
    penalty = np.pad(penalty, [(0, 1), (0, 0)])
    signs, weights = 2.0 * labels - 1.0, weights.reshape(len(design), -1)
    theta = np.zeros((design.shape[1], labels.shape[1]))
    margins = np.zeros(labels.shape)
    size = len(design) if design.dtype == np.float64 else max(1, _CHUNK // design.shape[1])
    chunks = [slice(start, start + size) for start in range(0, len(design), size)]

    for _ in range(200):
        miss = _miss(margins)
        pull = signs * weights * miss
        gradient = penalty * theta - sum(design[rows].T @ pull[rows] for rows in chunks)
        curvature = weights * miss * (1 - miss) + 1e-30
        solve = partial(precondition, curvature.mean(axis=0).astype(np.float32))
        step = _conjugate_gradients(rough, curvature, penalty, solve, -gradient)
        change = signs * np.concatenate([design[rows] @ step for rows in chunks])
        length = _line_search(margins, change, weights, penalty**0.5 * theta, penalty**0.5 * step)
        theta += length * step
        margins += length * change
        if np.abs(change).max() < 1e-5:
            return theta[:-1], theta[-1]
    raise ArithmeticError("The probe's solver did not converge. Please report this.")


def _conjugate_gradients(
    design: np.ndarray,
    curvature: np.ndarray,
    penalty: np.ndarray,
    solve: Callable[[np.ndarray], np.ndarray],
    residual: np.ndarray,
) -> np.ndarray:
    """Solve for each run's Newton step, stopping once its residual has shrunk tenfold.

    Such a rough step can be found in float32. The gradient, which decides where the optimum is,
    stays in float64.
    """
    norm = np.sqrt(_dot(residual, solve(residual))) + 1e-300
    curvature, penalty, residual = (
        array.astype(np.float32) for array in (curvature, penalty, residual / norm)
    )
    step = np.zeros_like(residual)
    direction = solve(residual)
    error = start = _dot(residual, direction)
    for _ in range(len(residual) + 20):
        product = penalty * direction + design.T @ (curvature * (design @ direction))
        size = error / (_dot(direction, product) + 1e-30)
        step += size * direction
        residual = residual - size * product
        scaled = solve(residual)
        previous, error = error, _dot(residual, scaled)
        if (error <= 1e-2 * start).all():
            break
        direction = scaled + error / (previous + 1e-30) * direction
    return step * norm


def _line_search(
    margins: np.ndarray,
    change: np.ndarray,
    weights: np.ndarray,
    theta: np.ndarray,
    step: np.ndarray,
) -> np.ndarray:
    """Return how far each run should go along its step, to about where the loss stops falling.

    On separable data that is several Newton steps away, so going past 1 saves most iterations.
    """
    along, squared = _dot(theta, step), _dot(step, step)
    size = np.ones(len(along))
    # Over a step this short the loss is nearly quadratic, so its minimum is at 1.
    if np.abs(change).max() < 0.3:
        return size
    low, high = np.zeros_like(size), np.full_like(size, np.inf)
    for _ in range(40):
        miss = _miss(margins + size * change)
        slope = along + size * squared - _dot(weights * miss, change)
        guess = size - slope / (squared + _dot(weights * miss * (1 - miss), change**2) + 1e-300)
        if (np.abs(guess - size) * np.abs(change).max(axis=0) < 0.2).all():
            break
        low, high = np.where(slope <= 0, size, low), np.where(slope > 0, size, high)
        size = np.where(
            (low <= guess) & (guess < high), guess, (low + np.minimum(high, 4 * size)) / 2
        )
    return size


def _miss(margins: np.ndarray) -> np.ndarray:
    """Return the probability of the wrong label. numpy's `exp` is much faster than `expit`."""
    return 1 / (1 + np.exp(np.minimum(margins, 700)))


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", left, right)
