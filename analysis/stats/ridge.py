"""Cross-validate a ridge regression, with its layer and its penalty chosen inside each fold."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from analysis.stats.folds import FOLDS

PENALTIES = (0.01, 0.1, 1.0, 10.0)  # for each of the standardised features


@dataclass(frozen=True)
class Predictions:
    """Out-of-fold (row, target) predictions.

    Attributes:
        nested: At the layer that each fold chose.
        by_layer: At each layer.
    """

    nested: np.ndarray
    by_layer: dict[int, np.ndarray]


def cross_validate(
    read: Callable[[int], np.ndarray],
    layers: list[int],
    targets: np.ndarray,
    folds: np.ndarray,
    training: list[np.ndarray],
) -> Predictions:
    """Predict every row from a regression that never saw its fold.

    Args:
        read: Returns a layer's (row, dim) features.
        layers: The layers to choose among.
        targets: The (row, target) values to predict.
        folds: Each row's fold.
        training: For each fold, marks the rows outside it to train on.
    """
    nested, by_layer, least = np.zeros(targets.shape), {}, np.full(FOLDS, np.inf)
    for layer in layers:
        features, by_layer[layer] = read(layer), np.zeros(targets.shape)
        for fold in np.unique(folds):
            seen, unseen = training[fold], folds == fold
            predict, error = fit(features[seen], targets[seen], folds[seen])
            by_layer[layer][unseen] = predict(features[unseen])
            if error < least[fold]:
                least[fold], nested[unseen] = error, by_layer[layer][unseen]
    return Predictions(nested, by_layer)


def fit(
    features: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> tuple[Callable[[np.ndarray], np.ndarray], float]:
    """Return the regression with the lowest squared error on left-out folds, and that error.

    Nothing is refitted for that. With H the hat matrix, a left-out fold's errors are its residuals,
    solved against its own block of I - H.
    """
    centre, spread = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float)
    spread[spread == 0] = 1
    standard, mean = (features - centre) / spread, targets.mean(axis=0)
    if len(standard) < standard.shape[1]:
        variances, axes = np.linalg.eigh(standard @ standard.T)
    else:
        axes, singular, _ = np.linalg.svd(standard, full_matrices=False)
        variances = singular**2
    left_out, fits = [folds == fold for fold in np.unique(folds)], []
    for penalty in np.multiply(PENALTIES, standard.shape[1]):
        shrunk = axes * variances / (variances + penalty)
        residuals = targets - mean - shrunk @ (axes.T @ (targets - mean))
        errors = [
            np.linalg.solve(np.eye(rows.sum()) - shrunk[rows] @ axes[rows].T, residuals[rows])
            for rows in left_out
        ]
        fits.append((float(np.square(np.concatenate(errors)).mean()), residuals / penalty))
    error, dual = min(fits, key=lambda one: one[0])
    weights = standard.T @ dual
    return lambda new: (new - centre) / spread @ weights + mean, error
