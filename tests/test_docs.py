"""The docs' Python runs, and their commands parse."""

import re
import shlex

import pytest

from jobs import cli
from sbtrace.loading import checkpoint
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(checkpoint.SHORT_NAMES, "smollm2-135m", str(folder("llama")))
    for table in blocks(page, "csv"):
        (tmp_path / "pairs.csv").write_text(table)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert "sbtrace" in names


def test_every_command_in_the_docs_has_real_flags():
    texts = [text for page in PAGES for text in blocks(page, "sh", "text")]
    lines = [line for text in texts for line in text.replace("\\\n", " ").splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("sbtrace ")
    ]
    app = cli.make_app()
    assert {app.parse_args(words, exit_on_error=False)[0].__name__ for words in commands} == set(
        cli.COMMANDS
    )
