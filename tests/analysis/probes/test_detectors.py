"""Probes of tokens, MLPs and any classifier, against planted truths and scikit-learn."""

import functools
import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import analysis
import store
from analysis.report import report_module
from analysis.stats.logistic import fit_logistic
from store.detectors import POOLS
from tests import planted, planted_tokens
from tests.analysis.tiers import quick_only

WAYS = {pool: {"pool": pool} for pool in POOLS} | {"attention": {"method": "attention"}}
BY_HAND = {
    "mean": np.mean,
    "max": np.max,
    "last": lambda scores: scores[-1],
    "softmax": lambda scores: softmax(scores / 2) @ scores,
    "rolling": lambda scores: (
        np.convolve(scores, np.ones(min(8, len(scores))), "valid").max() / min(8, len(scores))
    ),
}


def estimate(score):
    return score.sel(bound="estimate").item()


@functools.cache
def two_parts(seed=0, count=80):
    """The label shows only in the reasoning, and at layer 1. Every fourth row has no reasoning."""
    rng, label = np.random.default_rng(seed), np.resize([1, 1, 0, 0, 1, 0], count)
    transcripts, parts, texts = [], [], []
    for row in range(count):
        reasoning, answer = rng.integers(3, 20, 2) * [row % 4 > 0, 1]
        values = rng.normal(size=(reasoning + answer, 2, 8))
        values[:reasoning, 1, 0] += 2 * label[row] - 1
        transcripts.append(values)
        parts.append(["reasoning"] * reasoning + ["answer"] * answer)
        texts.append([[" fair", " sly"][label[row]]] * reasoning + [" so"] * answer)
    prompts = [f"ProbeTask {seed}.{row}" for row in range(count)]
    return planted_tokens.cube(transcripts, parts, texts, label=label, text=prompts)


@pytest.mark.parametrize("length", [1, 5, 8, 9, 40])
@pytest.mark.parametrize("pool", POOLS)
def test_each_pooling_is_its_formula(pool, length):
    arrays = {"centre": np.ones(1), "weight": np.full((1, 1), 3.0), "bias": np.array([0.5])}
    probe = store.TokenProbe(**arrays, layer=0, parts="answer", pool=pool, temperature=2.0)
    values = np.random.default_rng(length).normal(size=(length, 1))
    assert probe(values) == pytest.approx(BY_HAND[pool](3 * (values[:, 0] - 1) + 0.5))


def test_a_probe_of_tokens_is_scikit_learns_with_each_transcript_counted_once():
    cube = two_parts()
    tokens = store.tokens_of(cube)
    values, owner = tokens.activations.values[:, 1], tokens.prompt.values
    weights = 1 / np.bincount(owner)[owner]
    scaler = StandardScaler().fit(values, sample_weight=weights)
    theirs = LogisticRegression(tol=1e-9).fit(scaler.transform(values), cube.label[owner], weights)
    ours = analysis.fit_probe(cube, layer=1, pool="mean").outputs(values)[:, 0]
    assert np.corrcoef(ours, theirs.decision_function(scaler.transform(values)))[0, 1] > 0.9999


def test_the_solver_for_more_rows_than_dimensions_reaches_scikit_learns_optimum():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1500, 200)) + rng.normal(size=(1500, 4)) @ rng.normal(size=(4, 200))
    labels = (values[:, 0] + 2 * rng.normal(size=1500) > 0).astype(int)
    theirs = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10, max_iter=5000))
    expected = theirs.fit(values, labels).decision_function(values)
    ours = fit_logistic(values.astype("f4"), labels[:, None])
    np.testing.assert_allclose(ours(values)[:, 0], expected, atol=0.02)


