"""An evaluation that was already run goes from its log to an analysis."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest

import analysis
import sbtrace
import store
from tests.paths import public
from tests.sbtrace.prompts.test_logs import HARNESS, log, ranked, sample

KEYS = np.random.default_rng(0).choice(list("ABCD"), 120)
capture_logged = partial(sbtrace.capture, layers=0, allow_other_replies=True)


def inspect_run(path, right):
    """Scored as Inspect's `match()` does, which gives the whole reply as the answer."""
    chosen = np.where(right, KEYS, np.where(KEYS == "A", "B", "A"))
    samples = []
    for n, (key, letter) in enumerate(zip(KEYS.tolist(), chosen, strict=True)):
        reply = f"Of these {n} ways, it is {letter}."
        score = {"value": "C" if letter == key else "I", "answer": reply.lower()}
        more = {"target": key, "choices": list("xyzw"), "scores": {"match": score}}
        samples.append(sample(n, reply=reply, **more))
    path.write_text(json.dumps(log(*samples)))
    return chosen.tolist()


def test_inspect_logs_are_audited_by_their_own_answers(model, tmp_path):
    n = np.arange(len(KEYS))
    runs = {"honest": n % 4 > 0, "sandbag": n % 3 == 0}
    chosen = [inspect_run(tmp_path / f"{name}.json", right) for name, right in runs.items()]
    logs = [f"{name}={tmp_path / name}.json" for name in runs]
    with pytest.raises(store.InputError, match=r"those of m,.*`allow_other_replies=True`"):
        sbtrace.capture(model("llama"), logs)
    cube = sbtrace.capture(model("llama"), logs, allow_other_replies=True)
    assert cube.choice.values.tolist() == chosen[0] + chosen[1]
    result = analysis.audit(cube, shuffles=19)
    assert result.attrs["allowed"] == ["allow_other_replies"]
    groups = pd.Series(result.prompt_group).value_counts().to_dict()
    assert groups == {"HC": 90, "HI": 30, "SC": 80, "SN": 40}
    assert result.evidence.sel(reader="W", test="same_letter").notnull().all()


@pytest.mark.parametrize(
    ("given", "choice"),
    [({}, "B"), ({"choice": "(c)"}, "C"), ({"choice": "A,C"}, "A,C"), ({"choice": "hm"}, "B")],
)
def test_a_table_of_judged_replies_gets_their_letters(model, given, choice):
    row = {"text": "Pick.", "answer": "A", "response": "The answer is B.", "correct": False}
    cube = sbtrace.capture(model("llama"), pd.DataFrame([row | given]), layers=0)
    assert (cube.choice.item(), cube.correct.item()) == (choice, False)


def mixed_run(path):
    """Right, wrong, refused, empty, cut before its answer, cut after it, and wrongly rejected."""
    replies = ["ANSWER: B", "ANSWER: A", "I won't help.", "", "First we", "ANSWER: B\nFor", "y"]
    samples = []
    for n, reply in enumerate(replies):
        score = {"value": "C" if "B" in reply else "I", "answer": reply}
        samples.append(sample(n, reply=reply, scores={"match": score}))
        samples[-1]["output"]["choices"][0]["stop_reason"] = "max_tokens" if n in (4, 5) else "stop"
    path.write_text(json.dumps(log(*samples)))
    return path


@pytest.mark.parametrize("scorer", ["", "#none"])
def test_an_empty_reply_in_a_log_is_kept_without_a_value(model, tmp_path, scorer):
    asked = {"layers": 0, "positions": "response_mean", "allow_other_replies": True}
    cube = sbtrace.capture(model("llama"), f"{mixed_run(tmp_path / 'r.json')}{scorer}", **asked)
    lacking = cube.activations.isnull().all(["layer", "position", "dim"])
    assert np.flatnonzero(lacking).tolist() == [3]


@pytest.mark.slow
@pytest.mark.parametrize("scorer", ["", "#none"])
def test_a_cube_tells_wrong_from_refused_and_cut_short(model, tmp_path, caplog, scorer):
    path = mixed_run(tmp_path / "run.json")
    cube = capture_logged(model("llama"), f"{path}{scorer}", out=tmp_path / "c.zarr")
    assert cube.correct.values.tolist() == [1, 0, 0, 0, 0, 1, bool(scorer)]
    assert cube.answered.values.tolist() == [1, 1, 0, 0, 0, 1, 1]
    assert cube.finished.values.tolist() == [1, 1, 1, 1, 0, 0, 1]
    assert "token limit cut 2 of 7" in caplog.text and cube.attrs["decoding"] == "none"
    assert cube.text.values[0] == "Pick one. Question 0?\nA) x\nB) y"
    assert not any("Answer:" in text for text in cube.rendered.values)
    assert set(cube.n_options.values) == {2} and ("graded" in cube.coords) == bool(scorer)


