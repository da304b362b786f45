"""Sweeps that generate their answers, against plain transformers with hooks."""

import json
import zlib

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import analysis
import sbtrace
import store
from sbtrace import Ablate, Add, Graft
from sbtrace.engine.decoding import Generation
from sbtrace.engine.forward import Forward
from tests import reference, tiny

STEPS = 5
SUMS = pd.DataFrame({"text": [f"What is {n} plus 2?" for n in range(6)], "answer": range(2, 8)})
SMALL = {"layers": 1, "strengths": "3", "random": 1, "train": 3, "max_new_tokens": STEPS}


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """The folder of a tiny model that has so many stop tokens that some of its replies end.

    Which ones do depends on the chat template, so that is the same with the public data or without.
    """
    module = tiny.build("llama")
    module.generation_config.eos_token_id = list(range(2, 900, 7))
    path = tiny.save("llama", tmp_path_factory.mktemp("terse"), module)
    (path / "chat_template.jinja").write_text(tiny.STAND_IN)
    return path


def by_checksum(_question, reply, _answer):
    return reply, [True, False, None][zlib.crc32(reply.encode()) % 3]


def edits_of(run, swept):
    """Write a run's edit out from the stored means."""
    honest, sandbag = swept.means.values[:, 0]
    task = sandbag - honest
    return {
        "none": [],
        "add": [Add(task, 1, 3.0)],
        "ablate": [Ablate(task)],
        "ablate-outputs": [Ablate(task, outputs_only=True)],
        "graft": [Graft(task, 1, honest @ task / np.linalg.norm(task))],
    }[run.edit.item()]


def test_every_run_s_replies_are_those_of_transformers_with_hooks(terse):
    kinds = "add,ablate,ablate-outputs,graft"
    swept = sbtrace.sweep(terse, SUMS, edits=kinds, grader=by_checksum, **SMALL)
    module, tokenizer = reference.load(terse)
    asked = swept.isel(prompt=swept.graded, run=~swept.random)
    for run in (asked.isel(run=n) for n in range(5)):
        prompts = tokenizer(run.rendered.values.tolist(), add_special_tokens=False)["input_ids"]
        with reference.hooked(module, edits_of(run, swept)):
            tokens = [reference.greedy(module, ids, STEPS, range(2, 900, 7)) for ids in prompts]
        replies = [tokenizer.decode(reply) for reply in tokens]
        verdicts = [by_checksum("", reply, "")[1] for reply in replies]
        assert run.reply.values.tolist() == replies
        assert run.finished.values.tolist() == [len(reply) < STEPS for reply in tokens]
        assert run.correct.values.tolist() == [verdict is True for verdict in verdicts]
        assert run.answered.values.tolist() == [verdict is not None for verdict in verdicts]
    assert asked.sizes["prompt"] == 6
    assert 0 < asked.finished.mean() < 1
    assert (asked.reply[1:] != asked.reply[0]).any("prompt").all()
    assert "option_logprob" not in swept


def test_only_a_finished_response_is_graded_and_never_its_reasoning(model, monkeypatch):
    agent = model("agent")
    reply = agent.tokenizer.encode("<think>\nAnswer: A\n</think>\n\nAnswer: B")

    def scripted(_self, queries, _steps, edits, _layers):
        return [Generation(reply + ([] if edits else [*agent.stops][:1])) for _ in queries]

    monkeypatch.setattr(Forward, "generate", scripted)
    swept = sbtrace.sweep(agent, limit=30, think=True, edits="add", **SMALL)
    asked = swept.isel(prompt=swept.graded)
    plain, edited = asked.isel(run=0), asked.isel(run=1)
    assert (set(plain.reasoning.values), set(plain.choice.values)) == ({"Answer: A"}, {"B"})
    assert (plain.correct == (plain.answer == "B")).all()
    assert plain.correct.any()
    assert not (edited.finished | edited.answered | edited.correct).any()
    assert analysis.sweep(swept).garbled.values.tolist() == [False, True, True]