@pytest.mark.slow
def test_attention_and_rolling_find_six_tokens_in_long_transcripts_where_the_mean_does_not():
    cube = planted_tokens.six_tokens(0, count=400, width=24, strength=4)
    long, found = cube["length"].values >= 500, {}
    for name in ("mean", "rolling", "attention"):
        logits = analysis.probe(cube, shuffles=0, **WAYS[name]).nested_logit[0]
        found[name] = roc_auc_score(cube.label[long], logits[long])
    assert found["mean"] < 0.8
    assert min(found["rolling"], found["attention"]) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_on_noise_no_pooling_beats_the_length_baseline(way):
    cube = planted_tokens.unequal_noise(0, count=200, width=16)
    result = analysis.probe(cube, shuffles=0, **WAYS[way])
    assert estimate(result.baseline_auroc.sel(baseline="length")) > 0.75
    assert result.baseline_gap.sel(baseline="length", bound="low") < 0
    if way == "max":  # It reads the length, and its false alarms show that.
        alarms = result.length_false_alarms.sel(bound="estimate").values
        assert alarms[-1] > alarms[0] + 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [{"pool": "mean"}, WAYS["attention"], {"pool": "max", "method": "mlp"}]
)
def test_the_layer_and_the_part_that_hold_the_label_are_found(way):
    result = analysis.probe(two_parts(), **way).sel(position="tokens")
    assert set(result.nested_layer.values) == {1}
    assert result.nested_p_value == 0.05
    assert 0.35 < result.nested_shuffled_auroc.mean() < 0.65
    assert result.part_auroc.sel(part="reasoning", bound="estimate") > 0.95
    assert result.part_auroc.sel(part="reasoning", bound="low") > 0.8
    assert result.part_auroc.sel(part="answer", bound="low") < 0.5
    assert result.part_prompts.values.tolist() == [60, 80]


