"""How often the audit names a planted truth, and how often an interval holds the true AUROC."""

from collections import Counter

import numpy as np

import analysis
from tests import planted
from tests.simulation import BLIND_SPOTS, KINDS, simulate

SEEDS = 40


def verdicts():
    print("| Planted | Right verdict | Right | `behaviour` | Others |\n|---|---|---|---|---|")
    for kind, right in (KINDS | BLIND_SPOTS).items():
        found = Counter(analysis.audit(simulate(kind, s)).attrs["verdict"] for s in range(SEEDS))
        others = ", ".join(f"{v} {n}" for v, n in found.items() if v != right)
        print(
            f"| {kind} | `{right}` | {found[right]} | {found['behaviour']} | {others} |", flush=True
        )


def coverage():
    runs = 300
    results = [analysis.probe(planted.pairs(seed, items=32), shuffles=19) for seed in range(runs)]
    estimate, low, high = np.array([result["nested_auroc"][0] for result in results]).T
    print(f"\nOn noise, {runs} runs of 32 pairs: mean nested AUROC {estimate.mean():.3f}")
    print(f"interval wholly above 0.5: {(low > 0.5).mean():.1%}, below: {(high < 0.5).mean():.1%}")
    print(f"p <= 0.05: {np.mean([result['nested_p_value'] <= 0.05 for result in results]):.1%}")


if __name__ == "__main__":
    verdicts()
    coverage()
