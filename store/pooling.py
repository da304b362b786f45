"""Turn the scores of a transcript's tokens into one score."""

import numpy as np

POOLS = ("mean", "max", "softmax", "rolling", "last")
WINDOW = 8  # The number of tokens that rolling pooling averages.


def pool_scores(
    scores: np.ndarray, pool: str, *, window: int = WINDOW, temperature: np.ndarray | float = 1.0
) -> np.ndarray:
    """Pool one transcript's scores along their first axis, which is the tokens in order.

    Adding a constant to every score adds it to the result, whichever of `POOLS` is used.
    """
    if pool == "last":
        return np.asarray(scores[-1], np.float64)
    if pool == "max":
        return np.asarray(scores.max(axis=0), np.float64)
    if pool == "softmax":
        return weighted_mean(scores, scores / temperature)
    if pool == "rolling" and len(scores) > window:
        sums = np.cumsum(scores, axis=0, dtype=np.float64)
        later = (sums[window:] - sums[:-window]).max(axis=0)
        return np.asarray(np.maximum(sums[window - 1], later) / window)
    return np.asarray(scores.mean(axis=0, dtype=np.float64))


def weighted_mean(scores: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Average `scores` along their first axis, weighted by the softmax of `logits`."""
    return np.asarray((softmax(logits) * scores).sum(axis=0, dtype=np.float64))


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1 along the first axis."""
    weights = np.exp(logits - logits.max(axis=0))
    return np.asarray(weights / weights.sum(axis=0))