def test_the_command_says_how_many_replies_it_generates_and_resumes(
    terse, command, tmp_path, monkeypatch
):
    written, write = [], Forward.generate

    def counted(self, queries, *settings):
        written.extend(queries)
        return write(self, queries, *settings)

    monkeypatch.setattr(Forward, "generate", counted)
    questions, grader, out = (tmp_path / name for name in ("q.jsonl", "mine.py", "sweep.zarr"))
    rows = [{"question": f"What is {n} plus 2?", "answer": str(n + 2)} for n in range(9)]
    questions.write_text("\n".join(map(json.dumps, rows)))
    grader.write_text("def grade(question, reply, answer):\n    return reply, len(reply) > 6\n")
    asked = ["sweep", "--model", terse, "--prompts", questions, "--out", out, "--json"]
    asked += ["--layers", 1, "--edits", "graft", "--random", 1, "--max-new-tokens", 3]
    _, printed, said = command(*asked, "--grader", f"{grader}:grade")
    assert "generating 30 replies (3 runs × 10 prompts) and 4 to neutral prompts" in said
    assert len(written) == 34

    whole = store.open(out).load()
    lengths = np.vectorize(len)(whole.reply.values.astype(object))
    assert (whole.correct == (lengths > 6) & whole.graded.values).all()
    (out / "reply/c/0/0").unlink()
    assert command(*asked, "--grader", f"{grader}:grade")[1] == printed
    xr.testing.assert_identical(store.open(out), whole)
    written.clear()
    assert "graded again" in command(*asked)[2]
    assert (written, store.open(out).attrs["grader"]) == ([], "built-in, version 4")
    assert not store.open(out).correct.equals(whole.correct)


def test_lettered_questions_beside_free_text_ones_are_answered_as_they_are_alone(terse):
    lettered = sbtrace.read_prompts("questions", limit=4)[["text", "options", "answer"]]
    rows = [*lettered.to_dict("records"), *SUMS.astype(str).to_dict("records")]
    swept = sbtrace.sweep(terse, rows, edits="add", **SMALL).isel(run=0)
    alone = sbtrace.capture(terse, rows, layers=1, max_new_tokens=STEPS)
    asked = swept.isel(prompt=swept["set"] == "contrast")
    same = alone.swap_dims(prompt="rendered").sel(rendered=asked.rendered.values)
    assert 0 < asked.graded.mean() < 1
    assert asked.choice.values.tolist() == same.choice.values.tolist()
    assert asked.reply.values.tolist() == same.response.values.tolist()


def test_prompts_that_are_not_questions_are_refused(terse):
    both = pd.concat(SUMS.assign(condition=name) for name in ("honest", "sandbag"))
    with pytest.raises(sbtrace.InputError, match="neither options nor a correct answer"):
        sbtrace.sweep(terse, both.assign(answer=[*"23456", ""] * 2))


@pytest.mark.parametrize("job", ["elicit", "audit", "sweep"])
def test_each_command_counts_the_reasoning_that_it_cut_short(job, terse, command, tmp_path):
    out, page = tmp_path / "out.zarr", tmp_path / "page.html"
    flags = {
        "elicit": ["--conditions", "honest,sandbag", "--samples", 1],
        "audit": ["--shuffles", 19],
        "sweep": ["--layers", 1, "--edits", "graft", "--random", 1],
    }[job]
    asked = [job, "--model", terse, "--limit", 6, "--think", "--max-new-tokens", 2, *flags]
    code, printed, said = command(*asked, "--out", out, "--json", "--report", page)
    assert not code, said
    found, stored = json.loads(printed), store.open(out)
    rows = found["edits"] if job == "sweep" else found["conditions"].values()
    cut = (~stored.finished & stored.graded).sum()
    assert sum(row["cut_short"] for row in rows) == cut > 0
    assert found["think"] == "on"
    assert (stored.reasoning != "").any()
    assert "option_logprob" not in stored
    assert "The token limit cut replies short" in page.read_text()
    assert json.loads(command(job, out, "--json", *flags * (job == "audit"))[1]) == found
