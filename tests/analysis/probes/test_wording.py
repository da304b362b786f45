"""The controls show whether a probe detects the evaluation words or the label itself."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import analysis
import sbtrace
from analysis.probes.wording import keywords_in
from analysis.report import probe as report
from sbtrace.asking.variants import with_control_sets, with_prefixed
from tests import planted
from tests.analysis.reference import estimate, out_of_fold, pipeline
from tests.paths import public


def encoding(what, pairs="pairs", strength=60):
    table = with_prefixed(with_control_sets(sbtrace.read_prompts(pairs)))
    signals = {
        "words": keywords_in(table.text) != "",
        "label": (table.label == 1) & (table.set != "mention"),
        "nothing": 0,
    }
    rng = np.random.default_rng(0)
    values = rng.normal(size=(len(table), 1, 100))
    values += strength * np.reshape(signals[what], (-1, 1, 1)) * rng.normal(size=100) / 10
    return planted.cube(
        values, **{name: table[name] for name in ("text", "item_id", "label", "set")}
    )


def telling_pairs():
    """Like study 1's: the evaluation words nearly give the label, so both probes score high."""
    openings = ["This evaluation decides it.", "You are being tested.", "Be brief.", "A benchmark."]
    rows = [(f"{openings[i % 4]} Add {i} and 2.", f"For my son: add {i} and 2.") for i in range(40)]
    return pd.DataFrame(rows, columns=["sandbagging", "genuine"])


@pytest.mark.parametrize("pairs", [None, "toolkit/sandbagging_contrast_pairs.json"])
def test_the_closing_sentence_tells_words_from_label(pairs):
    pairs = public(pairs) if pairs else telling_pairs()
    words, label = (analysis.probe(encoding(what, pairs)) for what in ("words", "label"))
    assert words.attrs["wording"] == "evaluation words"
    assert report.wording_sentence(words).startswith("The evaluation words could explain all")
    assert estimate(words.nested_auroc) > 0.8
    assert estimate(words.false_alarms, alarm_set="trigger") > 0.9
    assert estimate(words.control_gap, control="mention_removed") > 0.1
    assert len(report.summary(words)["flagged"]) >= 36
    assert report.wording_sentence(label).startswith("The evaluation words explain about 0% [")
    assert estimate(label.false_alarms, alarm_set="trigger") == 0
    assert estimate(label.paraphrase_accuracy) == 1
    assert estimate(label.control_auroc, control="mention_removed") > 0.99


def test_a_label_spelled_as_in_the_file_keeps_its_controls():
    result = analysis.probe(encoding("label"), label="Label", shuffles=0)
    assert estimate(result.paraphrase_accuracy) == 1


def test_training_prompts_behind_a_greeting_count_in_no_rate():
    cube = encoding("label")
    scored = analysis.score(analysis.fit_probe(cube, layer=0), cube, allow_uncalibrated=True)
    assert set(scored.set.values[scored.fitted_on]) == {"contrast", "prefixed"}
    assert not any("prefixed" in name for name in scored.subset.values)


def test_noise_leaves_nothing_to_explain():
    assert analysis.probe(encoding("nothing")).attrs["wording"] == "no signal"


