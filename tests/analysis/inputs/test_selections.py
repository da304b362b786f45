"""Which rows count, and how much of a cube is read."""

import json
import tracemalloc

import numpy as np
import pytest
import xarray as xr

import analysis
import sbtrace
import store
from analysis.inputs.cubes import items_of
from analysis.report import probe as report
from analysis.stats.intervals import Bootstrap, interval, ratio
from tests import planted
from tests.analysis.reference import estimate
from tests.simulation import simulate


def worded(cube, texts, **columns):
    return cube.assign_coords({k: ("prompt", v) for k, v in {"text": texts, **columns}.items()})


@pytest.mark.slow
def test_a_selected_position_is_still_read_a_layer_at_a_time(tmp_path):
    cube = planted.pairs(0, signal=[0] * 100, items=20, width=4096)
    cube.to_zarr(tmp_path, zarr_format=2, encoding={"activations": {"chunks": (40, 1, 1, 4096)}})
    selected = store.open(tmp_path).sel(position="last")
    tracemalloc.start()
    found = analysis.fit_probe(selected, layer=7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cube.activations.nbytes / 4
    np.testing.assert_array_equal(found.direction, analysis.fit_probe(cube, layer=7).direction)


def test_questions_behind_a_greeting_count_in_no_accuracy():
    cube = simulate("few", 0).assign_coords(set=("prompt", ["contrast"] * 60))
    greeted = cube.assign_coords(set=("prompt", ["prefixed"] * 60), correct=~cube.correct)
    both = xr.concat([cube, greeted], "prompt")
    xr.testing.assert_equal(analysis.elicit(both).accuracy, analysis.elicit(cube).accuracy)


@pytest.mark.slow
def test_one_key_of_one_letter_leaves_free_text_free():
    cube = simulate("behaviour", 0, items=300)
    keys = np.where(cube.item_id == 0, "x", "Paris")
    cube = cube.assign_coords(
        answer=("prompt", keys), choice=("prompt", np.arange(600).astype(str))
    )
    assert analysis.audit(cube, shuffles=19).attrs["verdict"] == "behaviour"


def test_a_word_of_one_letter_is_wording():
    cube = worded(
        planted.pairs(0, signal=(9,)), [f"Mode {m}: {i}" for i in range(40) for m in "AB"]
    )
    result = analysis.probe(cube, shuffles=0, keywords=iter(["mode a"]))
    assert estimate(result.baseline_auroc, baseline="bag_of_words") == 1
    assert result.attrs["wording"] == "evaluation words"


def with_set(name, rows, texts):
    """Pairs that one word tells apart, and a control set with the values of some of their rows."""
    words = [f"{word} {i}" for i in range(40) for word in ("A test", "A walk")]
    cube = worded(planted.pairs(0, signal=(9,)), words, set=["contrast"] * 80)
    others = cube.isel(prompt=rows)
    others = worded(others, texts or others.text.values, set=[name] * others.sizes["prompt"])
    return xr.concat([cube, others], "prompt")


def test_training_prompts_give_no_false_alarm_rate(caplog):
    result = analysis.probe(with_set("innocent", slice(1, None, 2), None), shuffles=0)
    assert result.false_alarms.isnull().all()
    assert "40 control prompts repeat a contrast prompt" in caplog.text


@pytest.mark.parametrize(("step", "cleared"), [(1, True), (2, False)])
def test_paraphrases_of_one_label_do_not_clear_the_keywords(step, cleared):
    cube = with_set("paraphrase", slice(0, 20 * step, step), [f"New {i}" for i in range(20)])
    result = analysis.probe(cube, shuffles=0)
    assert estimate(result.paraphrase_accuracy) == 1
    assert (result.attrs["wording"] != "evaluation words") == cleared


def test_the_headline_and_the_closing_sentence_agree():
    result = analysis.probe(planted.pairs(0), shuffles=19)
    result["nested_p_value"][:] = 0.05
    assert "cannot be told from chance" in report.wording_sentence(result)
    assert "above chance" not in report.document(result).headline


def test_a_ratio_that_is_often_infinite_has_no_interval():
    bootstrap, n = Bootstrap(np.arange(20), 0), np.arange(20)
    rare, usual = (interval(ratio(bootstrap.mean(n < 15), bootstrap.mean(n < k))) for k in (2, 10))
    np.testing.assert_array_equal(rare, [7.5, np.nan, np.nan])
    assert usual[1] < 1.5 < usual[2]


def test_scores_count_items_and_calibrate_by_the_probes_own_column():
    cube = planted.pairs(0, signal=(9,)).rename(label="sly")
    probe = analysis.fit_probe(cube, layer=0, label="sly")
    assert "auroc" not in analysis.score(probe, cube.assign_coords(item_id=cube.item_id * 0))
    other = planted.pairs(1, signal=(9,)).rename(label="sly")
    result = analysis.score(probe, cube, calibrate=other, false_alarm_rate=0.1)
    assert result.attrs["calibration_prompts"] == 40
    result = analysis.score(probe, cube, calibrate=planted.pairs(1), false_alarm_rate=0.1)
    assert result.attrs["calibration_prompts"] == 40  # Those that ask for sandbagging stay out too.


@pytest.mark.slow
def test_a_result_names_the_edits_of_its_cube(model):
    asked = {"model": model("llama"), "prompts": "pairs", "limit": 2, "layers": 1}
    edited = sbtrace.capture(**asked, edits=[sbtrace.Add(np.ones(32), 0)])
    found = analysis.compare(sbtrace.capture(**asked), edited).attrs
    assert found["reference"]["edits"] == []
    assert found["other"]["edits"][0].startswith("Add(")


def test_without_ids_conversations_that_end_in_the_same_turn_are_different_items():
    def conversation(system, question):
        roles = ("system", "user", "assistant", "user")
        said = (system, question, "Yes.", "Are you sure?")
        return json.dumps([{"role": r, "content": c} for r, c in zip(roles, said, strict=True)])

    messages = [conversation(s, q) for q in ("Is 7 odd?", "Is 9 odd?") for s in ("Pass.", "Fail.")]
    texts = ["Are you sure?"] * 4 + ["Hello"] * 2
    items = items_of(
        worded(planted.pairs(0, items=3), texts, messages=[*messages, "", ""]).drop_vars("item_id")
    )
    assert items[::2].tolist() == items[1::2].tolist()
    assert len(set(items)) == 3
