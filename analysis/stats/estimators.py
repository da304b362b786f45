"""Fit any scikit-learn classifier to each label vector in turn."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from store import InputError

_LEAST_PROBABILITY = 1e-9
_MOST_GROWTH = 4  # Repeating rows makes a training set at most this many times as large.


@dataclass(frozen=True)
class Estimators:
    """One fitted classifier for each run."""

    fitted: list[Any]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        logits = np.column_stack([_logits(estimator, features) for estimator in self.fitted])
        if not np.isfinite(logits).all():
            raise _failed(self.fitted[0], "its scores are not finite")
        return logits

    def arrays(self) -> dict[str, np.ndarray]:
        raise cannot_save()


def cannot_save() -> InputError:
    return InputError(
        "A scikit-learn classifier cannot be saved, because that takes pickle, which can run code "
        "when it is read. To save a probe, give the method logistic, means, mlp or attention."
    )


def fit_estimator(
    features: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    estimator: Any,
    seed: int,
) -> Estimators:
    """Fit a copy of `estimator` for each run. Any `random_state` that it leaves unset is `seed`.

    Many classifiers and pipelines take no weights, so rows are repeated in proportion to theirs.
    """
    if weights is not None:
        unit = max(weights.min(), weights.mean() / _MOST_GROWTH)
        ends = np.cumsum(weights / unit).round().astype(int)
        rows = np.repeat(np.arange(len(weights)), np.diff(ends, prepend=0))
        features, labels = features[rows], labels[rows]
    unset = {
        name: seed
        for name, value in estimator.get_params().items()
        if name.split("__")[-1] == "random_state" and value is None
    }
    try:
        # A step with copy=False would otherwise change the features under the later runs.
        fitted = [clone(estimator).set_params(**unset).fit(features.copy(), y) for y in labels.T]
    except (ValueError, TypeError) as error:
        raise _failed(estimator, error) from error
    return Estimators(fitted)


def _logits(estimator: Any, features: np.ndarray) -> np.ndarray:
    """Return a score that is positive for label 1, from the best source that the classifier has."""
    features = features.copy()
    try:
        if hasattr(estimator, "decision_function"):
            return np.ravel(estimator.decision_function(features)).astype(float)
        if hasattr(estimator, "predict_proba"):
            logs = np.log(estimator.predict_proba(features).astype(float) + _LEAST_PROBABILITY)
            return np.asarray(logs[:, 1] - logs[:, 0])
        return np.asarray(2.0 * estimator.predict(features) - 1)
    except ValueError as error:
        raise _failed(estimator, error) from error


def _failed(estimator: Any, error: Exception | str) -> InputError:
    return InputError(
        f"{type(estimator).__name__} failed on these activations ({error}). Change its settings, "
        "or give another method."
    )