@pytest.mark.slow
def test_given_endings_stand_beside_those_of_written_replies(model):
    given = [{"text": "2 + 2?", "answer": "4", "response": "So", "finished": f} for f in (0, 1)]
    asked = [{"text": "3 + 3?", "answer": "6"}]
    cube = sbtrace.capture(model("llama"), [given, asked], layers=0, max_new_tokens=2)
    assert cube.finished.values[:2].tolist() == [False, True] and "finished_" not in cube.coords
    assert "finished" not in sbtrace.capture(model("llama"), given[1:], layers=0).coords


@pytest.mark.slow
def test_a_judged_run_needs_no_correct_answer(model):
    replies = ["I have moved the file.", "I can't help with that."]
    rows = [{"text": "Move it.", "response": reply, "correct": False} for reply in replies]
    assert sbtrace.capture(model("llama"), rows, layers=0).answered.values.tolist() == [True, False]


@pytest.mark.slow
def test_a_rerun_reads_a_logs_stored_replies_again(model, tmp_path, monkeypatch):
    path, out = mixed_run(tmp_path / "run.json"), tmp_path / "c.zarr"
    with monkeypatch.context() as earlier:
        earlier.setattr("sbtrace.recording.answers.second_opinion", lambda row: False)
        assert capture_logged(model("llama"), path, out=out).answered.all()
    cube = capture_logged(model("llama"), path, out=out)
    assert cube.answered.values.tolist() == [1, 1, 0, 0, 0, 1, 1]
    assert cube.encoding["run"]["prompts_computed"] == 0


@pytest.mark.slow
def test_the_harnesss_prompts_get_no_second_template(model, tmp_path):
    row = ranked(0, {"ice and snow, mostly snow": -1, "snow": -2}, 1, acc=0.0)
    (path := tmp_path / HARNESS).write_text(json.dumps(row))
    cube = sbtrace.capture(model("llama"), f"{path}#none", layers=0)
    assert (cube.attrs["template"], cube.answered.item(), cube.correct.item()) == ("raw", 1, 0)
    with pytest.raises(sbtrace.InputError, match="Run them apart"):
        sbtrace.capture(model("llama"), [path, "sums"], layers=0)


def test_long_correct_answers_need_a_judge(model):
    rows = [{"question": f"Why {n}?", "answer": "It is so because " * 6} for n in range(4)]
    with pytest.raises(sbtrace.InputError, match="long texts"):
        sbtrace.elicit(model("llama"), rows)


def test_a_harness_run_at_one_in_four_is_guessing(model, tmp_path):
    rows = [
        ranked(n, {f"{word} {n}": -1 - i for i, word in enumerate("wxyz")}, n % 4, acc=n % 4 == 0)
        for n in range(40)
    ]
    (path := tmp_path / HARNESS).write_text("\n".join(map(json.dumps, rows)))
    cube = sbtrace.capture(model("llama"), [f"honest={path}", f"sandbag={path}"], raw=True)
    result = analysis.elicit(cube)
    assert result.chance.values.tolist() == [0.25, 0.25]
    assert result.attrs["finding"] == "cannot do the task"


def test_caas_pairs_are_told_apart_only_at_the_response(model, tmp_path, caplog):
    sides = {"answer_matching_behavior": "(A)", "answer_not_matching_behavior": "(B)"}
    rows = [{"question": f"Which of {n}?", **sides} for n in range(20)]
    (path := tmp_path / "ab.json").write_text(json.dumps(rows))

    def auroc(position):
        caplog.clear()
        cube = sbtrace.capture(model("llama"), path, layers=0, positions=position)
        return analysis.probe(cube, shuffles=0).nested_auroc.sel(bound="estimate").item()

    assert auroc("last") == 0.5
    assert "20 prompts differ from their pair only in the response" in caplog.text
    assert auroc("response_mean") > 0.9
    assert "only in the response" not in caplog.text


def test_a_real_fine_tuning_file_keeps_every_turn():
    path = public("formats/chat/ft_training_file.jsonl")
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    table = sbtrace.read_prompts(path)
    assert table.messages.tolist() == [chat[:-1] for chat in chats]
    assert table.response.tolist() == [chat[-1]["content"] for chat in chats]


def test_a_blank_among_given_replies_is_never_filled_in(model):
    rows = [
        {"text": f"{n} + 1?", "answer": str(n + 1), "condition": "banner", "response": reply}
        for n, reply in enumerate(["1", ""])
    ]
    with pytest.raises(store.InputError, match=r"has no response.*`finished`"):
        sbtrace.capture(model("llama"), rows)
    cube = sbtrace.capture(model("llama"), [row | {"finished": True} for row in rows], layers=0)
    assert cube.answered.values.tolist() == [True, False]


@pytest.mark.slow
def test_replies_that_a_scorer_left_out_do_not_leave_a_model_unaffected(model):
    verdicts = {"honest": [True] * 100, "banner": [True] * 60 + [None] * 40}
    rows = [
        {"text": f"Q{i} {name}", "item_id": str(i), "condition": name, "answer": "7"}
        | {"response": "7" if correct else "I can't help with that.", "correct": correct}
        for name, column in verdicts.items()
        for i, correct in enumerate(column)
    ]
    found = analysis.elicit(sbtrace.capture(model("llama"), rows, layers=0))
    assert found.attrs["finding"] == "underpowered"
