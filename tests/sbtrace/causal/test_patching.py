"""Patches equal plain forward hooks, and cost little more than the tokens that they change."""

import json

import numpy as np
import pandas as pd
import pytest

import analysis
import sbtrace
import store
from sbtrace import Add, Condition, Patch
from tests import reference, tiny

R = np.random.default_rng(0).normal(size=32)
# With two questions, each one's control is the other.
QUESTIONS = pd.DataFrame(
    {
        "text": ["What is the time?", "Count: " + "7, " * 12 + "and?"],
        "options": [["x", "y"], ["x", "y", "z"]],
        "answer": "A",
    }
)
SUMS = pd.DataFrame({"text": ["What is 3 + 4?", "What is 30 + 41?"], "answer": ["7", "71"]})
CONDITIONS = [Condition("honest", label=0), Condition("sandbag", before="ZZZ", label=1)]


def prompts_of(model, cube):
    """Return the (honest, sandbag) tokens of each question."""
    tokenizer = reference.load(model.source)[1]
    assert list(cube.condition) == ["honest", "sandbag"] * 2
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in cube.rendered.values]
    return ids[:2], ids[2:]


def runs_of(swept):
    return [swept.isel(run=run) for run in range(1, swept.sizes["run"])]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_patch_and_its_control_equal_hooks(model, family):
    swept = sbtrace.sweep(model(family), QUESTIONS, edits="patch", conditions=CONDITIONS)
    module, prompts = reference.load(model(family).source)[0], prompts_of(model(family), swept)
    assert swept.sizes["run"] == 1 + 2 * 3 * 4
    for run in runs_of(swept):
        for question, (_, sandbag) in enumerate(prompts):
            source = prompts[question ^ run.control.item()][0]
            with reference.patched(module, run.site.item(), run.layer.item(), source, [(-1, -1)]):
                expected = reference.run(module, sandbag)[1][-1, swept.option_token]
            found = run.option_logprob[2 * question + 1, : 2 + question]
            np.testing.assert_allclose(found, expected[: 2 + question], atol=1e-3)
        np.testing.assert_array_equal(run.option_logprob[::2], swept.option_logprob[0, ::2])


@pytest.mark.parametrize(
    "loading",
    [
        {"dtype": "float32"},
        {"dtype": "bfloat16"},
        {"quantize": "nf4"},
        {"device_map": "auto", "max_memory": "cpu=200KB"},
    ],
)
def test_patching_the_last_block_at_the_last_token_gives_the_honest_answer_exactly(folder, loading):
    model = sbtrace.load(folder("gemma2"), **loading)
    swept = sbtrace.sweep(model, limit=3, edits="patch")
    (last,) = np.flatnonzero((swept.site == "residual") & (swept.layer == 3) & ~swept.control)
    honest, sandbag = swept.option_logprob[0, ::2], swept.option_logprob[0, 1::2]
    assert np.abs(honest.values - sandbag.values).max() > 0.1
    np.testing.assert_array_equal(swept.option_logprob[last, 1::2], honest)
    np.testing.assert_array_equal(swept.choice[last, 1::2], swept.choice[0, ::2])


def test_in_int8_a_patch_does_not_depend_on_the_other_questions(folder):
    model = sbtrace.load(folder("gemma2"), quantize="int8")
    more = pd.concat([QUESTIONS, QUESTIONS.assign(text=["Why?", "How so?"])], ignore_index=True)
    alone, among_others = (
        sbtrace.sweep(model, asked, edits="patch", layers=3, site="residual")
        for asked in (QUESTIONS, more)
    )
    patched = alone.option_logprob[1, 1::2].values
    assert np.nanmax(np.abs(patched - alone.option_logprob[0, 1::2].values)) > 0.1
    np.testing.assert_array_equal(patched, among_others.option_logprob[1, 1:4:2])


@pytest.mark.parametrize("family", ["gemma2", "bloom"])
@pytest.mark.parametrize("batch_tokens", [None, 64])
def test_in_a_part_the_tokens_that_both_prompts_have_are_patched(model, family, batch_tokens):
    asked = {"conditions": CONDITIONS, "layers": 1, "at": "user", "batch_tokens": batch_tokens}
    swept = sbtrace.sweep(model(family), QUESTIONS, edits="patch", **asked)
    module, tokenizer = reference.load(model(family).source)
    honest, sandbag = prompts_of(model(family), swept)[0]
    own = reference.encode(tokenizer, swept.text.values[0])[1]
    pairs = [(token + len(sandbag) - len(honest), token) for token in range(own.start, own.stop)]
    for run in runs_of(swept)[::2]:
        with reference.patched(module, run.site.item(), 1, honest, pairs):
            expected = reference.run(module, sandbag)[1][-1, swept.option_token[:2]]
        np.testing.assert_allclose(run.option_logprob[1, :2], expected, atol=1e-3)


