"""Every edit equals plain forward hooks, and leaves nothing behind."""

import numpy as np
import pandas as pd
import pytest
import torch

import analysis
import sbtrace
from sbtrace import Ablate, Add, Graft
from sbtrace.engine import trace
from tests import reference, tiny
from tests.reference import hooked

R, S = np.random.default_rng(0).normal(size=(2, 32))
TEXTS = ["What is the capital of France?", "What is the time?", "Count: " + "7, " * 40 + "and?"]
EDITS = {
    "add": [Add(R, 1, 2.0)],
    "ablate": [Ablate(R)],
    "ablate-outputs": [Ablate(R, outputs_only=True)],
    "graft": [Graft(R, 2, -3.0)],
    "combined": [Ablate(R), Add(R + S, 0, -1.5), Graft(S, 2, 4.0)],
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("family", tiny.cases(tiny.FAMILIES, quick=["gemma2"]))
def test_capturing_answering_and_cached_generation_equal_uncached_hooks(model, family, name):
    table = pd.DataFrame({"text": TEXTS, "options": [["x", "y"]] * 3, "answer": "A"})
    asked = {"conditions": "honest", "positions": "last,response_last", "max_new_tokens": 3}
    cube = sbtrace.capture(model(family), table, edits=EDITS[name], **asked)
    module, tokenizer = reference.load(model(family).source)
    for row in (cube.sel(prompt=prompt) for prompt in range(3)):
        ids = tokenizer.encode(row.rendered.item(), add_special_tokens=False)
        with hooked(module, EDITS[name]):
            reply = reference.greedy(module, ids, 3, [2])
            stream, logprobs = reference.run(module, ids + reply)
        assert row.response == tokenizer.decode(reply)
        assert reference.error(row.activations, stream[:, [len(ids) - 1, -1]]) < 1e-4
        assert reference.error(row.option_logprob, logprobs[len(ids) - 1, cube.option_token]) < 1e-4


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_after_ablation_no_layer_has_anything_along_any_of_the_directions(model, family):
    table = pd.DataFrame({"text": TEXTS[:1]})
    edits = [Ablate(R), Ablate(R + S), Ablate(-R)]
    stream = sbtrace.capture(model(family), table, positions="all", edits=edits).activations.values
    for direction in (R, S):
        cosines = stream @ direction / np.linalg.norm(stream, axis=-1) / np.linalg.norm(direction)
        assert np.abs(cosines).max() < 1e-5


def test_strength_zero_is_no_edit_and_nothing_stays_behind_even_after_an_error(model):
    def captured(*edits):
        return sbtrace.capture(model("llama"), "pairs", limit=2, edits=edits).activations

    before = captured()
    np.testing.assert_array_equal(captured(Add(R, 1, 0.0)), before)
    assert reference.error(captured(Add(R, 1)), before) > 0.01
    with pytest.raises(sbtrace.InputError, match="not finite"):
        captured(Add(R, 1, np.inf))
    hook = model("llama").net._module.model.layers[2].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        captured(Ablate(R))
    hook.remove()
    np.testing.assert_array_equal(captured(), before)


def test_an_edit_takes_the_streams_dtype_and_is_part_of_a_cubes_identity(folder, tmp_path):
    half = sbtrace.load(folder("llama"), dtype="bfloat16")
    cube = sbtrace.capture(half, "pairs", limit=1, edits=[Add(R, 1)], out=tmp_path / "cube")
    values = torch.tensor(cube.activations.values)
    assert (values.bfloat16().float() == values).all()
    with pytest.raises(sbtrace.InputError, match="edits was"):
        sbtrace.capture(half, "pairs", limit=1, edits=[Add(S, 1)], out=tmp_path / "cube")


@pytest.mark.parametrize(
    "edit, message",
    [(Add(R[:5], 1), "32 wide"), (Add(R, 9), "no layer '9'"), (Ablate(0 * R), "all zeros")],
)
def test_an_edit_that_cannot_apply_is_refused(model, edit, message):
    with pytest.raises(sbtrace.InputError, match=message):
        sbtrace.capture(model("llama"), "pairs", limit=1, edits=[edit])


@pytest.mark.parametrize("family", tiny.cases(tiny.FAMILIES, quick=["llama"]))
def test_each_run_of_a_sweep_equals_hooks_with_a_direction_from_other_questions(model, family):
    texts = ["Red?", "Blue?", "Green?", TEXTS[2]]
    table = pd.DataFrame({"text": texts, "options": [["x", "y"]] * 4, "answer": "A"})
    table = [table, pd.DataFrame({"text": ["Hello."], "set": "neutral"})]
    swept = sbtrace.sweep(
        model(family), table, directions={"task": "task", "mine": R}, layers="1,2", random=1,
        seed=1, edits="add,ablate,ablate-outputs,graft", max_new_tokens=2,
    )  # fmt: skip
    module, tokenizer = reference.load(model(family).source)
    fitted = sbtrace.capture(
        model(family), table[0][~table[0].text.isin(swept.question.values)], positions="last"
    )
    assert fitted.sizes["prompt"] == 4
    honest, told = fitted.activations.values[:, :, 0].reshape(2, 2, 4, 32).mean(axis=0, dtype=float)
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in swept.rendered.values]
    plain = reference.run(module, prompts[-1])[1][-1]

    for run in (swept.sel(run=run) for run in swept.run[1:]):
        layer, name = int(run.layer), run.direction.item()
        vectors = {"task": (told - honest)[layer], "mine": R}
        vector = vectors.get(name, np.random.default_rng([1, 1]).normal(size=32))
        unit = vector / np.linalg.norm(vector)
        edit = {
            "add": Add(
                unit * np.linalg.norm(vectors[run.scale.item()]), layer, float(run.strength)
            ),
            "ablate": Ablate(unit),
            "ablate-outputs": Ablate(unit, outputs_only=True),
            "graft": Graft(unit, layer, honest[layer] @ unit),
        }[run.edit.item()]
        with hooked(module, [edit]):
            logprobs = np.array([reference.run(module, ids)[1][-1] for ids in prompts])
            reply = tokenizer.decode(reference.greedy(module, prompts[-1], 2, [2]))
        assert reference.error(run.option_logprob[:4], logprobs[:4, swept.option_token]) < 1e-4
        assert run.divergence[-1] == pytest.approx(
            np.exp(plain) @ (plain - logprobs[-1]), rel=1e-2, abs=1e-5
        )
        assert run.reply[-1] == ("" if run.random else reply)
    last = reference.run(module, prompts[0])[0][2, -1]
    assert swept.projection[0, -1] == pytest.approx(last @ R / np.linalg.norm(R), rel=1e-3)