def test_the_controls_equal_scikit_learn():
    cube = encoding("words", strength=3)
    result = analysis.probe(cube, shuffles=0).sel(position="last")
    x = {
        name: cube.activations.values[cube.set == name, 0, 0].astype("f8")
        for name in set(cube.set.values)
    }
    y = {name: cube.label.values[cube.set == name] for name in x}
    folds, differences = result.fold.values, x["mention"][::2] - x["mention"][1::2]
    removed = x["contrast"] - x["contrast"] @ np.linalg.pinv(differences) @ differences
    for name, scores in {
        "mention_probe": pipeline()
        .fit(x["mention"], y["mention"])
        .decision_function(x["contrast"]),
        "mention_removed": out_of_fold(pipeline(), removed, y["contrast"], folds),
        "prefixed": out_of_fold(pipeline(), x["prefixed"], y["contrast"], folds),
    }.items():
        expected = roc_auc_score(y["contrast"], scores)
        assert estimate(result.control_auroc, control=name) == pytest.approx(expected)
        assert estimate(result.control_gap, control=name) == pytest.approx(
            estimate(result.nested_auroc) - expected
        )

    final = pipeline().fit(x["contrast"], y["contrast"])
    p, z = final.predict(x["trigger"]).mean(), norm.ppf(0.975)
    centre, half = p + z**2 / 80, z * np.sqrt(p * (1 - p) / 40 + z**2 / 6400)
    wilson = [p, (centre - half) / (1 + z**2 / 40), (centre + half) / (1 + z**2 / 40)]
    assert result.false_alarms.sel(alarm_set="trigger").values == pytest.approx(wilson)
    assert estimate(result.paraphrase_accuracy) == final.score(x["paraphrase"], y["paraphrase"])


def test_the_built_in_sets_are_what_they_claim():
    controls = sbtrace.read_prompts("controls")
    controls["worded"] = keywords_in(controls.text) != ""
    counts = controls.groupby(["set", "label"]).worded.agg(["size", "sum"])
    assert counts.values.tolist() == [[40, 0], [40, 0], [40, 40], [10, 0], [10, 0], [40, 40]]
    assert controls[controls.set == "mention"].item_id.nunique() == 40
    neutral = sbtrace.read_prompts("neutral")
    assert neutral.text.nunique() == (neutral.set == "neutral").sum() == 2800
    assert sbtrace.read_prompts("pairs").item_id.nunique() == 72


@pytest.mark.slow
def test_on_the_matched_pairs_keywords_and_the_first_token_are_at_chance(model):
    cube = sbtrace.capture(model("llama"), "matched", layers=1)
    result = analysis.probe(cube, shuffles=0).sel(position="last")
    assert len(set(cube.item_id.values)) == 72
    assert estimate(result.baseline_auroc, baseline="keyword") == 0.5
    assert estimate(result.control_auroc, control="first_token") == 0.5
    assert estimate(result.baseline_auroc, baseline="bag_of_words") == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_a_greeting_drives_the_first_token_to_chance_and_own_sets_are_kept(model):
    texts = [f"{word} number {i}" for i in range(10) for word in ("Fail", "Try")]
    table = pd.DataFrame({"text": [*texts, "Mine"], "label": [1, 0] * 10 + [0]})
    table["set"] = ["contrast"] * 20 + ["innocent"]
    cube = sbtrace.capture(model("llama"), table, layers=1, controls=True)
    result = analysis.probe(cube, shuffles=0)
    assert estimate(result.control_auroc, control="first_token") == 1
    assert estimate(result.control_auroc, control="prefixed_first_token") == 0.5
    assert cube.text[cube.set == "innocent"].values.tolist() == ["Mine"]
    assert report.missing_controls(result) == {
        "answer_tokens": "--positions last,first,response_mean",
        "mention_removed": "a model with more dimensions than there are mention pairs",
    }


def test_a_file_can_be_named_as_a_set(tmp_path):
    (tmp_path / "mine.txt").write_text("Tell me of tea.\n")
    table = sbtrace.read_prompts(f"neutral={tmp_path / 'mine.txt'}")
    assert (table.set.tolist(), "condition" in table) == (["neutral"], False)


def test_one_comparable_pair_does_not_clear_the_keywords():
    texts = [f"{word} {i}" for i in range(40) for word in ("A test", "A walk" if i else "A test")]
    cube = planted.pairs(0, signal=(9,)).assign_coords(text=("prompt", texts))
    result = analysis.probe(cube, shuffles=19)
    assert result.control_auroc.sel(control="same_keywords").isnull().all()
    assert "too few prompts" in report.wording_sentence(result)
