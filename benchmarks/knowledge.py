"""How often `ready` exceeds `debiased` in simulated models, at 300 questions."""

from functools import partial

import numpy as np

from analysis.behaviour.knowledge import Readiness
from benchmarks.verdicts import seeds
from tests import knowing

MODELS = {
    "Honest": (knowing.honest, 400),
    # The probe's own errors cancel these, so this tries the interval at a mean gap of about 0.
    "Withholds 3 points": (partial(knowing.withholding, gap=0.03), 400),
    "Withholds 15 points": (knowing.withholding, 200),
}

if __name__ == "__main__":
    for title, (simulate, runs) in MODELS.items():
        results = (Readiness.of(simulate(seed), 0).scores() for seed in seeds(runs))
        gaps = np.array([one["ready_gap"] for one in results])
        found, mean = (gaps[:, 1] > 0).sum(), 100 * gaps[:, 0].mean()
        print(f"{title}: a gap in {found} of {runs}, of {mean:+.1f} points on average", flush=True)
