"""How often the audit confirms a confound or a behaviour.

Name sections to run only those:
python -m benchmarks.verdicts confounds behaviour kinds power
"""

import sys
from collections import Counter

import numpy as np

import analysis
from tests import confounds as made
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


if __name__ == "__main__":
    sections = {one.__name__: one for one in (confounds, behaviour, kinds, power)}
    for name in sys.argv[1:] or sections:
        sections[name]()
