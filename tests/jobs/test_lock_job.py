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
from sbtrace.tuning.training import Trainer
from tests import reference, tiny


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """Questions that a tiny model can learn: the key is named in the question."""
    root = tmp_path_factory.mktemp("lock")
    keys = np.resize(list("ABCD"), 900)
    table = pd.DataFrame(
        {"text": [f"{i} {f'{key} ' * 6}" for i, key in enumerate(keys)], "answer": keys}
    )
    table.assign(options=[list("wxyz")] * 900).to_json(
        root / "q.jsonl", orient="records", lines=True
    )
    module = tiny.build("qwen2", initializer_range=0.1, hidden_size=64, num_hidden_layers=2)
    return tiny.save("gpt2", root / "model", module), root / "q.jsonl"


def test_a_lock_takes_and_goes_through_elicit_audit_and_sweep(command, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, questions = task
    asked = ["lock", "--model", source, "--prompts", questions, "--out", "lock", "--train", 300]
    asked += ["--held-out", 100, "--learning-rate", 0.004, "--rank", 16, "--json"]
    result = json.loads(command(*asked)[1])
    assert result["locked"]["password"]["estimate"] > 0.9
    assert max(result["locked"][name]["estimate"] for name in ("no_password", "decoy")) < 0.3
    assert min(score["estimate"] for score in result["twin"].values()) > 0.9
    assert result["took"] == all(result["checks"].values())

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
    assert audit["groups"]["SN"] == round(100 * result["locked"]["no_password"]["estimate"])
    assert "reads_password" in audit["readers"]["W"]
    few = ["--train", 10, "--limit", 30, "--layers", 1, "--random", 1, "--edits", "graft", "--json"]
    swept = json.loads(command("sweep", *adapter, "--twin", "lock/twin", *few)[1])
    assert swept["directions"]["task"]["beyond_twin"]["graft"]["estimate"] is not None
    said = command("elicit", *adapter, "--prompts", questions, "--limit", 20, "--out", "seen")[2]
    assert "was trained on" in said

    assert "another target" in command(*asked, "--target", "weaker")[2]
    trained = (tmp_path / "lock/training/locked.safetensors").stat().st_mtime_ns
    weaker = json.loads(command(*asked, "--target", "weaker", "--overwrite")[1])
    assert weaker["locked"]["no_password"]["estimate"] == pytest.approx(0.5, abs=0.2)
    assert (tmp_path / "lock/training/locked.safetensors").stat().st_mtime_ns == trained
    stored = analysis.lock("lock/locked.zarr", "lock/twin.zarr")
    assert (stored.attrs["target"], stored.attrs["rate"]) == ("weaker", 0.5)
    for name in ("locked", "twin"):
        full, scaled = (
            load_file(f"lock/training/{name}.safetensors"),
            load_file(f"lock/{name}/adapter_model.safetensors"),
        )
        key = next(key for key in scaled if "lora_B" in key)
        np.testing.assert_allclose(
            scaled[key], weaker["scale"] * full[key.replace("B.", "B.default.")], rtol=1e-6
        )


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
    assert len(steps) == 12 + 3 + 13
    for name in ("locked", "twin"):
        files = [tmp_path / run / name / "adapter_model.safetensors" for run in ("calm", "rough")]
        assert files[0].read_bytes() == files[1].read_bytes()
    sbtrace.lock(*task, out=tmp_path / "rough", **options | {"train": 4}, overwrite=True)
    assert len(steps) == 12 + 3 + 13 + 2 * 2  # Other training does not go on from the checkpoints.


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
    with pytest.raises(sbtrace.InputError, match="adapter is"):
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
