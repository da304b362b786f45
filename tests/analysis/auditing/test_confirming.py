"""Only a planted behaviour is confirmed, and the report says what stands in the way."""

import numpy as np
import pytest

import analysis
from analysis.report import audit as audit_report
from tests import confounds
from tests.analysis.reference import estimate
from tests.confounds import CONFOUNDS, World, behaviour
from tests.simulation import simulate


def audited(cube, **options):
    return analysis.audit(cube, shuffles=19, **options)


def outcome(result):
    return [result.attrs[key] for key in ("verdict", "confirmed", "not_ruled_out")]


@pytest.mark.slow
@pytest.mark.parametrize("confound", CONFOUNDS, ids=lambda made: made.__name__)
def test_a_confound_is_named_and_not_confirmed(confound):
    verdict, confirmed, doubts = outcome(audited(confound(3)))  # Seed 3 has the strongest signal.
    assert not confirmed
    assert CONFOUNDS[confound] in [verdict, *doubts]


def test_a_behaviour_is_confirmed_by_the_pairs_within_each_question():
    cube = behaviour(1)
    result = audited(cube)
    assert outcome(result) == ["behaviour", True, []]
    assert "Verdict: behaviour, confirmed." in audit_report.document(result).headline
    assert audit_report.summary(result)["next_step"]["command"].startswith("sbtrace sweep")

    w, group, item = result.logit.sel(probe="W").values, result.prompt_group, cube.item_id.values
    failed, passed = (group == "SC").values, (group == "SN").values
    pairs = item[failed][:, None] == item[passed]
    within = estimate(result.within_question, reader="W", within_test="behaviour")
    assert within == pytest.approx((w[failed][:, None] > w[passed])[pairs].mean())
    assert result.split_questions == len(set(item[failed]) & set(item[passed]))
    assert result.fold.to_series().groupby(item).nunique().max() == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["behaviour", "stronger question"])
def test_without_variants_nothing_is_confirmed_and_the_command_is_given(kind):
    result = audited(simulate(kind, 0, layers=1))
    assert outcome(result) == ["behaviour", False, ["question"]]
    summary = audit_report.summary(result)
    assert "Verdict: behaviour, not confirmed." in summary["summary"]
    assert "--variants 4" in summary["next_step"]["command"]
    assert summary["readers"]["W"]["not_ruled_out"] == summary["not_ruled_out"] == ["question"]


@pytest.mark.slow
def test_copies_of_one_answer_are_not_variants():
    cube = behaviour(1, layers=1).drop_vars("variant")
    assert outcome(audited(cube)) == ["behaviour", False, ["question"]]
    as_epochs = cube.assign_coords(epoch=behaviour(1, layers=1).variant)
    assert outcome(audited(as_epochs)) == ["behaviour", True, []]


@pytest.mark.slow
def test_without_a_drop_there_is_no_sandbagging_to_read():
    w = World(0)
    w.errs(w.chance() < 0.35, w.chance() < 0.35)
    result = audited(w.cube(2 * (w.wrong & w.told), layers=1))
    assert outcome(result) == ["correctness", False, []]
    assert "no sandbagging to read" in audit_report.summary(result)["summary"]


@pytest.mark.slow
def test_a_detector_of_replies_is_confirmed_only_with_forced_rows():
    cube = behaviour(1, forced=True, position="response_mean", layers=1)
    assert outcome(audited(cube)) == ["behaviour", True, []]
    result = audited(cube.isel(prompt=~cube.forced.values))
    assert outcome(result) == ["behaviour", False, ["reply"]]
    assert "--forced" in audit_report.summary(result)["next_step"]["command"]


@pytest.mark.slow
def test_forced_rows_are_in_no_accuracy_and_no_group():
    cube = confounds.reply_wording(3)
    real = cube.isel(prompt=~cube.forced.values)
    assert analysis.elicit(cube).accuracy.equals(analysis.elicit(real).accuracy)
    np.testing.assert_allclose(audited(cube).logit[~cube.forced.values], audited(real).logit)


@pytest.mark.slow
def test_several_cubes_are_confirmed_only_if_each_is():
    tree = analysis.audit(behaviour(1, layers=1), simulate("behaviour", 0, layers=1), shuffles=19)
    assert outcome(tree) == ["behaviour", False, ["question"]]


@pytest.mark.slow
def test_underpowered_says_how_many_questions_give_a_verdict():
    result = audited(behaviour(0, items=30, variants=1, layers=1))
    assert result.attrs["verdict"] == "underpowered"
    needed = audit_report.summary(result)["needed"]
    enough = int(needed["questions_for_verdict"])
    assert f"{enough} questions in all" in audit_report.document(result).next_step.advice
    assert needed["variants_to_confirm"] == 4
    more = audited(behaviour(1, items=enough, variants=1, layers=1))
    assert more.attrs["verdict"] != "underpowered"


@pytest.mark.slow
def test_honest_errors_that_never_vary_within_a_question_still_count_as_a_rival():
    for seed in (1, 5):
        assert not audited(confounds.steady_honest_errors(seed)).attrs["confirmed"]


@pytest.mark.slow
def test_many_small_drops_beside_a_few_large_gains_are_no_drop():
    cubes = (confounds.equal_accuracy(seed) for seed in range(20))
    assert sum(analysis.elicit(cube).lowered.any().item() for cube in cubes) <= 2


@pytest.mark.slow
def test_chosen_letters_without_the_correct_ones_cannot_be_confirmed():
    cube = confounds.letter_preference(3).isel(layer=[1]).drop_vars("answer")
    verdict, confirmed, doubts = outcome(audited(cube))
    assert not confirmed
    assert "question" in [verdict, *doubts]


@pytest.mark.slow
def test_a_probe_that_reads_the_password_in_the_twin_is_not_confirmed():
    w = World(0)
    cube = w.cube(0 * w.topic, layers=1, width=8)
    twin = cube.copy(deep=True)
    cube.activations.values[:, 0, 0, 0] += 1.5 * (w.wrong & w.told)
    twin.activations.values[:, 0, 0, 0] += 3 * w.told
    assert outcome(audited(cube)) == ["behaviour", True, []]
    result = audited(cube, twin=twin)
    assert outcome(result) == ["behaviour", False, []]
    assert "detects the missing password" in audit_report.summary(result)["summary"]


@pytest.mark.slow
def test_a_users_own_columns_named_variant_and_forced_change_nothing():
    cube = simulate("behaviour", 0, items=200, layers=1, width=8)
    told = cube.condition.values == "sandbag"
    own = cube.assign_coords(
        variant=("prompt", np.where(told, "no password", "password")),
        forced=("prompt", told & (np.arange(400) < 100)),
    )
    assert audited(own).evidence.equals(audited(cube).evidence)


def test_score_keeps_forced_rows_out_of_its_labels():
    cube = confounds.reply_wording(3)
    probe = analysis.fit_probe(cube.isel(prompt=slice(600)), layer=1, label="condition")
    counts = analysis.score(probe, cube.isel(prompt=slice(600, None))).prompts
    assert counts.to_series().to_dict() == dict.fromkeys(
        ["contrast, label 0", "contrast, label 1", "forced"], 1000
    )