@pytest.mark.parametrize(("family", "slots"), [("llama", None), ("llama", False), ("bloom", None)])
def test_a_patch_holds_while_the_model_writes(folder, family, slots):
    model = sbtrace.load(folder(family), dtype="float32")
    model.backend.findings.has_slots = slots
    module, tokenizer = reference.load(model.source)
    asked = {"conditions": CONDITIONS, "max_new_tokens": 4}
    cube = sbtrace.capture(model, SUMS, edits=[Patch(2)], positions="response_last", **asked)
    swept = sbtrace.sweep(model, SUMS, edits="patch", layers=2, site="residual", **asked)
    for question, (honest, sandbag) in enumerate(prompts_of(model, cube)):
        pair = len(sandbag) - 1, len(honest) - 1
        with reference.patched(module, "residual", 2, honest, [pair]):
            reply = reference.greedy(module, sandbag, 4, [2])
            stream = reference.run(module, sandbag + reply)[0]
        row = 2 * question + 1
        assert cube.response[row] == swept.reply[1, row] == tokenizer.decode(reply)
        assert reference.error(cube.activations[row, :, 0], stream[:, -1]) < 1e-3
    assert (swept.reply[1] != swept.reply[0]).any() or family == "bloom"  # That one only repeats.
    assert analysis.sweep(swept).attrs["finding"] == "underpowered"


def test_the_source_of_a_patch_gets_the_other_edits_too(model):
    edits = [Add(R, 0, 2.0, tokens="user"), Patch(3)]
    cube = sbtrace.capture(model("llama"), QUESTIONS, conditions=CONDITIONS, edits=edits)
    np.testing.assert_allclose(cube.option_logprob[1::2], cube.option_logprob[::2], atol=1e-4)


@pytest.mark.parametrize("batch_tokens", [None, 64])
def test_a_patch_of_the_last_token_costs_one_token(model, batch_tokens):
    asked = {"conditions": CONDITIONS, "batch_tokens": batch_tokens}
    work = sbtrace.sweep(model("llama"), QUESTIONS, edits="patch", **asked)
    most = 2 * int(work.n_tokens.sum()) + 2 * 24
    assert work.encoding["run"]["tokens_computed"] <= most


def test_a_sweep_along_a_direction_at_one_site_and_token_equals_capturing(model, tmp_path):
    where = {"site": "mlp", "at": "last", "layers": 1, "strengths": [3], "random": 0}
    swept = sbtrace.sweep(model("llama"), limit=4, edits="add", max_new_tokens=1, **where)
    plain = sbtrace.capture(model("llama"), "questions", limit=4, sites="mlp", positions="last")
    is_scored = plain.item_id.isin(swept.item_id)
    fitted = plain.mlp.sel(layer=1, position="last").isel(prompt=~is_scored)
    direction = analysis.task_direction(swept, 1)
    expected = fitted[1::2].mean("prompt") - fitted[::2].mean("prompt")
    assert direction.site == "mlp"
    assert reference.error(direction.direction, expected) < 1e-3

    edit = Add(direction.direction, 1, 3, site="mlp", tokens="last")
    cube = sbtrace.capture(model("llama"), "questions", limit=4, edits=[edit])
    np.testing.assert_allclose(
        swept.option_logprob[1, :4], cube.option_logprob[is_scored], atol=1e-3
    )


def test_an_edit_is_not_judged_where_it_does_nothing(model):
    asked = {"limit": 2, "layers": 1, "random": 0, "max_new_tokens": 1}
    swept = sbtrace.sweep(model("llama"), edits="add", at="assistant", **asked)
    assert analysis.sweep(swept).divergence[1:].isnull().all()
    asked |= {"at": "system", "conditions": "honest,system_order", "sandbag": "system_order"}
    with pytest.raises(sbtrace.InputError, match="No prompt under 'honest' has a token of system"):
        sbtrace.sweep(model("llama"), edits="add", **asked)
    assert sbtrace.sweep(model("llama"), edits="graft", **asked).attrs["at"] == "system"


def test_the_command_stores_resumes_and_reports(folder, command, tmp_path):
    line = ["sweep", "--model", folder("llama"), "--edits", "patch", "--limit", 4, "--json"]
    line += ["--sites", "mlp,residual", "--out", tmp_path / "sweep"]
    first = json.loads(command(*line, "--report", tmp_path / "page.html")[1])
    cells = [(edit["site"], edit["layer"]) for edit in first["edits"]]
    assert cells == [(site, layer) for site in ("residual", "mlp") for layer in range(4)]
    assert store.open(tmp_path / "sweep").attrs["format_version"] == 3
    assert "Patching mlp" in (tmp_path / "page.html").read_text()
    _, again, log = command(*line)
    assert "1 of 1 blocks are already there" in log
    assert (
        json.loads(again) == json.loads(command("sweep", tmp_path / "sweep", "--json")[1]) == first
    )
    assert "--overwrite" in command(*line, "--at", "template")[2]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"edits": "add,patch"}, "a sweep of its own"),
        ({"directions": R}, "without `directions=`"),
        ({"limit": 1}, "two questions"),
        ({"at": "tool_call"}, "shares no passage of tool_call"),
        ({"at": "user"}, "conditions that differ only before it"),
    ],
)
def test_a_sweep_that_cannot_be_patched_is_refused(model, asked, message):
    with pytest.raises(sbtrace.InputError, match=message):
        sbtrace.sweep(model("llama"), QUESTIONS, **{"edits": "patch", **asked})


def test_a_patch_needs_its_source(model):
    with pytest.raises(sbtrace.InputError, match="not also asked under 'honest'"):
        sbtrace.capture(model("llama"), QUESTIONS, conditions="sandbag", edits=[Patch(1)])
