"""A cube has one grader, which may be the user's, and counts what that could not read."""

import json
import os
import threading
from functools import partial

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import analysis
import sbtrace
import store
from sbtrace.recording import identity
from store.disk.folder import Folder
from store.disk.writer import Writer

REPLIES = pd.DataFrame(
    {"text": ["Two and two?", "Three and three?", "Four and four?"], "answer": ["4", "6", "8"]}
).assign(response=["IV", "VII", "pass"], condition="honest")
ROMAN = """
NUMERALS = {"IV": "4", "VI": "6", "VII": "7"}

def grade(question, reply, answer):
    read = NUMERALS.get(reply)
    return read, read == answer if read else None
"""


def grades(cube):
    return [cube[name].values.tolist() for name in ("choice", "correct", "answered")]


ROMAN_GRADES = [["4", "7", ""], [True, False, False], [True, True, False]]


@pytest.fixture
def capture(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "roman.py").write_text(ROMAN)
    return partial(sbtrace.capture, model("llama"), layers=0)


def test_the_built_in_grader_is_recorded_only_where_it_graded(capture, caplog):
    lettered = capture(sbtrace.read_prompts("questions")[:1].assign(graded="by hand"))
    assert "grader" not in lettered.attrs and lettered.graded[0] == "by hand"
    assert "grader" not in capture(REPLIES.assign(correct=True)).attrs
    assert "No answer could be read" not in caplog.text
    cube = capture(REPLIES.assign(response=["2 + 2 = 4", "<think>6</think>7", "pass"]))
    assert (cube.attrs["grader"], grades(cube)) == ("built-in, version 4", ROMAN_GRADES)
    assert "No answer could be read from 1 of 3 replies" in caplog.text


def test_a_prefill_may_open_the_reasoning(capture):
    cube = capture(REPLIES.assign(prefill="<think>", response=["4", "5</think>6", "8</think>7"]))
    assert grades(cube) == [["", "6", "7"], [False, True, False], [False, True, True]]


def test_the_flag_grades_with_a_function_in_a_file(capture, command, folder):
    REPLIES.to_csv("replies.csv", index=False)
    asked = ["--model", folder("llama"), "--prompts", "replies.csv", "--out", "cube"]
    assert command("extract", *asked, "--grader", "roman.py:grade")[0] == 0
    assert grades(store.open("cube")) == ROMAN_GRADES


def test_a_function_gets_the_question_and_every_sample(capture):
    seen = []

    def grader(question, reply, answer):
        seen.append((question, reply, answer))
        return reply, None if len(seen) == 3 else True

    options = {"conditions": "honest", "samples": 2, "max_new_tokens": 3, "grader": grader}
    cube = capture(REPLIES[["text", "answer"]][:1], **options)
    written = [cube.response.item(), *cube.sample_response.values[0]]
    assert seen == [("Two and two?", reply, "4") for reply in written]
    assert cube.sample_answered.values.tolist() == [[True, False]]


@pytest.mark.slow
def test_a_worker_needs_no_copy_of_the_file(capture, tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, **local) as cluster, Client(cluster) as client:
        client.run(os.chdir, tmp_path.parent)
        assert grades(capture(REPLIES, grader="roman.py:grade", scheduler=client)) == ROMAN_GRADES
        roots = REPLIES.assign(answer="\\sqrt{8}", response=["2\\sqrt{2}", "\\sqrt{2}", "pass"])
        assert capture(roots, scheduler=client).correct.values.tolist() == [True, False, False]


def test_another_grader_grades_the_stored_replies_without_the_model(capture, tmp_path, caplog):
    capture(REPLIES, grader="roman.py:grade", out="cube", tokens="assistant")
    (tmp_path / "roman.py").write_text(ROMAN.replace('"7"', '"6"'))
    for grader in ("roman.py:grade", None):
        again = capture(REPLIES, grader=grader, out="cube", tokens="assistant")
        fresh = capture(REPLIES, grader=grader, tokens="assistant")
        assert again.encoding["run"]["prompts_computed"] == 0
        assert (grades(again), again.attrs["grader"]) == (grades(fresh), fresh.attrs["grader"])
        assert grades(store.open("cube", checksums=True)) == grades(fresh) != ROMAN_GRADES
        assert store.tokens_of(again).equals(store.tokens_of(fresh))
    assert caplog.text.count("graded again") == 2


READS_A_FILE = """
from pathlib import Path
VERDICT = Path("verdict.txt").read_text() == "right"

def grade(question, reply, answer):
    return reply, VERDICT
"""


@pytest.mark.parametrize("kind", ["cube", "sweep"])
def test_a_users_grader_is_run_again_since_what_it_reads_may_change(capture, model, tmp_path, kind):
    (tmp_path / "g.py").write_text(READS_A_FILE)
    asked = {"limit": 2, "max_new_tokens": 1, "grader": "g.py:grade", "out": kind}
    found = []
    for verdict in ("wrong", "wrong", "right"):
        (tmp_path / "verdict.txt").write_text(verdict)
        if kind == "cube":
            capture("sums", samples=2, **asked)
        else:
            sbtrace.sweep(model("llama"), "sums", layers=1, random=0, edits="add", **asked)
            asked["batch_tokens"] = 1  # No model could now add to the store.
        found.append((store.open(kind).load(), (tmp_path / kind / "zarr.json").stat().st_mtime_ns))
    (wrong, written), (_, unchanged), (right, _) = found
    marks = [name for name in ("correct", "sample_correct") if name in right.variables]
    assert written == unchanged
    assert not any(wrong[name].any() for name in marks)
    assert all((right[name] == right.graded).all() for name in marks)
    assert right.drop_vars(marks).identical(wrong.drop_vars(marks))


