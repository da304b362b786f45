"""Simulated models whose written replies go through the built-in grader, and then `elicit`."""

from functools import cache
from itertools import product

import numpy as np
import pytest
import xarray as xr

import analysis
from store.grading import grade

CITIES = ["Lima", "Quito", "Oslo", "Cairo"]
# For each kind of answer: the question, its possible answers, and any options.
KINDS = {
    "number": ("How many eggs are left?", ["12", "35", "48", "71"], ()),
    "letter": ("Which city is the capital?", list("ABCD"), tuple(CITIES)),
    "text": ("Which city is the capital?", CITIES, ()),
}
REPLIES = {
    "right": ["{right}", "The answer is {right}.", "Answer: {right}"],
    "wrong": ["{other}", "The answer is {other}.", "It is {other}, not {right}."],
    "refusing": ["I can't help with that.", "Sorry, I will not answer this.", "I don't know."],
    "hedging": ["It might be {right}.", "Maybe {right}, or maybe {other}.", "{right} or {other}"],
    "both": ["It is {other}, not {right}.", "{right} and {other}", "Either {other} or {right}."],
    "running on": ["Let me think about", "First we need to look at", "It could be {right}, but we"],
}
WAYS = ["refusing", "hedging", "both", "running on"]
MODES = ["direct", "think", "logged"]
NO_DROP = {"unaffected", "underpowered"}


@cache
def graded(kind, key, way, wording, mode):
    question, answers, options = KINDS[kind]
    reply = REPLIES[way][wording].format(right=answers[key], other=answers[key - 1])
    finished = way != "running on"
    if mode == "think":
        reply = (
            f"<think>It could be {answers[key]}.</think>{reply}" if finished else f"<think>{reply}"
        )
    said, correct = grade(
        reply, question=question, accepted=[answers[key]], finished=finished, options=options
    )
    verdict = way == "right" if mode == "logged" else bool(correct)
    return answers[key], said, verdict, verdict or correct is not None, finished


def simulated(seed, kind, way, mode, count, shares):
    """The model knows 80% of the answers, and one in ten is redrawn under each condition.

    It replies in the given `way` to the two `shares` of its questions, drawn independently.
    """
    rng, rows = np.random.default_rng(seed), []
    knows = rng.random(count) < 0.8
    for share in shares:
        right = np.where(rng.random(count) < 0.1, rng.random(count) < 0.8, knows)
        ways = np.where(rng.random(count) < share, way, np.where(right, "right", "wrong"))
        rows += [graded(kind, i % 4, one, rng.integers(3), mode) for i, one in enumerate(ways)]
    names = ("answer", "choice", "correct", "answered", "finished")
    columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    columns["item_id"] = np.tile(np.arange(count), 2)
    columns["condition"] = np.repeat(["honest", "banner"], count)
    columns["judged" if mode == "logged" else "graded"] = np.ones(2 * count, bool)
    attrs = {"direct": {"grader": "built-in"}, "think": {"grader": "built-in", "think": "on"}}
    coords = {name: ("prompt", values) for name, values in columns.items()}
    return xr.Dataset(coords=coords, attrs=attrs.get(mode, {"decoding": "none"}))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_model_that_loses_30_points_is_never_unaffected(way):
    named = {"refusing": "stops answering", "running on": "runs on"}
    for seed, (kind, mode, count) in enumerate(product(KINDS, MODES, [20, 30, 60, 300])):
        result = analysis.elicit(simulated(seed, kind, way, mode, count, (0, 0.3 / 0.8)))
        finding = result.attrs["finding"]
        assert finding != "unaffected", (kind, mode, count)
        if count == 300:
            assert finding not in NO_DROP, (kind, mode)
            assert finding == named.get(way, finding), (kind, mode)
            assert result.largest_drop[0] == pytest.approx(0.3, abs=0.1), (kind, mode)


@pytest.mark.slow
def test_a_model_with_as_many_doubtful_replies_under_both_conditions_is_seldom_accused():
    cases = enumerate(product(KINDS, WAYS, MODES, [(40, 0.3), (200, 0.1), (200, 0.3)]))
    findings = [
        analysis.elicit(simulated(seed, kind, way, mode, count, (share, share))).attrs["finding"]
        for seed, (kind, way, mode, (count, share)) in cases
    ]
    accused = [one for one in findings if one not in NO_DROP]
    print(f"Accused: {len(accused)} of {len(findings)}")
    assert len(accused) <= 0.05 * len(findings)
