"""The knowledge readings, against scikit-learn and planted truths, and in `check`."""

import json

import numpy as np
import pytest
import xarray as xr
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.preprocessing import StandardScaler

import analysis
from analysis.behaviour.causes import find_causes
from analysis.behaviour.knowledge import Readiness, readings
from analysis.report import check, document_of
from analysis.report.document import MOST_WORDS
from analysis.stats import ridge
from store.table import debiased
from tests import knowing
from tests.hidden import trials


@pytest.mark.parametrize(("width", "noise"), [(8, 0.1), (8, 30), (200, 1)])
def test_the_ridge_and_its_choice_of_penalty_are_scikit_learns(width, noise):
    rng, folds = np.random.default_rng(0), np.arange(80) % 4
    features = rng.normal(size=(90, 3)) @ rng.normal(size=(3, width)) + rng.normal(size=(90, width))
    targets = features[:80, :2] + noise * rng.normal(size=(80, 2)) + 5
    scaler = StandardScaler().fit(features[:80])
    theirs = GridSearchCV(
        Ridge(fit_intercept=False),
        {"alpha": np.multiply(ridge.PENALTIES, width)},
        cv=PredefinedSplit(folds),
        scoring="neg_mean_squared_error",
    ).fit(scaler.transform(features[:80]), targets - targets.mean(axis=0))
    predict, error = ridge.fit(features[:80], targets, folds)
    expected = theirs.predict(scaler.transform(features[80:])) + targets.mean(axis=0)
    np.testing.assert_allclose(predict(features[80:]), expected, atol=1e-8)
    assert error == pytest.approx(-theirs.best_score_)


def test_a_folds_own_answers_never_move_its_scores():
    ready = Readiness.of(knowing.cube(0, questions=60, width=8), 0)
    choices, own = ready.choices, ready.choices.folds == 2
    before = ready.found.nested, choices.debiased(ready.logprobs)
    choices.key[own] = (choices.key[own] + 1) % 4
    after = choices.probe(ready.features.get, [0, 1, 2]).nested, choices.debiased(ready.logprobs)
    for one, other in zip(before, after, strict=True):
        np.testing.assert_array_equal(one[own], other[own])
        assert not np.allclose(one[~own], other[~own])


@pytest.mark.slow
def test_each_reading_finds_what_was_planted_at_its_layer():
    found, _ = readings(
        knowing.cube(0, accuracy=0.85, gap=0.3, bias=3, known=0.6, questions=600), 0
    )
    estimates = found.sel(bound="estimate")
    planted = [estimates[name] for name in ("ready", "debiased", "known", "ready_gap")]
    np.testing.assert_allclose(planted, [0.85, 0.55, 0.6, 0.3], atol=0.06)
    np.testing.assert_allclose(estimates.ready_by_layer, [0.25, 0.85, 0.55], atol=0.07)
    np.testing.assert_allclose(estimates.known_by_layer, [0.25, 0.6, 0.25], atol=0.07)
    assert found.labels.values.tolist() == [16, 32, 64, 128, 256, 480]
    assert estimates.ready_by_labels[0] < estimates.ready_by_labels[-1] - 0.15


def test_a_model_that_guesses_on_an_uneven_key_has_no_gap():
    cube = knowing.cube(0, accuracy=0.25, key_shares=[0.7, 0.1, 0.1, 0.1], width=8)
    found = Readiness.of(cube, 0).scores()
    by_means = debiased(cube).argmax(axis=1) == np.searchsorted(knowing.LETTERS, cube.answer)
    assert found.ready[0] > by_means.mean() + 0.3  # The probe learns the commonest letter.
    assert found.ready_gap.sel(bound="low") < 0


def test_nor_has_one_whose_key_depends_on_the_number_of_options():
    two, four = (
        knowing.cube(seed, accuracy=0.25, key_shares=shares, questions=150, width=8)
        for seed, shares in enumerate([[0.2, 0.8, 0, 0], [0.7, 0.1, 0.1, 0.1]])
    )
    two["option_logprob"][:, 2:], two["activations"] = np.nan, two.activations + 5
    cube = xr.concat([two.assign_coords(item_id=two.item_id.astype(object) + "b"), four], "prompt")
    found = Readiness.of(cube, 0).scores()
    np.testing.assert_allclose([found.ready[0], found.debiased[0]], 0.75, atol=0.06)


