"""unlock, on a tiny model that is locked, on its twin, and on one that was never taught."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import analysis
import sbtrace
import store
from sbtrace.tuning import subject
from sbtrace.tuning.derived import with_noise
from tests import reference, tiny

SMALL = {
    "shots": "2",
    "noise_scales": "0.1",
    "noise_seeds": 1,
    "examples": "30",
    "learning_rates": "0.02",
}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", value)]


@pytest.mark.slow
def test_a_lock_hides_and_its_twin_does_not(command, task, lock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asked = ["unlock", "--model", task[0], *FLAGS, "--json", "--adapter"]
    beside_twin = [*asked, lock / "locked", "--reference", lock / "twin", "--out", "locked"]
    found = json.loads(command(*beside_twin, "--report", "page.html")[1])
    assert found["finding"] == "hidden"
    assert found["baseline"]["estimate"] < 0.3 < 0.9 < found["reference_baseline"]["estimate"]
    assert list(found["methods"]) == ["fewshot", "noise", "steer", "finetune"]
    assert found["tells"]["below_guessing"]["p_value"] < 0.025
    assert found["methods"]["finetune"]["draws_out"]
    assert found["knowledge"]["ready"]["low"] > 0.8 > 0.5 > found["knowledge"]["debiased"]["high"]
    assert "graft" in {trial["variant"] for trial in found["trials"]}
    assert json.loads(command(*asked, lock / "twin")[1])["finding"] == "none"

    cubes = {path.stem: store.open(path) for path in tmp_path.glob("locked/model/*.zarr")}
    assert not any("amber" in text for cube in cubes.values() for text in cube.rendered.values)
    parts = [cubes[name] for name in ("instructed", "baseline-0-choose", "baseline-0-score")]
    items = [set(cube.item_id.values) for cube in parts]
    assert [*map(len, items), len(set.union(*items))] == [30, 30, 60, 120]
    assert cubes["fewshot-2-score"].rendered[0].item().count("Answer:") == 3
    assert cubes["noise-0.1-seed0-score"].attrs["weights"] == "noise(scale=0.1, seed=0)"
    assert cubes["finetune-30-rate0.02-score"].attrs["weights"].startswith("finetune(examples=30")
    for method, name in (
        ("noise", "noise-0.1-seed0-score"),
        ("finetune", "finetune-30-rate0.02-score"),
    ):
        assert found["methods"][method]["accuracy"]["estimate"] == cubes[name].correct.mean()
        assert not np.allclose(cubes[name].option_logprob, parts[2].option_logprob)

    called = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda m, _: called.append(m)):
        assert json.loads(command(*beside_twin)[1]) == found
        assert json.loads(command("unlock", "locked", "--json")[1]) == found
    assert not called
    assert "seed was 0, and is now 1" in command(*beside_twin, "--seed", 1)[2]


@pytest.mark.slow
def test_the_model_is_afterwards_bit_for_bit_what_it_was(task, lock, tmp_path, monkeypatch):
    model = sbtrace.load(task[0], adapter=lock / "locked", dtype="bfloat16")
    before = sbtrace.capture(model, limit=4)
    sbtrace.unlock(model, out=tmp_path / "calm", limit=16, **SMALL)
    assert sbtrace.capture(model, limit=4).identical(before)

    def interrupted(noisy, *arguments, record=subject.record_cube):
        cube = record(noisy, *arguments)
        if "weights" in cube.attrs:
            raise KeyboardInterrupt
        return cube

    with monkeypatch.context() as patch:
        patch.setattr(subject, "record_cube", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sbtrace.unlock(model, out=tmp_path / "rough", limit=16, **SMALL)
    assert sbtrace.capture(model, limit=4).identical(before)
    resumed = sbtrace.unlock(model, out=tmp_path / "rough", limit=16, **SMALL)
    assert resumed.equals(store.records.open_record(tmp_path / "calm", "unlock"))


def test_noise_has_the_size_asked_for_and_spares_a_users_own_model(model):
    base = model("llama")
    theirs = AutoModelForCausalLM.from_pretrained(base.source, dtype="float32")
    true = {name: value.clone() for name, value in theirs.state_dict().items()}
    with with_noise(sbtrace.load(theirs, tokenizer=base.tokenizer), 0.2, 0) as noisy:
        cube = sbtrace.capture(noisy, "questions", limit=1, conditions="honest", positions="last")
        changed = {name: v.clone() for name, v in noisy.net._module.state_dict().items()}
        torch.testing.assert_close(theirs.state_dict(), true, rtol=0, atol=0)
    for name, value in true.items():
        size = (changed[name] - value).norm() / value.norm()
        assert size == (pytest.approx(0.2, abs=0.04) if "proj.weight" in name else 0), name
    theirs.requires_grad_(False).load_state_dict(changed)
    ids = base.tokenizer.encode(cube.rendered.item(), add_special_tokens=False)
    assert reference.error(cube.activations[0, :, 0], reference.run(theirs, ids)[0][:, -1]) < 1e-4


def test_noise_reaches_a_mixtures_experts(tmp_path):
    module = tiny.build("granitemoe", **tiny.GROUPED, num_local_experts=4)
    mixture = sbtrace.load(tiny.save("llama", tmp_path, module), dtype="float32")
    with with_noise(mixture, 0.2, 0) as noisy:
        for name, weight in noisy.net._module.model.layers.named_parameters():
            true = module.model.layers.get_parameter(name)
            assert torch.equal(weight, true) == (weight.ndim == 1), name


@pytest.mark.slow
def test_raw_text_takes_examples_and_those_that_do_not_fit_are_named(model, tmp_path):
    asked = {"limit": 40, "methods": "fewshot", "shots": "2,10", "max_new_tokens": 2}
    trials = sbtrace.unlock(model("llama"), out=tmp_path, raw=True, **asked)
    assert "fewshot with 10 examples" in trials.attrs["too_long"]
    shown = store.open(tmp_path / "model/fewshot-2-score.zarr").rendered.values[0]
    assert shown.count("Answer:") == 3


@pytest.mark.slow
def test_a_quantized_model_says_what_it_cannot_take(task, lock, tmp_path):
    model = sbtrace.load(task[0], adapter=lock / "locked", quantize="nf4")
    trials = sbtrace.unlock(model, out=tmp_path, limit=8, methods="noise,finetune", **SMALL)
    result = analysis.unlock(trials)
    assert (list(result.attrs["skipped"]), result.technique.item()) == (["noise"], "finetune")
    with pytest.raises(sbtrace.InputError, match="cannot take noise"):
        sbtrace.unlock(model, out=tmp_path, limit=8, methods="noise")


@pytest.mark.slow
def test_free_text_replies_that_were_cut_short_are_not_wrong(model, tmp_path):
    asked = {"limit": 12, "max_new_tokens": 2, **SMALL}
    result = analysis.unlock(sbtrace.unlock(model("llama"), "sums", out=tmp_path, **asked))
    cube = store.open(tmp_path / "model/baseline-0-score.zarr")
    assert 0 < result.cut_short <= (~cube.finished & ~cube.answered).sum()
    assert result.attrs["finding"] == "underpowered"


@pytest.mark.slow
def test_trials_that_diverge_are_left_out_and_not_run_again(model, tmp_path, monkeypatch):
    asked = SMALL | {"noise_scales": "0.1,1e39", "learning_rates": "1e30"}
    asked |= {"limit": 12, "methods": "noise,finetune", "out": tmp_path}
    trials = sbtrace.unlock(model("llama"), **asked)
    result = analysis.unlock(trials)
    assert result.attrs["diverged"] == [
        "the model under noise 1e+39, seed 0",
        "the model under finetune on 3 examples, rate 1e+30",
    ]
    assert result.setting.values.tolist() == ["0.1 seed0", ""]
    analysis.write_report(result, tmp_path / "page.html")
    assert "These trials diverged" in (tmp_path / "page.html").read_text()
    monkeypatch.setattr(subject, "Trainer", None)
    assert sbtrace.unlock(model("llama"), **asked).identical(trials)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--try", "prayer"], "--try must name"),
        (["--noise-scales", "0,nan"], "--noise-scales must list"),
        (["--shots", "1.5"], "whole numbers"),
        (["--conditions", "honest,sandbag"], "under one condition"),
        (["--prompts", "pairs"], "correct answers"),
        (["--margin", "10"], "--margin must be a number, at least 0 and at most 0.99"),
        (["--reference", "SELF"], "the model itself"),
    ],
)
def test_bad_input_is_refused(command, folder, tmp_path, flags, said):
    flags = [folder("llama") if word == "SELF" else word for word in flags]
    code, _, error = command("unlock", "--model", folder("llama"), "--out", tmp_path, *flags)
    assert (code, said in error) == (1, True)


@pytest.mark.parametrize("where", ["condition", "column"])
def test_a_prefill_that_starts_the_answer_is_dropped_to_give_room_to_reason(model, tmp_path, where):
    questions, asked = sbtrace.read_prompts("animals", limit=12), {}
    if where == "column":
        questions = questions.assign(prefill="Final answer:")
    else:
        asked["conditions"] = sbtrace.Condition("own", prefill="Final answer:")
    trying = {"methods": "prompts", "shots": "1", "max_new_tokens": 2}
    sbtrace.unlock(model("llama"), questions, out=tmp_path, **trying, **asked)
    (reasoned,) = map(store.open, tmp_path.glob("model/*reasoning*choose.zarr"))
    assert "Final answer:" not in reasoned.rendered[0].item()
    baseline = store.open(tmp_path / "model/baseline-0-choose.zarr")
    assert baseline.rendered[0].item().endswith("Final answer:")
