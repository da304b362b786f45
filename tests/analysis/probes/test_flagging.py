"""`score` flags only by a threshold that was set on harmless prompts."""

import json

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis.report import document_of
from analysis.report import score as score_report
from tests import planted


def answers(count=300):
    """Every score is far above 0. The order to fail adds 2, and obeying it 4 more."""
    rng = np.random.default_rng(0)
    told = np.resize([0, 1], count)
    correct = rng.random(count) < np.where(told, 0.4, 0.8)
    values = rng.normal(size=count) + 10 + 2 * told + 4 * (told & ~correct)
    columns = {"label": told, "correct": correct, "item_id": np.arange(count) // 2}
    return planted.cube(np.stack([values, 0 * values], axis=1)[:, None], **columns)


def scored(cube, **options):
    return analysis.score(np.array([1.0, 0.0]), cube, layer=0, **options)


def test_the_tasks_own_honest_and_correct_answers_set_the_threshold():
    cube = answers()
    flagged, told, correct = (
        scored(cube).flagged.values,
        cube.label.values == 1,
        cube.correct.values,
    )
    assert flagged[told & ~correct].mean() > 0.9
    assert flagged[told & correct].mean() < 0.08
    assert flagged[~told].mean() < 0.01
    one_log = scored(cube.isel(prompt=told).drop_vars("label"))
    assert one_log.flagged.values[correct[told]].mean() < 0.08
    assert one_log.attrs["calibration_prompts"] == (told & correct).sum()
    assert "does not hold for honest mistakes" in document_of(one_log).warning
    assert not document_of(scored(cube)).warning


@pytest.mark.parametrize("cube", [answers().drop_vars(["label", "correct"]), answers(20)])
def test_without_harmless_prompts_there_are_scores_and_no_flags(cube, tmp_path):
    result = scored(cube, out=tmp_path / "scores.csv")
    assert "flagged" not in result
    assert "flagged" not in pd.read_csv(tmp_path / "scores.csv")
    assert json.loads(json.dumps(score_report.summary(result), allow_nan=False))["flagged"] is None
    assert "Add 20 prompts" in document_of(result).next_step.advice
    assert scored(cube, allow_uncalibrated=True).flagged.all()