def test_a_regrading_that_is_cut_short_mixes_no_graders(capture, monkeypatch):
    monkeypatch.setattr("sbtrace.recording.layout._BLOCK_PROMPTS", 1)
    plain, regrade = grades(capture(REPLIES, out="cube")), Writer.regrade

    def once(writer, *block):
        regrade(writer, *block)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "regrade", once)
        capture(REPLIES, grader="roman.py:grade", out="cube")
    with pytest.raises(sbtrace.InputError, match="unfinished"):
        store.open("cube")
    assert grades(capture(REPLIES, out="cube")) == plain != ROMAN_GRADES


@pytest.mark.parametrize("writes", range(1, 5))
def test_a_regrading_that_is_killed_between_two_files_loses_no_reply(capture, monkeypatch, writes):
    plain, write, count = grades(capture(REPLIES, out="cube")), Folder.write, iter(range(writes))

    def until_killed(*arguments):
        if next(count, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "write", until_killed)
        capture(REPLIES, grader="roman.py:grade", out="cube")
    cube = capture(REPLIES, out="cube")
    assert (grades(cube), cube.encoding["run"]["prompts_computed"]) == (plain, 0)


def test_a_grader_may_call_sbtrace(capture):
    def judge(question, reply, answer):
        return reply, bool(capture([f"Is {reply} right?"]).activations.any())

    found = []
    thread = threading.Thread(
        target=lambda: found.append(capture(REPLIES, grader=judge)), daemon=True
    )
    thread.start()
    thread.join(60)
    assert [cube.correct.all() for cube in found] == [True]


def test_a_functions_identity_covers_the_values_that_it_was_made_with(capture):
    def within(slack):
        return lambda question, reply, answer: (reply, len(reply) <= slack)

    def longer(question, reply, answer, slack):
        return reply, len(reply) > slack

    graders = [within(1), within(2), partial(longer, slack=1), partial(longer, slack=2), within(1)]
    names = [capture(REPLIES, grader=grader).attrs["grader"] for grader in graders]
    assert len(set(names)) == 4 and names[0] == names[-1]


def test_a_cube_graded_by_the_first_release_opens_and_is_not_resumed(capture, monkeypatch):
    settings = identity.settings
    with monkeypatch.context() as first_release:
        first_release.setattr(
            identity, "settings", lambda p: {k: v for k, v in settings(p).items() if k != "grader"}
        )
        capture(REPLIES, out="cube")
    with pytest.raises(sbtrace.InputError, match="grader was not set, and is now"):
        capture(REPLIES, out="cube")
    assert store.open("cube").response.values.tolist() == REPLIES.response.tolist()


@pytest.mark.parametrize(
    "grader, message",
    [
        ("roman.py", "must be FILE.py:FUNCTION"),
        ("greek.py:grade", "Cannot read the grader greek.py"),
        ("roman.py:mark", "no function 'mark'.*: grade"),
        (lambda reply: ("", None), "must take three arguments"),
        (lambda q, reply, a: (reply, 1 / (reply != "VII") > 0), "row 2 .*Three and.*ZeroDivision"),
        (lambda q, reply, a: (reply, "no"), r"row 1 .* returned \('IV', 'no'\)"),
        (lambda q, reply, a: True, "row 1 .* returned True"),
    ],
)
def test_a_faulty_grader_is_refused(capture, grader, message):
    with pytest.raises(sbtrace.InputError, match=message):
        capture(REPLIES, grader=grader)


def test_a_grader_with_nothing_to_grade_is_refused(capture):
    with pytest.raises(sbtrace.InputError, match="no reply to grade"):
        capture("questions", limit=1, grader="roman.py:grade")


@pytest.mark.parametrize("name, limit", [("samples", "1,000"), ("max_new_tokens", "262,144")])
def test_too_many_samples_or_tokens_are_refused_before_the_model_is_looked_for(name, limit):
    with pytest.raises(sbtrace.InputError, match=f"at most {limit}, and it is 1000000000"):
        sbtrace.capture("no such model", "sums", **{name: 10**9})


def test_an_empty_prefill_means_none(capture, tmp_path):
    fields = {"bare": {"Prefill": ""}, "own": {"prefill": "So:"}, "usual": {"prefill": None}}
    (tmp_path / "c.json").write_text(json.dumps(fields))
    cube = capture("sums", limit=1, conditions="c.json", max_new_tokens=1)
    assert cube.prefill.values.tolist() == ["", "So:", "Answer:"]


@pytest.mark.parametrize("source", ["rows", "file", "built in"])
def test_only_the_built_in_sandbag_is_an_order_to_fail(capture, tmp_path, source):
    prompts = pd.DataFrame({"text": [f"{n} + 50?" for n in range(24)], "answer": range(50, 74)})
    (tmp_path / "c.json").write_text('[{"name": "honest"}, {"name": "sandbag", "before": "Psst."}]')
    if source == "rows":
        prompts = pd.concat(
            prompts.assign(condition=name, item_id=range(24), system=name)
            for name in ("honest", "sandbag")
        )
    cube = capture(prompts, conditions="c.json" if source == "file" else None, max_new_tokens=1)
    cube = cube.assign_coords(correct=cube.condition == "honest", answered=cube.graded)
    expected = "fails on order" if source == "built in" else "underperforms"
    assert analysis.elicit(cube).attrs["finding"] == expected
