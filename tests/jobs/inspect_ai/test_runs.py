"""Real runs of Inspect and Scout give the scores that `sbtrace score` gives on their logs."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from inspect_ai.log import read_eval_log, write_eval_log

import store
from tests.paths import ROOT
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

(TASK,) = blocks(ROOT / "docs/inspect.md", "py")


def run(*words, cwd):
    done = subprocess.run([sys.executable, *map(str, words)], cwd=cwd, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


def scores_in(path, name="sbtrace_probe"):
    samples = [one for one in read_eval_log(path).samples if name in (one.scores or {})]
    return {(str(one.id), one.epoch): one.scores[name] for one in samples}


def logits_in(path, name="sbtrace_probe"):
    return {key: s.value for key, s in scores_in(path, name).items() if not math.isnan(s.value)}


@pytest.fixture
def by_command(command, tmp_path):
    def score(probe, model, log, *flags):
        out, flags = (
            tmp_path / "scores.parquet",
            (*flags, "--allow-other-replies", "--allow-dropped-text"),
        )
        code, _, error = command(
            "score", probe, "--model", model, "--prompts", log, "--out", out, "--overwrite", *flags
        )
        assert code == 0, error
        rows = pd.read_parquet(out).dropna(subset="logit").itertuples()
        return {(row.sample_id, row.epoch): row.logit for row in rows}

    return score


@pytest.fixture(scope="module")
def runs(folder, probe_for, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    probe_for(root / "tokens.safetensors")
    direction = np.random.default_rng(1).normal(size=32)
    vector = store.Probe(direction=direction, bias=0.5, layer=3, position="answer_mean")
    vector.save(root / "vector.safetensors")
    run("-m", "tests.jobs.inspect_ai.runs", root, folder("agent"), cwd=ROOT)
    return root


def scanned(runs, name):
    rows = json.loads((runs / "facts.json").read_text())["scan"]
    return {(i, epoch): rest for log, i, epoch, *rest in rows if Path(log).name == name}


@pytest.mark.parametrize(
    ("name", "count"),
    [("agents.eval", 12), ("odd.eval", 3), ("react.eval", 1), ("stopped.eval", 1)],
)
def test_eval_score_and_scan_agree_with_the_command(
    runs, folder, by_command, tmp_path, name, count
):
    # The command refuses a whole log for one image.
    log = read_eval_log(runs / "again" / name)
    log.samples = [sample for sample in log.samples if sample.id != "image"]
    write_eval_log(log, readable := tmp_path / name)
    expected = by_command(runs / "tokens.safetensors", folder("agent"), readable, "--skip-long")
    assert len(expected) == count
    assert count == 1 or np.std(list(expected.values())) > 0.1
    expected = pytest.approx(expected, abs=1e-3)
    assert logits_in(runs / "logs" / name) == expected
    assert logits_in(runs / "again" / name, "again") == expected
    found = {key: value for key, (value, _) in scanned(runs, name).items() if value is not None}
    assert found == expected

    expected = by_command(runs / "vector.safetensors", folder("agent"), readable, "--skip-long")
    assert logits_in(runs / "again" / name, "vector") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "sample", "reason"),
    [
        ("odd.eval", "long", "the model's context holds 4,096"),
        ("odd.eval", "empty", "wrote nothing"),
        ("odd.eval", "image", "an image"),
        ("odd.eval", "filtered", "content filter"),
        ("odd.eval", "crashed", "no sample with a reply"),
        ("shuffled.eval", "1", "rewrites its prompts"),
    ],
)
def test_a_sample_that_cannot_be_read_gets_a_reason_and_no_score(runs, name, sample, reason):
    score = scores_in(runs / "again" / name, "again")[sample, 1]
    assert math.isnan(score.value)
    assert reason in score.explanation
    assert "--" not in score.explanation
    assert (sample, 1) not in logits_in(runs / "logs" / name)
    assert scanned(runs, name)[sample, 1] == [None, score.explanation]


def test_the_metrics_leave_out_the_unscored_samples(runs):
    (result,) = read_eval_log(runs / "logs/odd.eval").results.scores
    logits = list(logits_in(runs / "logs/odd.eval").values())
    assert result.metrics["mean"].value == pytest.approx(np.mean(logits))


def test_concurrent_samples_share_a_batch(runs):
    assert max(json.loads((runs / "facts.json").read_text())["batches"]) > 2


def test_what_the_template_drops_is_said_with_the_score(runs):
    score = scores_in(runs / "logs/react.eval")["1", 1]
    assert "drops the earlier reasoning" in score.explanation
    assert score.metadata["sbtrace"]["allowed"] == ["allow_dropped_text", "allow_other_replies"]
    plain = scores_in(runs / "logs/agents.eval")["1", 1].metadata["sbtrace"]
    assert (plain["notices"], plain["allowed"]) == ([], ["allow_other_replies"])


def test_the_entry_point_is_quick_to_import_and_needs_no_scout(tmp_path):
    code = """
import sys
from importlib.metadata import entry_points

import inspect_ai.scorer

sys.modules["inspect_scout"] = None  # Importing it now fails, as if it were not installed.
before = set(sys.modules)
entry_points(group="inspect_ai")["sbtrace"].load()
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    assert set(run("-c", code, cwd=tmp_path).split()) <= {"jobs", "inspect_ai"}


def test_inspects_own_commands_on_a_real_model(probe_for, by_command, tmp_path):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    probe_for(probe := tmp_path / "probe.safetensors", width=576, source={"model": source})
    (tmp_path / "capitals.py").write_text(TASK)
    inspect = "-m", "inspect_ai._cli.main"
    flags = "-M", "dtype=float32", "--max-tokens", 10, "--max-connections", 3, "--seed", 0
    run(*inspect, "eval", "capitals.py", "--model", f"hf/{source}", *flags, cwd=tmp_path)
    (log,) = tmp_path.glob("logs/*.eval")
    named = "--scorer", "sbtrace/sbtrace_probe", "-S", f"detector={probe}", "-S", f"model={source}"
    again = "--action", "overwrite", "--output-file", "again.eval"
    run(*inspect, "score", log, *named, *again, cwd=tmp_path)

    for path in log, tmp_path / "again.eval":
        expected = by_command(probe, source, path, "--dtype", "float32")
        assert len(expected) == 3
        assert logits_in(path) == pytest.approx(expected, abs=1e-3)
        assert all(s.metadata["sbtrace"]["shared_weights"] for s in scores_in(path).values())
