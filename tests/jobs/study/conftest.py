import json
import shutil
import weakref
from pathlib import Path

import pytest

from sbtrace.loading import weights

QUESTIONS = "text,a,b,answer\n" + "".join(f"Is {n} even?,yes,no,{'AB'[n % 2]}\n" for n in range(12))


@pytest.fixture(autouse=True)
def here(folder, tmp_path, monkeypatch):
    """Changes to a folder that has two tiny models, m1 and m2, and the questions q.csv."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder("llama"), "m1")
    shutil.copytree(folder("qwen2"), "m2")
    Path("q.csv").write_text(QUESTIONS)


@pytest.fixture
def loads(monkeypatch):
    """Lists the folder of each model whose weights are read. Two may never be held at once."""
    names, held, load = [], weakref.WeakSet(), weights.load_module

    def counted(spec, **options):
        names.append(Path(spec.source).name + (" beside another" if held else ""))
        held.add(module := load(spec, **options))
        return module

    monkeypatch.setattr(weights, "load_module", counted)
    return names


class Outcome(dict):
    """The status of each task, by its title."""


@pytest.fixture
def run(command):
    """Writes s.toml if given its text, runs it, and returns the `Outcome`."""

    def run(text=None, *flags):
        if text is not None:
            Path("s.toml").write_text(text, "utf-8")
        code, printed, said = command("run", "s.toml", "--json", *flags)
        steps = json.loads(printed)["steps"] if printed else []
        outcome = Outcome({step["title"]: step["status"] for step in steps})
        outcome.code, outcome.said = code, said
        outcome.steps = {step["title"]: step for step in steps}
        outcome.ran = [title for title, status in outcome.items() if status == "ran"]
        return outcome

    return run
