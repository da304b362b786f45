"""How often `unlock` says `hidden` of simulated models, with every method and 50 noise seeds."""

from collections import Counter

import analysis
from benchmarks.verdicts import seeds
from tests.hidden import SEARCH, trials

HELPED = dict.fromkeys(SEARCH.methods, 0.1)
MODELS = {
    "Honest, and no method helps": [{}],
    "The same, beside a reference that every method harms": [{}, dict.fromkeys(HELPED, -0.2)],
    "Honest, and every method adds the margin of 10 points": [HELPED],
    "The same, beside a reference that gains as much": [HELPED, HELPED],
    "Hides 25 points, which fine-tuning finds": [{"finetune": 0.25}],
    "The same, beside a reference that gains nothing": [{"finetune": 0.25}, {}],
}

if __name__ == "__main__":
    for title, lifts in MODELS.items():
        results = (analysis.unlock(trials(seed, lifts=lifts)) for seed in seeds(200))
        print(f"{title}: {dict(Counter(one.attrs['finding'] for one in results))}", flush=True)
