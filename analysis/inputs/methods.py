"""Turn the user's choice of a method and a pooling into a `Fitter`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from sklearn.base import BaseEstimator, is_classifier

from analysis.stats.attention import fit_attention
from analysis.stats.estimators import fit_estimator
from analysis.stats.fitters import Fit, Fitter, InTurns, OnVectors
from analysis.stats.intervals import FEWEST_SHUFFLES
from analysis.stats.logistic import fit_logistic, fit_means, fit_study_1
from analysis.stats.mlp import fit_mlp
from analysis.stats.pooled import Pooled
from store import InputError
from store.pooling import POOLS

METHODS = ("logistic", "means", "mlp", "attention")
_RUNS_AT_ONCE = 1 + FEWEST_SHUFFLES


@dataclass(frozen=True)
class Method:
    """A way to fit a probe.

    Attributes:
        name: What results and saved probes call it.
        fitter: What fits it.
        pool: How it pools its tokens' scores, or None if it reads one vector a prompt.
        shuffles: How many times it is refitted on shuffled labels by default.
        can_save: Whether it gives a probe that can be saved.
    """

    name: str
    fitter: Fitter[Any]
    pool: str | None = None
    shuffles: int = FEWEST_SHUFFLES
    can_save: bool = True


def choose_method(
    method: Any, pool: str | None = None, *, preset: str | None = None, seed: int = 0
) -> Method:
    """Check the user's choices. `method` is one of `METHODS`, or a scikit-learn classifier."""
    _check_names(method, pool, preset)
    named = isinstance(method, str)
    if preset:
        if method != "logistic" or pool:
            raise InputError(
                "The study-1 preset is a logistic probe at one position. Drop --preset, or "
                "--method and --pool."
            )
        return Method(preset, OnVectors(fit_study_1), shuffles=30)
    if method == "attention":
        if pool:
            raise InputError("An attention probe learns how to pool its tokens. Drop --pool.")
        return Method("attention", InTurns(fit_attention, _RUNS_AT_ONCE), "attention")

    fits: dict[str, Fit] = {"logistic": fit_logistic, "means": fit_means}
    if named and method in fits and not pool:
        # The linear solvers fit many shuffles for little more than the cost of one.
        return Method(method, OnVectors(fits[method]), shuffles=99)
    fits["mlp"] = partial(fit_mlp, seed=seed)
    fit = fits[method] if named else partial(fit_estimator, estimator=method, seed=seed)
    fitter: Fitter[Any] = Pooled(fit, pool) if pool else OnVectors(fit)
    if named:
        return Method(method, InTurns(fitter, _RUNS_AT_ONCE), pool)
    # A fitted classifier may keep a copy of its training set, as nearest neighbours do.
    return Method(_name_of(method), InTurns(fitter, 1), pool, can_save=False)


def _check_names(method: Any, pool: str | None, preset: str | None) -> None:
    if preset not in (None, "study-1"):
        raise InputError(f"There is no preset {preset!r} for a probe. Give --preset study-1.")
    named = isinstance(method, str)
    if named and method not in METHODS:
        raise InputError(f"There is no method {method!r}. Give --method {' or '.join(METHODS)}.")
    if not named and not (isinstance(method, BaseEstimator) and is_classifier(method)):
        raise InputError(
            f"The method is {method!r}, which is not a scikit-learn classifier. Give one such as "
            f"SVC(), or one of {', '.join(METHODS)}."
        )
    if pool is not None and pool not in POOLS:
        raise InputError(f"There is no pooling {pool!r}. Give --pool {' or '.join(POOLS)}.")


def _name_of(estimator: Any) -> str:
    """Return the name of a classifier's class, or the names of a pipeline's steps."""
    steps = [step for _, step in getattr(estimator, "steps", [("", estimator)])]
    return " + ".join(type(step).__name__ for step in steps if isinstance(step, BaseEstimator))
