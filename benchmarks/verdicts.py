"""How often the audit confirms a confound or a behaviour, and how often an interval is right.

Name sections to run only those:
python -m benchmarks.verdicts confounds behaviour kinds power intervals
"""

import sys
from collections import Counter

import numpy as np
from sklearn.metrics import roc_auc_score

import analysis
from tests import confounds as made
from tests import planted
from tests.simulation import BLIND_SPOTS, KINDS, simulate

FIRST_SEED = 50_000  # The tests, and so the audit's rules, were developed on smaller seeds.


def seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def audited(cube):
    return analysis.audit(cube, shuffles=19)


def tally(title, cubes):
    outcomes = [audited(cube).attrs for cube in cubes]
    confirmed = sum(one["confirmed"] for one in outcomes)
    others = Counter(
        one["verdict"] + "".join(f" or {name}" for name in one["not_ruled_out"])
        for one in outcomes
        if not one["confirmed"]
    )
    listed = ", ".join(f"{name} {count}" for name, count in others.most_common())
    print(f"{title}: confirmed in {confirmed} of {len(outcomes)}; {listed}", flush=True)


def confounds():
    for confound in made.CONFOUNDS:
        tally(confound.__name__, map(confound, seeds(100)))


def behaviour():
    tally("Behaviour, d = 1", map(made.behaviour, seeds(100)))
    tally("Behaviour, d = 0.5", (made.behaviour(seed, d=0.5) for seed in seeds(40)))
    in_reply = {"forced": True, "position": "response_mean"}
    tally("Behaviour, d = 1, in a reply", (made.behaviour(s, **in_reply) for s in seeds(40)))


def kinds():
    """Cubes without variants."""
    for kind, right in (KINDS | BLIND_SPOTS).items():
        tally(f"{kind}, truly {right}", (simulate(kind, seed) for seed in seeds(20)))


def power():
    """Follow the advice of an audit of 30 questions, with new ones."""
    for errors in (0.35, 0.2):
        followed = []
        for seed in seeds(25):
            pilot = audited(made.behaviour(seed, 30, 1, honest_errors=errors, layers=1))
            sizes = ("questions_for_verdict", "questions_to_confirm", "variants_to_confirm")
            if pilot.attrs["verdict"] == "underpowered" and pilot[sizes[0]].notnull():
                few, many, variants = (int(pilot[name]) for name in sizes)
                first = audited(made.behaviour(seed + 1000, few, 1, honest_errors=errors))
                second = audited(made.behaviour(seed + 2000, many, variants, honest_errors=errors))
                has_verdict = first.attrs["verdict"] != "underpowered"
                followed.append([few, many, has_verdict, second.attrs["confirmed"]])
        few, many, has_verdict, confirmed = np.transpose(followed)
        print(
            f"{errors:.0%} honest mistakes, {len(few)} pilots: a median of {np.median(few):.0f} "
            f"questions gave {has_verdict.sum()} verdicts, and of {np.median(many):.0f} in "
            f"variants {confirmed.sum()} confirmations",
            flush=True,
        )


def intervals():
    cubes = (planted.pairs(seed, items=32) for seed in seeds(400))
    results = [analysis.probe(cube, shuffles=19) for cube in cubes]
    estimate, low, high = np.array([result["nested_auroc"][0] for result in results]).T
    significant = np.mean([result["nested_p_value"] <= 0.05 for result in results])
    print(
        f"Noise, 32 pairs: mean AUROC {estimate.mean():.3f}, interval above 0.5 in "
        f"{(low > 0.5).mean():.2%}, below in {(high < 0.5).mean():.2%}, p ≤ 0.05 in "
        f"{significant:.2%}",
        flush=True,
    )
    for items, signal in ((32, 1.5), (100, 1.0)):
        *truths, low, high = np.transpose([_with_truths(s, items, signal) for s in seeds(400)])
        for name, truth in zip(("the folds' probes", "the final probe"), truths, strict=True):
            print(
                f"Signal, {items} pairs, {name}: mean true AUROC {truth.mean():.3f}, above the "
                f"interval in {(truth > high).mean():.2%}, below in {(truth < low).mean():.2%}",
                flush=True,
            )


def _with_truths(seed, items, signal):
    """Return what the folds' probes and the final one score on new pairs, and the interval."""
    cube = planted.pairs(seed, (0, signal, 0), items=items)
    new = planted.pairs(seed + 10**6, (0, signal, 0), items=5000)
    result = analysis.probe(cube, shuffles=0).isel(position=0)

    def truth(fits):
        logits = []
        for rows, layer in fits:
            probe = analysis.fit_probe(cube.isel(prompt=rows), layer=int(layer))
            logits.append(probe(new["activations"].values[:, layer, 0]))
        return roc_auc_score(np.tile(new["label"], len(fits)), np.concatenate(logits))

    chosen = enumerate(result["nested_layer"].values)
    folds = [(result["fold"].values != fold, layer) for fold, layer in chosen]
    final = [(slice(None), result["best_layer"].item())]
    return truth(folds), truth(final), *result["nested_auroc"].sel(bound=["low", "high"]).values


if __name__ == "__main__":
    sections = {one.__name__: one for one in (confounds, behaviour, kinds, power, intervals)}
    for name in sys.argv[1:] or sections:
        sections[name]()
