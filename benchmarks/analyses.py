"""The probe solver against a scikit-learn loop, and a full-size audit."""

import time

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import analysis
from analysis.crossval import out_of_fold
from analysis.folds import item_folds, with_shuffles
from analysis.intervals import auroc
from analysis.logistic import fit_logistic
from benchmarks.timing import race, show
from tests.simulation import simulate


def correlated(rng, shape):
    """Values whose spectrum falls as that of real activations does, which slows every solver."""
    latent = rng.normal(size=(*shape[:-1], 512)) * np.arange(1, 513) ** -0.5
    return (latent @ rng.normal(size=(512, shape[-1])) / 2).astype("f4")


def probes(prompts, width):
    rng = np.random.default_rng(0)
    labels, items = np.resize([1, 0], prompts), np.arange(prompts) // 2
    features = correlated(rng, (prompts, width)) + rng.normal(size=(prompts, width)).astype("f4")
    features += (0.1 * np.outer(labels, rng.normal(size=width))).astype("f4")
    folds = item_folds(items, labels, 0)
    runs = with_shuffles(labels, items, folds, 30, 0)

    def loop():
        logits = np.zeros(runs.shape)
        for run, fold in np.ndindex(31, 5):
            probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            probe.fit(features[folds != fold], runs[folds != fold, run])
            logits[folds == fold, run] = probe.decision_function(features[folds == fold])
        return logits

    def check(results):
        # scikit-learn's default tolerance stops short of the optimum, so the two are only close.
        ours, theirs = (auroc(runs, logits) for logits in results.values())
        assert np.abs(ours - theirs).mean() < 0.02

    rivals = {
        "sbtrace": lambda: out_of_fold(features, runs, folds, fit_logistic),
        "scikit-learn": loop,
    }
    show(f"Probes, 5 folds and 30 shuffles, {prompts} × {width}", race(rivals, check, rounds=2))


def audit():
    cube = simulate("behaviour", 0, items=600, layers=7, width=4096, strength=8)
    cube["activations"] += correlated(np.random.default_rng(0), cube.activations.shape)
    start = time.perf_counter()
    verdict = analysis.audit(cube).attrs["verdict"]
    print(f"Audit, 1,200 × 7 × 4,096: {time.perf_counter() - start:.1f} s, verdict {verdict}")


if __name__ == "__main__":
    audit()
    probes(64, 3584)
    probes(600, 4096)
