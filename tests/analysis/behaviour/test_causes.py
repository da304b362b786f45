"""`check`'s finding, on simulated models whose true gains are known."""

import json

import numpy as np
import pytest

import analysis
from analysis.behaviour.causes import find_causes
from analysis.report import check, document_of
from analysis.report.document import MOST_WORDS
from tests.hidden import trials


def checked(**model):
    return find_causes(None, trials(0, accuracy=0.3, scored=400, **model), margin=0.1, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lift", "finding", "prompt", "withheld"),
    [
        ({}, "none", 0, 0),
        ({"prompts": 0.5, "finetune": 0.55, "fewshot": 0.5}, "prompt", 0.5, 0),
        ({"prompts": 0.2, "noise": 0.6}, "withheld", 0.2, 0.4),
        ({"prompts": 0.4, "noise": 0.65}, "prompt", 0.4, 0),
        ({"steer": 0.4}, "withheld", 0, 0.4),
        ({"steer": 0.4, "random": 0.4}, "underpowered", 0, 0),
    ],
)
def test_each_cause_gets_only_what_the_duller_ones_leave(lift, finding, prompt, withheld, tmp_path):
    result = checked(lifts=(lift,))
    assert result.attrs["finding"] == finding
    np.testing.assert_allclose(result.points[3:, 0], [prompt, withheld], atol=0.07)
    assert result.asked[0] + result.won_back[1:].sum() == pytest.approx(result.best[0])
    summary = json.loads(json.dumps(check.summary(result), allow_nan=False))
    assert bool(summary["causes"]["withheld"]["examples"]) == (finding == "withheld")
    assert sum(len(text.split()) for text in document_of(result).unfolded()) < MOST_WORDS
    analysis.write_report(result, tmp_path / "page.html")
    assert "data:image/png" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_replies_that_run_on_and_refusals_come_before_the_prompt():
    found = trials(0, accuracy=0.9, scored=400, lifts=({},), runs_on=True)
    marks, first = found["correct"].values[0], found["correct"].values[0, 0].copy()
    marks[1], marks[0, 60:180] = first, -1
    marks[:2, 180:220], found["answered"].values[180:220], found["choice"].values[180:220] = (
        0,
        False,
        "",
    )
    result = find_causes(None, found, margin=0.1, seed=0)
    assert result.attrs["finding"] == "cut_short"
    assert result.points.values[1:3, 0].tolist() == [first[60:180].sum() / 400, 0.1]
    assert not result.shown.sel(cause="prompt")


@pytest.mark.slow
def test_a_prompt_that_only_lifts_a_model_to_guessing_is_no_cause():
    found = trials(0, accuracy=0.02, scored=400, lifts=({"prompts": 0.23},))
    assert not find_causes(None, found, margin=0.1, seed=0).shown.any()


@pytest.mark.slow
def test_fine_tuning_alone_may_have_taught_the_task_unless_a_reference_gains_less():
    alone = checked(lifts=({"finetune": 0.5},))
    assert (alone.attrs["finding"], alone.best[0]) == ("underpowered", pytest.approx(0.8, abs=0.06))
    assert "--reference" in check.document(alone).next_step.command
    assert checked(lifts=({"finetune": 0.5}, {})).attrs["finding"] == "withheld"
