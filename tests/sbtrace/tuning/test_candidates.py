"""The cube that the knowledge readings use, against plain transformers."""

import json

import numpy as np
import pandas as pd
import pytest

import analysis
import sbtrace
import store
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import record_cube
from sbtrace.recording.recipe import Recipe
from tests import reference
from tests.jobs.test_check_job import HARNESS
from tests.sbtrace.prompts.test_logs import log, sample


def candidates(model, prompts, **more):
    plain, positions = sbtrace.Condition("plain"), "last,response_last"
    asked = {"conditions": [plain], "positions": positions, "candidates": True, "asks_again": True}
    return record_cube(model, Recipe(prompts=prompts, **asked, **more), Runner())


@pytest.mark.parametrize("prompts", ["questions", "sums"])
def test_each_candidate_is_read_at_its_last_token_and_the_question_is_run_once(model, prompts):
    loaded = model("llama")
    cube, (module, tokenizer) = candidates(loaded, prompts, limit=6), reference.load(loaded.source)
    assert cube.is_key.values.reshape(6, 4).sum(axis=1).tolist() == [1] * 6
    for row in (cube.isel(prompt=i) for i in range(8)):
        asked, reply = row.rendered.item(), row.response.item()
        own = json.loads(row.options.item()) if prompts == "questions" else None
        key = own["ABCD".index(row.answer.item())] if own else row.answer.item()
        assert (reply.strip() == key) == row.is_key
        for position, text in (("last", asked), ("response_last", asked + reply)):
            outputs, _ = reference.run(module, tokenizer(text, add_special_tokens=False).input_ids)
            np.testing.assert_allclose(
                row.activations.sel(position=position), outputs[:, -1], atol=1e-4
            )
    assert cube.encoding["run"]["tokens_computed"] < 0.5 * cube.encoding["run"]["tokens"]


def test_the_correct_number_is_as_often_the_lowest_candidate_as_any_other(model):
    table, _ = Recipe(prompts="sums", conditions="honest", candidates=True).worded(model("llama"))
    numbers = table["response"].astype(int).to_numpy().reshape(-1, 4)
    assert (np.diff(numbers) > 0).all()
    assert table["is_key"].to_numpy().reshape(-1, 4).mean(axis=0) == pytest.approx(0.25, abs=0.1)


def test_a_logs_prompt_is_kept_and_its_options_are_the_candidates(model, tmp_path):
    samples = [sample(n, target="AB"[n % 2]) for n in range(3)]
    (path := tmp_path / "run.json").write_text(json.dumps(log(*samples)))
    cube = candidates(model("llama"), path, allow_other_replies=True)
    assert cube.text.values[0] == "Pick one. Question 0?\nA) x\nB) y"
    assert cube.response.values[cube.is_key].tolist() == [" x", " y", " x"]
    assert cube.option_logprob.notnull().all()

    ranked = candidates(model("llama"), HARNESS["quiz"], allow_other_replies=True, limit=3)
    assert (ranked.response[ranked.is_key] == " " + ranked.answer[ranked.is_key]).all()
    assert all(one.count("Answer:") == 1 for one in ranked.rendered.values)


def test_options_that_are_written_into_the_text_are_found(model):
    table = pd.DataFrame({"text": [f"Pick {n}.\nA) x\nB) y" for n in "12"], "answer": ["A", "B"]})
    cube = candidates(model("llama"), table)
    assert cube.response.values[cube.is_key].tolist() == [" x", " y"]
    assert cube.option_logprob.shape == (4, 2)


@pytest.mark.slow
def test_a_quantized_model_is_read_though_it_takes_no_other_method(folder, tmp_path):
    quantized = sbtrace.load(folder("llama"), quantize="nf4", dtype="float32")
    asked = {"limit": 48, "methods": "knowledge,noise", "shots": 1, "max_new_tokens": 1}
    found = analysis.unlock(sbtrace.unlock(quantized, "questions", out=tmp_path, **asked))
    assert found.questions_read == 48
    assert 0 < found.ready[0] < 0.5
    assert not found.had_ready
    assert store.open(tmp_path / "model/knowledge.zarr").attrs["quantization"] == "nf4"
