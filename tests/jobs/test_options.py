"""An option is declared once, and the command line, Python and a study all get it from there."""

import inspect
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import analysis
import jobs
import sbtrace
from jobs import cli, sweep
from jobs.output import with_flags
from jobs.study.tasks import Interface
from store.options import option
from tests.paths import ROOT

FUNCTIONS = {
    "extract": sbtrace.capture,
    **{
        name: getattr(sbtrace, name)
        for name in ("elicit", "audit", "sweep", "lock", "unlock", "game")
    },
    **{name: getattr(analysis, name) for name in ("probe", "score", "transfer", "compare")},
}


def test_one_declaration_gives_a_flag_its_help_its_check_and_a_studys_key(monkeypatch, command):
    @dataclass(frozen=True, kw_only=True, eq=False)
    class Wider(sweep.SweepCommand):
        top_k: int = option(3, "Keep this many, unless `think=True`.", least=1)

    monkeypatch.setattr(sweep, "SweepCommand", Wider)
    assert cli.make_app()(["sweep", "--top-k", "5"])[0].top_k == 5
    assert Interface("sweep").command({"top-k": ["5"]}).top_k == 5
    assert "Keep this many, unless --think." in command("sweep", "--help")[1]
    assert "--top-k must be a whole number, at least 1" in command("sweep", "--top-k", 0)[2]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_its_commands_defaults_and_describes_each(name):
    defaults, function = jobs.command_named(name).defaults(), FUNCTIONS[name]
    parameters = inspect.signature(function).parameters
    shared = [key for key, one in parameters.items() if one.default is not one.empty]
    assert shared
    assert {key: parameters[key].default for key in shared if key != "twin_of"} == {
        key: defaults[key] for key in shared if key != "twin_of"
    }
    assert [key for key in parameters if f"{key}: " not in function.__doc__] == []


def test_a_command_is_one_call_from_python(command, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = jobs.call("elicit", model=folder("llama"), limit=4, out="a", report="r.html")
    assert result.equals(sbtrace.elicit(folder("llama"), limit=4))
    assert result.equals(analysis.elicit("a"))
    assert Path("r.html").exists()
    audited = sbtrace.audit(folder("llama"), limit=8, layers=1, shuffles=19)
    assert audited.attrs["verdict"] == "underpowered"
    command("extract", "--model", folder("llama"), "--limit", 2, "--out", "b")
    cube = sbtrace.capture(folder("llama"), limit=2, out="b")
    assert cube.encoding["run"]["prompts_computed"] == 0
    assert "innocent" in cube["set"]


def test_a_message_names_an_option_as_its_reader_types_it(command, folder):
    with pytest.raises(sbtrace.InputError, match=r"`methods=` must name"):
        sbtrace.unlock(folder("llama"), out="never", methods="prayer")
    assert "--try must name" in command("unlock", "--model", folder("llama"), "--try", "prayer")[2]
    said = "Give `edits='a b'`, `compile=False` or `max_new_tokens=`, and not `x=1`."
    assert (
        with_flags(said) == "Give --edits 'a b', --no-compile or --max-new-tokens, and not `x=1`."
    )


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name} {flag}" for name in ("lock", "game") for flag in ("--remote", "--adapter a")),
        *("unlock --skip-long", "unlock --scheduler a", "game --deadline 1"),
    ],
)
def test_a_flag_that_cannot_work_is_not_offered(command, line):
    code, _, said = command(*line.split(), "--model", "m", "--out", "o")
    assert code and "Unknown option" in said


@pytest.mark.parametrize(
    ("hidden", "code"), [("store", "import sbtrace"), ("analysis", "import sbtrace; sbtrace.audit")]
)
def test_a_module_of_the_users_that_hides_a_package_is_named(tmp_path, monkeypatch, hidden, code):
    (tmp_path / f"{hidden}.py").write_text("")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"{hidden}.py hides it. Rename" in done.stderr


def test_a_mistyped_keyword_names_the_function():
    with pytest.raises(TypeError, match=r"capture\(\) got an unexpected keyword argument 'limt'"):
        sbtrace.capture("no model", limt=1)
