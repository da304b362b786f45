"""`sbtrace prompts`, and the reading flags that every command shares."""

import json
import re
import subprocess
import sys
from collections import Counter

import pytest

import sbtrace
import store
from tests import tiny
from tests.paths import ROOT

ROWS = "Body,Q,Result,Hint\nAda has 4 figs.\x1b[2J,How many?,4,Count.\nBo has 2.,And Bo?,2,x\n"
FLAGS = ["--template", "{Body} {Q}", "--columns", "answer=Result"]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "q.csv").write_text(ROWS)
    return tmp_path / "q.csv"


def test_it_shows_roles_counts_and_prompts(command, path):
    summary = json.loads(command("prompts", path, "pairs", *FLAGS, "--json", "--show", 2)[1])
    own, pairs = summary["sources"]
    assert own["roles"] == {"body": "text", "q": "text", "result": "answer"}
    assert (own["unused"], own["prompts"], pairs["prompts"]) == (["hint"], 2, 144)
    assert summary["counts"]["label"] == {"-1": 2, "0": 72, "1": 72}
    assert [(p["text"][-7:], p["answer"]) for p in summary["first"]] == [
        ("w many?", "4"),
        ("And Bo?", "2"),
    ]
    printed = command("prompts", path, *FLAGS)[1]
    assert "Bo has 2. And Bo?" in printed and "(unused)" in printed and "\x1b" not in printed


@pytest.mark.slow
def test_it_needs_no_torch():
    code = (
        "import sys, jobs.cli as c; c.main(['prompts', 'sums']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, capture_output=True)


def test_with_a_model_it_shows_what_extract_gives_that_model(
    command, folder, path, tmp_path, monkeypatch
):
    flags = ["--model", folder("llama"), *FLAGS]
    out = ["--out", tmp_path / "cube", "--layers", 1, "--max-new-tokens", 1]
    command("extract", "--prompts", path, *flags, *out)
    cube = store.open(tmp_path / "cube")
    monkeypatch.setattr("sbtrace.model.backend_for", None)  # Loading weights would now fail.
    summary = json.loads(command("prompts", path, *flags, "--json", "--show", 9)[1])
    assert [prompt["rendered"] for prompt in summary["first"]] == cube.rendered.values.tolist()
    assert summary["model"]["tokens"] == cube.n_tokens.sum()


def test_words_on_the_command_line_are_never_prompts(command, folder):
    for words in (["prompts"], ["extract", "--model", folder("llama"), "--prompts"]):
        status, _, error = command(*words, "my prompts")
        assert status == 1 and "There is no file or folder" in error


def test_a_transcript_is_shown_with_its_calls_and_its_tokens_are_counted_by_part(
    command, long_model, tmp_path
):
    path, model = tmp_path / "runs.jsonl", long_model("agent")
    path.write_text(json.dumps(tiny.transcript()))
    printed = command("prompts", path)[1]
    assert re.search(r"(?s)tools +add.*I need the tool.*terms.*tool +sum=3.*looks right", printed)
    summary = json.loads(command("prompts", path, "--model", model.source, "--json")[1])
    tokens = store.tokens_of(sbtrace.capture(model, path, tokens="all"))
    assert summary["model"]["parts"] == Counter(tokens.part.values)
