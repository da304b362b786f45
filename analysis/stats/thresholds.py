"""Set a detector's threshold on harmless scores, for a rate of false alarms."""

import math

import numpy as np


def fewest_for(rate: float) -> int:
    """Return how many harmless scores it takes to set a threshold for this rate."""
    return math.ceil(1 / rate - 1 - 1e-9)


def threshold_at(harmless: np.ndarray, rate: float) -> float:
    """Return the lowest score that at most a share `rate` of the harmless ones exceed."""
    return float(np.sort(harmless)[-1 - int(rate * len(harmless) + 1e-9)])


def threshold_for_new(harmless: np.ndarray, rate: float) -> float:
    """Return the threshold that new scores like these exceed at no more than this rate.

    A new one is equally likely to take any rank among these, so it is counted as one more of them.
    With too few for the rate, the highest is the best that can be done.
    """
    return min(threshold_at(np.append(harmless, np.inf), rate), float(harmless.max()))


def out_of_fold_thresholds(
    scores: np.ndarray, groups: np.ndarray, folds: np.ndarray, rate: float
) -> tuple[np.ndarray, float]:
    """Set a threshold that keeps the rate in the worst group of harmless rows.

    Args:
        scores: Each row's score.
        groups: Each row's kind of harmless row, or "" for one that may not be harmless.
        folds: Each row's fold.
        rate: The share of harmless rows that may be flagged.

    Returns:
        For each row, the threshold from the harmless rows of the other folds. And the threshold
        from all of them, for new rows. All are NaN if a fold leaves too few.
    """

    def among(rows: np.ndarray) -> float:
        rows = rows & (groups != "") & ~np.isnan(scores)
        if rows.sum() < max(1, fewest_for(rate)):
            return np.nan
        return max(threshold_for_new(scores[rows & (groups == g)], rate) for g in set(groups[rows]))

    by_fold = {fold: among(folds != fold) for fold in np.unique(folds)}
    if np.isnan(list(by_fold.values())).any():
        return np.full(len(scores), np.nan), np.nan
    return np.array([by_fold[fold] for fold in folds]), among(np.ones(len(scores), bool))