@pytest.mark.slow
def test_a_direction_is_never_scored_on_what_it_was_fitted_on(model):
    texts = [f"Question {i % 6}?" for i in range(12)]
    table = pd.DataFrame(
        {"text": texts, "item_id": range(12), "options": [["x", "y"]] * 12, "answer": "A"}
    )
    swept = sbtrace.sweep(
        model("llama"), table, layers=1, random=0, edits="graft", max_new_tokens=1
    )
    assert swept.question[swept.set == "contrast"].to_series().value_counts().tolist() == [4] * 3
    with pytest.raises(sbtrace.InputError, match="also fitted on"):
        sbtrace.capture(model("llama"), table, edits=[Ablate(analysis.task_direction(swept, 1))])


def test_a_family_that_normalises_its_branches_under_other_names_is_ablated(tmp_path):
    module = tiny.build("glm4", **tiny.GROUPED)
    for name, parameter in module.named_parameters():
        if "norm" in name:
            parameter.data.normal_()
    cube = sbtrace.capture(tiny.save("llama", tmp_path, module), limit=1, edits=[Ablate(R)])
    assert np.abs(cube.activations.values @ R).max() < 1e-3


@pytest.mark.parametrize("family", tiny.cases(["llama", "gemma2", "gpt2"], quick=["llama"]))
def test_ablation_still_works_where_a_sandbox_hands_writes_back_on_the_first_gpu(
    folder, model, monkeypatch, family
):
    edit = trace._edit_block

    def on_two_gpus(block, layer, anatomy, job, read):
        inner = trace._inner_sites(job["runs"], layer, read)
        if layer >= 2 and inner and not job.get("by_inputs"):
            raise RuntimeError("Expected all tensors to be on the same device")
        return edit(block, layer, anatomy, job, read)

    asked = {"limit": 3, "positions": "last,response_mean,response_last", "max_new_tokens": 4}
    asked["edits"] = [Ablate(R)]
    expected = sbtrace.capture(model(family), **asked)
    monkeypatch.setattr(trace, "_edit_block", on_two_gpus)
    spread = sbtrace.load(folder(family), dtype="float32")
    found = sbtrace.capture(spread, **asked)
    assert spread.backend.findings.by_inputs
    assert reference.error(found.activations, expected.activations) < 1e-3
