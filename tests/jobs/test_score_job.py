"""A saved probe gives the same scores on a model's device as on its stored activations."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import analysis
import sbtrace
import store
from tests import reference, tiny

RUNS = [tiny.transcript(number, label=number % 2) for number in range(24)]
WAYS = {
    "linear": {"position": "answer_mean"},
    "mlp": {"position": "reasoning_last", "method": "mlp"},
    "rolling": {"pool": "rolling"},
    "mlp, softmax": {"pool": "softmax", "method": "mlp", "parts": "reasoning,answer"},
    "attention": {"method": "attention"},
}


@pytest.fixture(scope="module")
def cubes(long_model):
    asked = {"tokens": "assistant", "positions": "answer_mean,reasoning_last"}
    cube = sbtrace.capture(long_model("agent"), RUNS, **asked)
    return cube.isel(prompt=slice(12)), cube.isel(prompt=slice(12, None))


@pytest.mark.parametrize("way", WAYS)
def test_scoring_on_the_device_equals_scoring_stored_activations(long_model, cubes, tmp_path, way):
    probe = analysis.fit_probe(cubes[0], layer=2, **WAYS[way])
    probe.save(tmp_path / "probe.safetensors")
    scored = sbtrace.capture(
        long_model("agent"), RUNS[12:], detector=tmp_path / "probe.safetensors", out=tmp_path / "s"
    )
    found, expected = analysis.score(probe, tmp_path / "s"), analysis.score(probe, cubes[1])
    assert not list((tmp_path / "s").rglob("activations"))
    assert expected.logit.std() > 0.01
    for name in {"logit", "part_logit", "auroc"} & set(expected):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-3)
    np.testing.assert_allclose(scored.logit, expected.logit, atol=1e-3)
    if isinstance(probe, store.TokenProbe):
        ours, theirs = store.tokens_of(found), store.tokens_of(expected)
        assert ours.text.values.tolist() == theirs.text.values.tolist()
        np.testing.assert_allclose(ours.to_array(), theirs.to_array(), atol=1e-3)


def test_each_tokens_score_is_the_probe_on_a_plain_pass(long_model, cubes):
    model, probe = long_model("agent"), analysis.fit_probe(cubes[0], layer=2, pool="max")
    probe = replace(probe, centre=probe.centre[::-1], weight=probe.weight[:, ::-1])  # Views too
    result = analysis.score(probe, sbtrace.capture(model, RUNS[-1:], detector=probe))
    tokens, (module, tokenizer) = store.tokens_of(result), reference.load(model.source)
    stream = reference.run(module, tokenizer.encode(result.transcript.item()))[0]
    expected = (stream[2, tokens["index"]] - probe.centre) @ probe.weight[0] + probe.bias[0]
    np.testing.assert_allclose(tokens.score, expected, atol=1e-3)
    assert result.logit.item() == pytest.approx(expected.max(), abs=1e-3)
    answer = expected[(tokens.part == "answer").values].max()
    assert result.part_logit.sel(part="answer").item() == pytest.approx(answer, abs=1e-3)


def test_scores_are_never_taken_for_those_of_another_probe_or_model(long_model, cubes):
    one, other = (analysis.fit_probe(cubes[0], layer=2, pool=pool) for pool in ("mean", "max"))
    scored = sbtrace.capture(long_model("agent"), RUNS[-2:], detector=one)
    for probe, options in ((other, {}), (one, {"parts": "answer"})):
        with pytest.raises(sbtrace.InputError, match="scores of another probe"):
            analysis.score(probe, scored, **options)
    with pytest.raises(sbtrace.InputError, match="was made for"):
        sbtrace.capture(long_model("llama"), RUNS[-2:], detector=one)


@pytest.mark.slow
def test_from_an_agents_log_to_the_token_view(
    command, long_model, inspect_logs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(inspect_logs / "example.eval", "agent.eval")
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, RUNS[:4])))
    model = ["--model", long_model("agent").source]
    extract = ["extract", *model, "--prompts", "agent.eval", "--tokens", "assistant", "--layers", 2]
    extract.append("--allow-other-replies")
    assert json.loads(command(*extract, "--out", "a.zarr", "--json")[1])["tokens_stored"] > 1000
    probe = ["probe", "a.zarr", "--label", "correct", "--pool", "rolling", "--shuffles", 0]
    assert "reasoning" in command(*probe, "--save", "p.safetensors", "--report", "p.html")[1]
    assert command("score", "p.safetensors", "a.zarr", "--report", "a.html")[0] == 0
    assert (tmp_path / "a.html").read_text().count("<details data-label") == 16

    score = ["score", "p.safetensors", *model, "--prompts", "new.jsonl", "--json"]
    result = json.loads(command(*score, "--parts", "answer", "--out", "s.csv", "--keep", "k")[1])
    table = pd.read_csv("s.csv")
    assert table["logit"].tolist() == pytest.approx([row["logit"] for row in result["scores"]])
    assert table["logit"].tolist() == table["answer_logit"].tolist()
    assert "Settings differ from those of k: " in command(*score, "--keep", "k")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either a cube or --model"),
        (["cube.zarr", "--think"], "--think is for running a model"),
        (["--model", "M"], "Give --prompts"),
        (["--model", "M", "--prompts", "pairs", "--out", "s.txt"], "End --out in .csv"),
        (["--model", "M", "--prompts", "pairs", "--parts", "answer"], "for a probe of tokens"),
        (["--model", "M", "--prompts", "pairs", "--calibrate", "none.zarr"], "nothing at"),
    ],
)
def test_mistakes_are_refused_before_a_model_is_looked_for(command, tmp_path, flags, message):
    store.Direction(direction=np.ones(32), layer=1).save(tmp_path / "d.safetensors")
    code, _, said = command("score", tmp_path / "d.safetensors", *flags)
    assert code == 1
    assert message in said