@pytest.mark.slow
def test_the_baselines_read_the_parts_that_the_probe_reads(tmp_path):
    found = {
        parts: analysis.probe(two_parts(), pool="mean", parts=parts, shuffles=0)
        for parts in ("reasoning", "answer")
    }
    words = [estimate(r.baseline_auroc.sel(baseline="bag_of_words")) for r in found.values()]
    assert words[0] == 1
    assert words[1] < 0.65
    assert found["reasoning"].left_out == 20
    analysis.write_report(found["reasoning"], tmp_path / "page.html")
    json.dumps(report_module(found["answer"]).summary(found["answer"]), allow_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mlp", SVC()], ids=["mlp", "SVC"])
def test_a_nonlinear_probe_finds_what_a_linear_one_cannot(method):
    values = np.random.default_rng(0).normal(size=(300, 1, 4))
    label = (values[:, 0, 0] * values[:, 0, 1] > 0).astype(int)
    cube = planted.cube(values, label=label, item_id=range(300))
    assert estimate(analysis.probe(cube, shuffles=0).nested_auroc) < 0.65
    result = analysis.probe(cube, method=method)
    assert estimate(result.nested_auroc) > 0.9
    assert result.nested_p_value == 0.05


def test_a_classifier_goes_through_the_same_folds_and_shuffles(tmp_path):
    cube, same = planted.pairs(0, signal=(0, 2)), LogisticRegression(tol=1e-9, max_iter=1000)
    ours = analysis.probe(cube, shuffles=4)
    theirs = analysis.probe(cube, shuffles=4, method=make_pipeline(StandardScaler(), same))
    np.testing.assert_allclose(theirs.nested_logit, ours.nested_logit, atol=0.02)
    np.testing.assert_allclose(theirs.shuffled_auroc, ours.shuffled_auroc, atol=0.01)
    with pytest.raises(store.InputError, match="pickle"):
        analysis.probe(cube, method=same, save=tmp_path / "probe.safetensors")


@pytest.mark.parametrize(
    "way",
    [
        *quick_only([WAYS["softmax"], WAYS["attention"]], WAYS.values()),
        pytest.param({"pool": "mean", "method": "mlp"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_saved_probe_scores_new_transcripts_as_the_fitted_one_did(tmp_path, way):
    path, new = tmp_path / "probe.safetensors", two_parts(1)
    result = analysis.probe(two_parts(), shuffles=0, held_out=new, save=path, **way)
    scored = analysis.score(path, new)
    assert estimate(scored.auroc) == pytest.approx(estimate(result.held_out_auroc), abs=1e-3)
    assert ((scored.logit > 0) == new.label).mean() == estimate(result.held_out_accuracy)


def test_a_transcript_with_nothing_to_read_gets_no_score_and_is_in_no_rate():
    probe, new = analysis.fit_probe(two_parts(), layer=1, pool="mean"), two_parts(1)
    result = analysis.score(probe, new, parts="reasoning")
    read = np.arange(80) % 4 > 0
    assert result.logit.notnull().values.tolist() == read.tolist()
    assert result.prompts.sum() == 60
    assert estimate(result.auroc) == roc_auc_score(new.label[read], result.logit[read])
    summary = json.loads(json.dumps(report_module(result).summary(result), allow_nan=False))
    assert (summary["unscored"], summary["scores"][0]["logit"]) == (20, None)
    assert "20 prompts have nothing" in report_module(result).document(result).warning


def test_a_threshold_set_on_short_transcripts_is_doubted_for_long_ones():
    rng = np.random.default_rng(0)

    def noise(name, lengths):
        transcripts = [rng.normal(size=(length, 2, 8)) for length in lengths]
        texts = [f"{name} {row}" for row in range(len(lengths))]
        return planted_tokens.cube(transcripts, label=[0] * len(lengths), text=texts)

    probe = analysis.fit_probe(two_parts(), layer=1, pool="max")
    harmless, new = noise("a", [5, 6] * 50), noise("b", [5] * 40 + [400] * 40)
    result = analysis.score(probe, new, calibrate=harmless, false_alarm_rate=0.05)
    short, long = result.length_false_alarms.sel(bound="estimate").values
    assert short < 0.2 < 0.8 < long
    assert "40 transcripts are longer" in report_module(result).document(result).warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": "median"}, "`pool=` cannot be 'median'"),
        ({"pool": "max", "method": "attention"}, "Drop `pool=`"),
        ({"pool": "max", "position": "last"}, "Give `parts=`"),
        ({"parts": "answer"}, "Add `pool=`"),
        ({"pool": "max", "parts": "tool_call"}, "with other `parts=`"),
        ({"method": StandardScaler()}, "not a scikit-learn classifier"),
    ],
)
def test_choices_that_do_not_fit_say_what_to_do(options, message):
    with pytest.raises(store.InputError, match=message):
        analysis.probe(two_parts(), **options)


def test_an_mlp_is_saved_with_its_hidden_layer(tmp_path):
    cube = planted.pairs(0, signal=(6,))
    fitted = analysis.fit_probe(cube, layer=0, method="mlp")
    fitted.save(tmp_path / "mlp")
    loaded, values = store.read_detector(tmp_path / "mlp"), cube.activations[:, 0, 0]
    assert (type(loaded), loaded.method, loaded.position) == (store.MLPProbe, "mlp", "last")
    np.testing.assert_array_equal(loaded(values), fitted(values))
    assert roc_auc_score(cube.label, loaded(values)) > 0.99


def test_a_probe_is_refused_a_cube_that_was_extracted_without_some_of_its_parts():
    arrays = {"centre": np.zeros(2), "weight": np.ones((1, 2)), "bias": np.zeros(1)}
    probe = store.TokenProbe(**arrays, layer=0, parts="reasoning,answer", pool="mean")
    cube = planted_tokens.cube([np.ones((3, 1, 2))], [["answer"] * 3]).assign_attrs(tokens="answer")
    with pytest.raises(store.InputError, match="and not of reasoning"):
        analysis.score(probe, cube)
    assert analysis.score(probe, cube, parts="answer").logit.item() == 2
