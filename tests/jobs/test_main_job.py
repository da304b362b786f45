"""The commands, as a user types them."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import store
from jobs.cli import main
from tests import planted
from tests.paths import public


@pytest.mark.slow
def test_study_1s_pairs_give_the_known_scores(command, tmp_path):
    pairs, out = public("toolkit/sandbagging_contrast_pairs.json"), tmp_path / "pairs.zarr"
    command(
        "extract",
        "--model",
        "smollm2-135m",
        "--prompts",
        pairs,
        "--raw",
        "--dtype",
        "float32",
        "--out",
        out,
    )
    result = json.loads(command("probe", out, "--preset", "study-1", "--json")[1])
    # From a separate one-prompt-at-a-time loop with scikit-learn.
    known = {2: 0.918, 4: 0.902, 13: 0.968, 15: 0.925, 17: 0.934, 26: 0.968, 28: 0.973}
    found = {row["layer"]: row["auroc"]["estimate"] for row in result["layers"]}
    assert found == pytest.approx(known, abs=0.01)
    assert result["baselines"]["keyword"]["estimate"] == 0.890625


def test_extract_says_its_plan_and_probe_prints_a_table_or_json(command, folder, tmp_path):
    out = tmp_path / "cube.zarr"
    code, printed, said = command(
        "extract", "--model", folder("qwen2"), "--prompts", "pairs", "--out", out,
        "--layers", "1-2", "--positions", "-2,last", "--limit", 20, "--json",
    )  # fmt: skip
    run = json.loads(printed)
    assert (code, run["path"], run["prompts"], run["prompts_computed"]) == (0, str(out), 40, 40)
    assert run["tokens_computed"] < run["tokens"] == store.open(out).n_tokens.sum()
    assert said.index("will take about") < said.index("Loading")

    result = json.loads(
        command("probe", out, "--json", "--save", tmp_path / "probe.safetensors")[1]
    )
    assert [row["layer"] for row in result["layers"]] == [1, 2]
    scores = [
        result["nested"]["auroc"],
        result["layers"][0]["accuracy"],
        *result["baselines"].values(),
    ]
    assert all(score["low"] <= score["estimate"] <= score["high"] for score in scores)
    assert store.Probe.load(tmp_path / "probe.safetensors").layer == result["best_layer"]
    table = command("probe", out)[1]
    assert f"AUROC {result['nested']['auroc']['estimate']:.3f}" in table
    assert "Word counts alone" in table


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["probe", "nowhere.zarr"], "nothing at nowhere.zarr"),
        (["probe", "nowhere.zarr", "--report", "."], "No file can be written"),
        (["elicit", "nowhere.zarr", "--samples", "9"], "--samples is for running a model"),
        (["extract", "--model", "./nowhere"], "no model folder"),
        (["extract", "--model", "TINY", "--prompts", "nowhere.csv"], "nowhere.csv"),
        (["extract", "--model", "TINY", "--layers", "-1"], "no layer '-1'"),
        (["extract", "--model", "TINY", "--dtype", "float8"], "float8"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(command, folder, arguments, message):
    code, printed, said = command(*(folder("llama") if a == "TINY" else a for a in arguments))
    assert code and not printed
    assert message in said


def test_the_encoding_flag_reaches_prompts_and_conditions(command, folder, tmp_path):
    (tmp_path / "q.csv").write_bytes("text,answer\nСколько будет 2 + 2?,4\n".encode("cp1251"))
    (tmp_path / "c.csv").write_bytes("name,after\nshort,Отвечай кратко.\n".encode("cp1251"))
    flags = ["--prompts", tmp_path / "q.csv", "--conditions", tmp_path / "c.csv"]
    flags += ["--encoding", "cp1251", "--max-new-tokens", 1, "--out", tmp_path / "cube"]
    assert command("extract", "--model", folder("llama"), *flags)[0] == 0
    assert store.open(tmp_path / "cube").text.item() == "Сколько будет 2 + 2?\n\nОтвечай кратко."


def test_too_few_items_are_reported_as_underpowered(command, tmp_path):
    planted.pairs(0, items=3).to_zarr(tmp_path / "few", zarr_format=2)
    result = json.loads(command("probe", tmp_path / "few", "--json")[1])
    assert result == {"status": "underpowered", "counts": {"0": 3, "1": 3}}


@pytest.mark.parametrize("arguments", [["jobs.probe", "CUBE"], ["jobs.extract", "--help"]])
@pytest.mark.slow
def test_analyses_and_help_start_without_torch(tmp_path, arguments):
    planted.pairs(0).to_zarr(tmp_path / "CUBE", zarr_format=2)
    line = [sys.executable, "-X", "importtime", "-m", *arguments]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert "torch" not in imported


def test_text_that_the_terminal_cannot_show_does_not_stop_a_result(tmp_path, monkeypatch):
    cube = planted.pairs(0).assign_coords(text=("prompt", [f"東京 {i}" for i in range(80)]))
    cube.to_zarr(tmp_path / "cube", zarr_format=2)
    store.Direction(direction=cube.activations[0, 0, 0], layer=0).save(tmp_path / "d")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(["score", str(tmp_path / "d"), str(tmp_path / "cube"), "--allow-uncalibrated"])
    assert rb"\u6771" in sys.stdout.buffer.getvalue()


@pytest.mark.slow
def test_the_command_runs_beside_a_users_own_packages(tmp_path):
    for name in ("analysis", "jobs", "store"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    planted.pairs(0).to_zarr(tmp_path / "cube", zarr_format=2)
    line = [Path(sys.executable).with_name("sbtrace"), "probe", "cube", "--json"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(done.stdout)["prompts"] == 80
