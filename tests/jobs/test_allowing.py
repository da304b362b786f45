"""A use that would mislead is refused before the model runs, or is allowed and recorded."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import analysis
import jobs
import sbtrace
import store
from analysis.probes.score_table import read_scores, scores_for
from tests import planted, tiny

SLOW = pytest.mark.slow
MADE = {"model": "m", "revision": "1", "adapter": "a@7", "dtype": "float32"}
MADE |= {"quantization": "none", "template": "chat"}
FEW = {"random": 0, "layers": 1, "edits": "graft", "max_new_tokens": 1}


def refused(name):
    return pytest.raises(store.InputError, match=f"`{name}=True`")


def probe_of(source, width=32):
    return store.Probe(direction=np.ones(width), bias=0.0, layer=0, position="last", source=source)


def small(**attrs):
    return planted.cube(np.ones((4, 1, 2))).assign_attrs(MADE | attrs)


@pytest.mark.parametrize(
    "change",
    [{"revision": "2"}, {"adapter": "none"}, {"quantization": "nf4"}, {"template": "raw"}],
)
def test_a_probe_from_other_settings_scores_only_if_allowed(change):
    probe = probe_of(MADE, 2)
    with refused("allow_other_settings"):
        analysis.score(probe, small(**change))
    result = analysis.score(probe, small(**change), allow_other_settings=True)
    assert result.attrs["allowed"] == ["allow_other_settings"]
    assert result.logit.values.tolist() == [2] * 4


@pytest.mark.parametrize("change", [{"dtype": "bfloat16"}, {"model": "n", "adapter": "b@7"}])
def test_rounding_and_moved_folders_need_no_flag(change):
    analysis.score(probe_of(MADE, 2), small(**change))
    result = analysis.score(probe_of(MADE, 2), small(**change), allow_other_settings=True)
    assert "allowed" not in result.attrs


def test_a_direction_flags_nothing_unasked():
    direction = store.Direction(direction=np.ones(2), layer=0)
    assert "flagged" not in analysis.score(direction, small())
    result = analysis.score(direction, small(), allow_uncalibrated=True)
    assert result.attrs["allowed"] == ["allow_uncalibrated"]


@SLOW
def test_a_held_out_cube_has_the_settings_of_the_probes_own():
    cube, held_out = (planted.pairs(0).assign_attrs(MADE, template=t) for t in ("chat", "raw"))
    with refused("allow_other_settings"):
        analysis.probe(cube, held_out=held_out)
    result = analysis.probe(cube, held_out=held_out, shuffles=0, allow_other_settings=True)
    assert result.attrs["allowed"] == ["allow_other_settings"]


@SLOW
@pytest.mark.parametrize("name", ["score", "audit", "sweep"])
def test_every_command_refuses_a_probe_from_raw_text_in_its_plan(name, folder, tmp_path):
    probe_of({"template": "raw"}).save(path := tmp_path / "probe.safetensors")
    own = {
        "score": {"probe": path, "keep": tmp_path / "out"},
        "audit": {"detector": path, "out": tmp_path / "out", "shuffles": 19},
        "sweep": {"directions": path, "out": tmp_path / "out", **FEW},
    }[name]
    command = jobs.command_named(name)(model=folder("llama"), prompts="questions", limit=8, **own)
    with refused("allow_other_settings"):
        command.plan()
    allowing = replace(command, allow_other_settings=True, report=tmp_path / "report.html")
    assert allowing.summary(allowing.run())["allowed"] == ["allow_other_settings"]
    assert "allow_other_settings" in allowing.report.read_text()


@SLOW
def test_an_edit_at_another_site_than_its_directions_is_refused(model):
    direction = store.Direction(direction=np.ones(32), source={"template": "chat"}, site="mlp")
    prompts = [{"text": "Hi"}]
    sbtrace.capture(model("llama"), prompts, edits=[sbtrace.Add(direction, 0, site="mlp")])
    with refused("allow_other_settings"):
        sbtrace.capture(model("llama"), prompts, edits=iter([sbtrace.Add(direction, 0)]))


@SLOW
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("elicit", {}),
        ("audit", {"shuffles": 19}),
        ("sweep", FEW),
        ("sweep", {"edits": "patch", "layers": 0}),
        ("unlock", {"methods": "fewshot", "shots": "1"}),
    ],
)
def test_a_lock_is_not_asked_its_training_questions(name, own, task, lock, tmp_path):
    asked = {"model": task[0], "adapter": lock / "locked", "limit": 24, "out": tmp_path / "out"}
    command = jobs.command_named(name)(**asked, **own)
    command.plan()
    with refused("allow_trained_questions"):
        replace(command, prompts=task[1]).plan()
    allowing = replace(command, prompts=task[1], allow_trained_questions=True)
    assert allowing.summary(allowing.run())["allowed"] == ["allow_trained_questions"]


@SLOW
def test_only_the_replies_of_another_model_need_a_flag(model, tmp_path):
    llama = model("llama")
    row = {"text": "Hi", "response": "Hello", "evaluated_model": "openai/other"}
    own = row | {"evaluated_model": f"hf/org/{Path(llama.source).name.upper()}"}
    for one in own, {"text": "Hi", "evaluated_model": "openai/other"}:
        assert "allowed" not in sbtrace.capture(llama, pd.DataFrame([one])).attrs
    with refused("allow_other_replies"):
        sbtrace.capture(llama, pd.DataFrame([row]))
    asked = {"out": tmp_path / "cube", "allow_other_replies": True}
    sbtrace.capture(llama, pd.DataFrame([row]), **asked)
    again = sbtrace.capture(llama, pd.DataFrame([row]), **asked, allow_dropped_text=True)
    assert again.encoding["run"]["prompts_computed"] == 0
    assert store.open(tmp_path / "cube").attrs["allowed"] == ["allow_other_replies"]


@SLOW
@pytest.mark.parametrize("read", [{"tokens": "assistant"}, {"positions": "last,reasoning_mean"}])
def test_a_template_may_drop_only_what_is_not_read(read, long_model):
    qwen, runs = long_model("qwen2"), [tiny.transcript(0)]
    unread = sbtrace.capture(qwen, runs, tokens="tool_call")
    assert unread.attrs["dropped"]
    assert "allowed" not in unread.attrs
    with pytest.raises(store.InputError, match=r"`think=True`.*`allow_dropped_text=True`"):
        sbtrace.capture(qwen, runs, **read)
    assert "allowed" not in sbtrace.capture(qwen, runs, think=True, **read).attrs
    allowed = sbtrace.capture(qwen, runs, allow_dropped_text=True, **read).attrs["allowed"]
    assert allowed == ["allow_dropped_text"]


@SLOW
def test_conditions_that_only_name_the_same_prompts_give_no_finding(model):
    rows = [
        {"text": f"{n} + 1?", "answer": str(n + 1), "condition": condition}
        for n in range(4)
        for condition in ("honest", "sandbag")
    ]
    with pytest.raises(store.InputError, match="same under every condition"):
        sbtrace.elicit(model("llama"), pd.DataFrame(rows))


@SLOW
def test_a_logs_grade_is_not_taken_for_the_probes_score(model, tmp_path):
    cube = sbtrace.capture(model("llama"), "questions", limit=8, layers=0)
    cube = cube.assign_coords(score=("prompt", np.arange(16) % 2))
    scored = analysis.score(probe_of({}), cube, out=tmp_path / "scores.csv")
    table = pd.read_csv(tmp_path / "scores.csv")
    assert "score" not in {*table, *scored.variables}
    assert table["source_score"].tolist() == [0, 1] * 8
    read = scores_for(read_scores(tmp_path / "scores.csv"), cube)
    np.testing.assert_allclose(read, cube.activations.sel(position="last").sum("dim")[:, 0], 1e-4)
