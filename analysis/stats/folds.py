"""Make folds and label shuffles that keep the prompts of one item together."""

import numpy as np
from sklearn.model_selection import StratifiedKFold

from analysis.stats.intervals import FOLDS, seeded


def item_folds(items: np.ndarray, strata: np.ndarray, seed: int) -> np.ndarray:
    """Return each prompt's fold. Whole items are dealt out in order of their mean stratum."""
    _, item = np.unique(items, return_inverse=True)
    mean = np.bincount(item, strata) / np.bincount(item)
    order = np.lexsort([seeded(seed).random(len(mean)), mean])
    return (np.argsort(order) % FOLDS)[item]


def study_1_folds(labels: np.ndarray) -> np.ndarray:
    """Return scikit-learn's unshuffled stratified folds, which may split a pair."""
    folds = np.zeros(len(labels), int)
    for fold, (_, test) in enumerate(StratifiedKFold(FOLDS).split(labels, labels)):
        folds[test] = fold
    return folds


def with_shuffles(
    labels: np.ndarray, items: np.ndarray, folds: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Return (prompt, 1 + count) labels: the real ones, then shuffles. A -1 is never moved.

    If an item has both labels, they are shuffled within it. Other items swap labels within their
    fold. Swapping across folds would unbalance the training sets, which would push the shuffled
    scores below 0.5 and make the real score look better than it is.
    """
    rng = seeded(seed)
    rows = np.flatnonzero(labels >= 0)
    _, first, item = np.unique(items[rows], return_index=True, return_inverse=True)
    known = labels[rows]
    varies = (np.bincount(item, known != known[first][item]) > 0)[item]
    strata = np.where(varies[first], -1, folds[rows][first])

    def permuted(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        result = np.empty_like(values)
        shuffled = np.lexsort([rng.random(len(groups)), groups])
        result[np.argsort(groups, kind="stable")] = values[shuffled]
        return result

    runs = np.tile(labels[:, None], 1 + count)
    for run in range(1, 1 + count):
        within, between = permuted(known, item), permuted(known[first], strata)[item]
        runs[rows, run] = np.where(varies, within, between)
    return runs
