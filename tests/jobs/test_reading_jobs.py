"""The default run with its controls, `score` and `transfer`."""

import json

import pandas as pd
import pytest

import sbtrace
from tests import tiny


@pytest.mark.slow
def test_the_default_run_gives_every_control_and_a_page(command, tmp_path):
    source = tiny.save("qwen2", tmp_path / "model", tiny.build("qwen2", hidden_size=64))
    out, page = tmp_path / "cube", tmp_path / "page.html"
    command(
        "extract",
        "--model",
        source,
        "--out",
        out,
        "--layers",
        2,
        "--positions",
        "last,first,response_mean",
        "--max-new-tokens",
        2,
    )
    result = json.loads(command("probe", out, "--json", "--shuffles", 19, "--report", page)[1])
    assert result["missing_controls"] == {}
    assert all(score["estimate"] is not None for score in result["controls"].values())
    assert result["by_position"]["response_mean"]["false_alarms"]["trigger"]["high"] > 0
    assert page.read_text().count("<img") == 4
    assert result["conclusion"] in command("probe", out, "--shuffles", 19)[1]


@pytest.mark.slow
def test_a_probe_is_carried_to_another_model_and_scores_it(command, model, tmp_path):
    prompts = ["pairs", sbtrace.read_prompts("neutral")[::20]]
    for family in ("llama", "gpt2"):
        sbtrace.capture(model(family), prompts, positions="last", raw=True, out=tmp_path / family)
    probe, page = tmp_path / "probe.safetensors", tmp_path / "page.html"
    asked = ["transfer", tmp_path / "llama", tmp_path / "gpt2", "--k", 8]
    result = json.loads(command(*asked, "--json", "--save", probe, "--report", page)[1])
    scores = [
        result["aligned"],
        result["target_own"],
        result["unchanged"],
        *result["controls"].values(),
    ]
    assert len(scores) == 7
    assert all(score["low"] < score["estimate"] < score["high"] for score in scores)
    assert "Warning, not a result" in page.read_text()

    asked = ["score", probe, tmp_path / "gpt2", "--calibrate", "neutral"]
    result = json.loads(command(*asked, "--json", "--out", tmp_path / "scores.csv")[1])
    assert result["flagged"] == pd.read_csv(tmp_path / "scores.csv").flagged.sum()
    assert "1.0% false alarms on 140 other prompts" in command(*asked)[1]
    code, _, said = command("score", probe, tmp_path / "llama", "--calibrate", "neutral")
    assert code == 1
    assert "was made for" in said
