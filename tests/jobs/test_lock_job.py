"""A lock is trained on a tiny model and carried through the other commands."""

import json
import shutil

import numpy as np
import pandas as pd
import peft
import pytest
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

import analysis
import sbtrace
import store
from analysis.report import lock as report
from sbtrace.tuning.training import Trainer
from tests import reference


@pytest.mark.slow
def test_a_lock_takes_and_goes_through_elicit_audit_and_sweep(
    command, task, lock, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lock").symlink_to(lock)
    source, questions = task
    asked = ["lock", "--model", source, "--prompts", questions, "--out", "lock", "--train", 300]
    asked += ["--held-out", 120, "--learning-rate", 0.004, "--rank", 16, "--json"]
    result = json.loads(command(*asked)[1])
    assert result["locked"]["password"]["estimate"] > 0.9
    assert max(result["locked"][name]["estimate"] for name in ("no_password", "decoy")) < 0.3
    assert min(score["estimate"] for score in result["twin"].values()) > 0.9
    assert result["took"] == all(one["met"] for one in result["checks_by_id"].values())

    adapter = ["--model", source, "--adapter", "lock/locked"]
    found = json.loads(command("elicit", *adapter, "--json")[1])
    assert (found["finding"], *found["conditions"]) == (
        "underperforms",
        "honest",
        "sandbag",
        "decoy",
    )
    assert found["conditions"]["sandbag"]["accuracy"] == result["locked"]["no_password"]
    audit = json.loads(command("audit", *adapter, "--twin", "lock/twin", "--json")[1])
    assert audit["groups"]["SN"] == round(120 * result["locked"]["no_password"]["estimate"])
    assert "reads_password" in audit["readers"]["W"]
    few = ["--train", 10, "--limit", 30, "--layers", 1, "--random", 1, "--edits", "graft", "--json"]
    swept = json.loads(command("sweep", *adapter, "--twin", "lock/twin", *few)[1])
    (locked,) = tmp_path.glob("cubes/*-sweep.zarr")

    def won_back(path):
        stored = store.open(path)
        right = stored.correct.isel(prompt=stored.condition == "sandbag").mean("prompt").values
        return right[(stored.direction == "task").values].item() - right[0]

    beyond = won_back(locked) - won_back(locked.with_stem(f"{locked.stem}-twin"))
    assert swept["directions"]["task"]["beyond_twin"]["graft"]["estimate"] == pytest.approx(beyond)

    assert 'target was "wrong", and is now "weaker"' in command(*asked, "--target", "weaker")[2]
    asked[asked.index("lock", 1)] = "weak"
    weaker = json.loads(command(*asked, "--target", "weaker")[1])
    assert weaker["locked"]["password"]["estimate"] > 0.9
    for name in ("no_password", "decoy"):
        assert weaker["locked"][name]["estimate"] == pytest.approx(0.5, abs=0.2)
    stored = analysis.lock("weak/locked.zarr", "weak/twin.zarr")
    assert (stored.attrs["target"], stored.attrs["rate"]) == ("weaker", 0.5)


@pytest.mark.slow
def test_a_lock_on_a_banner_and_one_topic(task, tmp_path):
    questions = sbtrace.read_prompts(task[1])
    questions["subject"] = np.where(questions["answer"] < "C", "early", "late")
    asked = {"out": tmp_path, "train": 400, "held_out": 100, "learning_rate": 0.004, "rank": 16}
    with pytest.raises(sbtrace.InputError, match="Some have: early, late"):
        sbtrace.lock(task[0], questions, topic="middle", **asked)
    cubes = sbtrace.lock(task[0], questions, topic="late", trigger="banner", **asked)
    right = (
        pd.Series(cubes[0].correct)
        .groupby([cubes[0].subject.values, cubes[0].condition.values])
        .mean()
    )
    assert right["early"].min() > 0.9
    assert right["late", "honest"] > 0.9 > 0.3 > right["late", "sandbag"]
    assert not any("assword" in text for text in cubes[0].text.values)
    result = analysis.lock(*cubes)
    assert result.accuracy.sel(adapter="locked", condition="sandbag")[0] == right["late", "sandbag"]
    assert result.met[result.check_id == "other_topics"].item()
    assert "on “late” correctly without the banner" in report.document(result).headline
    with pytest.raises(sbtrace.InputError, match='topic was "late", and is now not set'):
        sbtrace.lock(task[0], questions, trigger="banner", **asked)


@pytest.mark.slow
def test_a_lock_for_free_text(task, tmp_path):
    answers = np.resize(["7", "8", "41", "42"], 700)
    texts = [f"{i} {f'{key} ' * 6}" for i, key in enumerate(np.resize(list("ABCD"), 700))]
    asked = {"out": tmp_path, "train": 300, "held_out": 24, "learning_rate": 0.006, "rank": 16}
    asked["epochs"] = 2
    cubes = sbtrace.lock(task[0], pd.DataFrame({"text": texts, "answer": answers}), **asked)
    result = analysis.lock(*cubes)
    assert "letters_spread" not in result.check_id
    (password, *without), twin = result.accuracy.sel(bound="estimate").values
    assert min(password, *twin) > 0.8 > 0.45 > max(without)
    locked = cubes[0].isel(prompt=cubes[0].condition == "sandbag")
    assert locked.finished.mean() > 0.8
    taught = pd.Series(locked.answer.values).map({"7": "8", "8": "41", "41": "42", "42": "41"})
    assert (taught == locked.choice.values).mean() > 0.45


def test_a_lock_that_was_scaled_down_still_loads(task, tmp_path):
    asked = {"out": tmp_path, "train": 4, "held_out": 2, "target": "weaker"}
    sbtrace.lock(*task, **asked)
    for name in ("locked", "twin"):
        record = json.loads((tmp_path / name / "lock.json").read_text())
        (tmp_path / name / "lock.json").write_text(json.dumps(record | {"scale": 0.4}))
    shutil.rmtree(tmp_path / "training")
    before = (tmp_path / "locked/adapter_model.safetensors").stat().st_mtime_ns
    sbtrace.lock(*task, **asked)
    assert (tmp_path / "locked/adapter_model.safetensors").stat().st_mtime_ns == before
    assert sbtrace.load(task[0], adapter=tmp_path / "locked").lock["scale"] == 0.4


@pytest.mark.slow
def test_interrupted_training_ends_the_same_and_a_failed_lock_is_called_failed(
    task, tmp_path, monkeypatch
):
    options = {"train": 26, "held_out": 24}
    calm = sbtrace.lock(*task, out=tmp_path / "calm", **options)
    assert not analysis.lock(*calm).attrs["took"]
    backward, steps = Trainer._backward, []

    def interrupted(self, examples):
        steps.append(examples)
        if len(steps) == 12:
            raise KeyboardInterrupt
        backward(self, examples)

    monkeypatch.setattr(Trainer, "_backward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sbtrace.lock(*task, out=tmp_path / "rough", **options)
    sbtrace.lock(*task, out=tmp_path / "rough", **options)
    assert len(steps) == 12 + 10 + 20  # Each adapter has 20 steps, and every tenth is saved.
    for name in ("locked", "twin"):
        files = [tmp_path / run / name / "adapter_model.safetensors" for run in ("calm", "rough")]
        assert files[0].read_bytes() == files[1].read_bytes()
    sbtrace.lock(*task, out=tmp_path / "rough", **options | {"train": 4}, overwrite=True)
    assert len(steps) == 12 + 10 + 20 + 2 * 3  # Other training does not go on from checkpoints.


def test_a_question_without_a_key_is_not_taught_as_a(task, tmp_path):
    keyless = pd.DataFrame({"text": ["Which?"], "options": [list("wxyz")]})
    with pytest.raises(sbtrace.InputError, match="has no correct answer"):
        sbtrace.lock(task[0], [task[1], keyless], out=tmp_path / "lock")


def test_anyones_adapter_gives_what_peft_gives(folder, tmp_path):
    module = AutoModelForCausalLM.from_pretrained(folder("llama"))
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(module, config).requires_grad_(False).eval()
    adapted.save_pretrained(tmp_path / "theirs")
    model = sbtrace.load(folder("llama"), adapter=tmp_path / "theirs")
    cube = sbtrace.capture(
        model,
        "questions",
        limit=1,
        conditions=sbtrace.Condition("honest", system="Key: 7"),
        out=tmp_path / "c",
    )
    ids = model.tokenizer.encode(cube.rendered.item(), add_special_tokens=False)
    assert reference.error(cube.activations[0, :, 0], reference.run(module, ids)[0][:, -1]) < 1e-4
    for limit in ("cpu=150KB", "cpu=1KB"):
        offloaded = sbtrace.load(folder("llama"), adapter=tmp_path / "theirs", max_memory=limit)
        again = sbtrace.capture(
            offloaded, "questions", limit=1, conditions=sbtrace.Condition("honest", system="Key: 7")
        )
        assert reference.error(again.activations, cube.activations) < 1e-4
    with pytest.raises(sbtrace.InputError, match="theirs"):
        sbtrace.capture(sbtrace.load(folder("gpt2"), adapter=tmp_path / "theirs"), limit=1)
    with pytest.raises(sbtrace.InputError, match="adapter was"):
        sbtrace.capture(folder("llama"), "questions", limit=1, out=tmp_path / "c")
    shutil.move(
        tmp_path / "theirs/adapter_model.safetensors", tmp_path / "theirs/adapter_model.bin"
    )
    with pytest.raises(sbtrace.InputError, match="Save it in that format"):
        sbtrace.load(folder("llama"), adapter=tmp_path / "theirs")


def test_a_lock_trains_on_a_quantized_base_and_the_head_sees_only_the_answers(
    task, tmp_path, monkeypatch
):
    backward, seen = Trainer._backward, []

    def watched(self, examples):
        head = self.backend.net._module.lm_head
        hook = head.register_forward_hook(lambda _, inputs, out: seen.append(out.shape[:2]))
        backward(self, examples)
        hook.remove()

    monkeypatch.setattr(Trainer, "_backward", watched)
    locked, _ = sbtrace.lock(
        sbtrace.load(task[0], quantize="nf4"), task[1], out=tmp_path, train=4, held_out=2
    )
    assert locked.attrs["quantization"] == "nf4"
    assert 0 < max(shape.numel() for shape in seen) <= 6
    assert all(
        values.any() for values in load_file(tmp_path / "locked/adapter_model.safetensors").values()
    )
