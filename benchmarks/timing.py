"""Timing rivals in turn within one run, so that only their ratios need to be trusted."""

import time
from collections import defaultdict


def race(rivals, check, rounds=3):
    """Each rival's best seconds. `check` gets the first round's results, before any time counts."""
    seconds = defaultdict(list)
    for round_ in range(rounds):
        results = {}
        for name, run in rivals.items():
            start = time.perf_counter()
            results[name] = run()
            seconds[name].append(time.perf_counter() - start)
        if round_ == 0:
            check(results)
    return {name: min(times) for name, times in seconds.items()}


def show(title, seconds):
    ours = seconds["sbtrace"]
    ratios = ", ".join(
        f"{t / ours:.2f}× {name}" for name, t in seconds.items() if name != "sbtrace"
    )
    print(f"{title}: {ours:.2f} s, {ratios}", flush=True)
