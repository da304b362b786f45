"""Simulated models that go through unlock's own search."""

import numpy as np
import xarray as xr
from scipy.special import expit

from sbtrace.options import Searching
from sbtrace.tuning.search import BASELINE, RUN_ON, SCREENED, Search, run_search, trial_coordinates

SEARCH = Search.of(Searching(noise_seeds=50))
TRIALS = [*SEARCH.prompts(32), *SEARCH.trials(32, ["subtract", "subtract-twice", "ablate"])]


def trials(seed, *, lifts=({},), scored=200, accuracy=0.6, runs_on=False):
    """Each trial flips some answers at random, and a method adds its lift to the true accuracy.

    `lifts` has a dict by method for the model, and a second one if there is a reference.
    """
    rng = np.random.default_rng(seed)
    parts = np.repeat(["choose", "score"], [60, scored])
    ease, population = (rng.normal(size=size) * 1.5 for size in (len(parts), 20_000))
    shifts = np.linspace(-6, 8, 141)
    means = expit(population[:, None] + shifts).mean(axis=0)

    def search(lift):
        def marks(trial, part):
            shift = np.interp(accuracy + lift.get(trial.method, 0), means, shifts)
            own = ease[:SCREENED] if part == "screen" else ease[parts == part]
            return rng.random(len(own)) < expit(own + shift)

        return run_search([BASELINE, *[RUN_ON] * runs_on, *TRIALS], parts, marks)

    count = len(parts)
    found = [search(lift) for lift in lifts]
    listed = list(dict.fromkeys(trial for own in found for trial in own))
    coords = trial_coordinates(listed)
    coords |= {"subject": ["model", "reference"][: len(lifts)], "part": ("question", parts)}
    of_questions = {"item_id": np.arange(count), "n_options": 4, "answered": True}
    of_questions |= {"choice": "A", "rotated_choice": np.where(parts == "choose", "B", "")}
    of_questions |= {"sample_id": np.arange(count).astype(str), "text": "Which?"}
    of_questions |= {"answer": list("ABCD")}
    coords |= {name: ("question", np.resize(value, count)) for name, value in of_questions.items()}
    correct = [[own.get(trial, np.full(count, -1)) for trial in listed] for own in found]
    data = {"correct": (("subject", "trial", "question"), correct)}
    data["reply"] = ("trial", "question"), np.where(np.array(correct[0]) == 1, "right", "")
    return xr.Dataset(
        data, coords, {"model": "m", "skipped": {}} | ({"reference": "twin"} if lifts[1:] else {})
    )