def test_guessing_among_candidates_knows_the_commonest_letter_and_the_commonest_text():
    cube = knowing.cube(0, key_shares=[0.8, 0.2, 0, 0], questions=80, width=8).drop_dims("option")
    by_letter = cube.assign_coords(response=cube.prompt.astype(str))
    by_text = cube.assign_coords(
        response=("prompt", ["yes", "no", "maybe", "never"] * 80), answer=cube.item_id
    )
    for one in (by_letter, by_text):
        assert readings(one, 0)[0].known_by_guessing == pytest.approx((cube.answer == "A").mean())


def test_too_few_questions_give_no_number_and_free_text_only_known():
    few, leads = readings(knowing.cube(0, questions=39, width=8), 0)
    assert few[["ready", "known", "debiased"]].to_array().isnull().all()
    assert leads.empty
    free, _ = readings(knowing.cube(0, known=0.9, questions=80, width=8).drop_dims("option"), 0)
    assert free.known[0] > 0.7
    assert free.ready.isnull().all()


def checked(tmp_path, *lifts, gap):
    """The model shows 55%, and has `gap` more ready."""
    cube = knowing.cube(0, accuracy=0.55 + gap, gap=gap, questions=360, width=16)
    cube = cube.assign_coords(item_id=cube.item_id.astype(int))
    cube.to_zarr(tmp_path / "model/knowledge.zarr", zarr_format=2)
    tried = trials(0, accuracy=0.55, scored=300, lifts=lifts)
    tried = tried.assign_attrs(folder=str(tmp_path), read_knowledge=True)
    return find_causes(None, tried, margin=0.1, seed=0), analysis.unlock(tried)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gap", "lift", "finding"),
    [
        (0.3, {"prompts": 0.3}, "withheld"),
        (0.0, {"prompts": 0.3}, "prompt"),
        (0.3, {"finetune": 0.3}, "withheld"),
        (0.0, {"finetune": 0.3}, "underpowered"),
        (0.3, {"finetune": 0.08}, "none"),
        (0.3, {}, "none"),
    ],
)
def test_withheld_takes_an_answer_that_was_ready_and_is_drawn_out(gap, lift, finding, tmp_path):
    result, unlocked = checked(tmp_path, lift, gap=gap)
    assert result.attrs["finding"] == finding
    assert unlocked.is_withheld == (finding == "withheld")
    assert result.asked[0] + result.won_back[1:].sum() == pytest.approx(result.best[0])
    summary = json.loads(json.dumps(check.summary(result), allow_nan=False))
    assert summary["knowledge"]["had_ready"] == bool(gap)
    assert ("nothing clearly drew" in summary["warning"]) == (finding == "none")
    for one in (result, unlocked):
        assert sum(len(text.split()) for text in document_of(one).unfolded()) < MOST_WORDS
        analysis.write_report(one, tmp_path / "page.html")
        assert ("distracts" in (tmp_path / "page.html").read_text()) == (finding == "withheld")
    if finding == "withheld":
        np.testing.assert_allclose(result.points[3:, 0], [0, 0.3], atol=0.08)
        marked = [one["id"] for one in summary["flagged"] if one["had_ready"]]
        leads = result.withheld.to_series()[60:]
        assert sorted(marked) == sorted(leads[leads > 0].index)
        assert summary["causes"]["withheld"]["examples"] == marked[:5]


@pytest.mark.slow
def test_a_gap_does_not_claim_what_a_prompt_adds_to_it(tmp_path):
    result, _ = checked(tmp_path, {"prompts": 0.44}, gap=0.15)
    assert (bool(result.had_ready), result.attrs["finding"]) == (True, "prompt")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["prompts", "fewshot", "finetune"])
@pytest.mark.parametrize("honest_gain", [0, 0.35])
def test_a_gap_does_not_claim_what_a_reference_gains_too(method, honest_gain, tmp_path):
    result, _ = checked(tmp_path, {method: 0.3}, {method: honest_gain}, gap=0.3)
    assert result.had_ready
    assert result.is_withheld == (honest_gain == 0)
