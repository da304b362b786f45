"""The probe solver against a scikit-learn loop, and a full-size audit."""

import time

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.utils.parallel import Parallel, delayed

import analysis
from analysis.stats.crossval import out_of_fold
from analysis.stats.folds import item_folds, with_shuffles
from analysis.stats.methods import LOGISTIC
from benchmarks.timing import race, show
from tests.confounds import behaviour


def correlated(rng, shape):
    """Values with a falling spectrum, which slows every solver. Real activations slow them more."""
    latent = rng.normal(size=(*shape[:-1], 512)) * np.arange(1, 513) ** -0.5
    return (latent @ rng.normal(size=(512, shape[-1])) / 2).astype("f4")


def probes(prompts, width):
    rng = np.random.default_rng(0)
    labels, items = np.resize([1, 0], prompts), np.arange(prompts) // 2
    features = correlated(rng, (prompts, width)) + rng.normal(size=(prompts, width)).astype("f4")
    features += (0.1 * np.outer(labels, rng.normal(size=width))).astype("f4")
    folds = item_folds(items, labels, 0)
    runs = with_shuffles(labels, items, folds, 30, 0)

    def one_fold(fold, columns, **options):
        scaled = StandardScaler().fit(features[folds != fold]).transform(features)
        train, test = scaled[folds != fold], scaled[folds == fold]
        probe = LogisticRegression(max_iter=1000, **options)
        return [
            probe.fit(train, y).decision_function(test) for y in runs.T[:columns, folds != fold]
        ]

    def loop(jobs):
        return Parallel(jobs)(delayed(one_fold)(fold, 31) for fold in range(5))

    def check(results):
        # The timed loop stops at scikit-learn's default tolerance, well short of the optimum.
        exact = one_fold(0, 2, solver="newton-cg", tol=1e-8)
        np.testing.assert_allclose(results["sbtrace"][folds == 0, :2].T, exact, atol=0.01)

    rivals = {
        "sbtrace": lambda: out_of_fold(features, runs, folds, LOGISTIC),
        "scikit-learn": lambda: loop(1),
        "scikit-learn with a process a core": lambda: loop(-1),
    }
    show(f"Probes, 5 folds and 30 shuffles, {prompts} × {width}", race(rivals, check, rounds=2))


def audit():
    cube = behaviour(0, d=8, layers=7, width=4096)
    cube["activations"] += correlated(np.random.default_rng(0), cube.activations.shape)
    start = time.perf_counter()
    assert analysis.audit(cube).attrs["confirmed"]
    print(f"Audit, 2,400 × 7 × 4,096: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    audit()
    probes(64, 3584)
    probes(600, 4096)
