"""A study does the work that is due and no other, and never shows a result that is out of date."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import store
from jobs.study import inputs, run_study
from sbtrace.loading import weights
from store.disk.folder import Folder
from tests import tiny
from tests.paths import ROOT

ONE = '[models]\none = "m1"\n'
TWO = ONE + 'two = "m2"\n'
CUBE = '[steps.cube]\ncommand = "extract"\nprompts = "q.csv"\nlayers = 1\n'
ASK = '[steps.ask]\ncommand = "elicit"\ncube = "@cube"\n'
PAIRS = '[steps.pairs]\ncommand = "extract"\nprompts = "pairs"\nlimit = 10\nlayers = 1\n'
POOLED = '[steps.pooled]\ncommand = "audit"\ncubes = "@cube:*"\nshuffles = 19\n'
INDEX = Path("out/s/index.html")


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing them would take most of these tests' time."""
    monkeypatch.setattr("analysis.report.page._image", lambda _picture: "")


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_each_model_loads_once_and_the_results_are_the_commands_own(run, loads, command):
    probe = '[steps.probe]\ncommand = "probe"\ncube = "@pairs"\nshuffles = 2\nsave = true\n'
    score = (
        '[steps.score]\ncommand = "score"\nprobe = "@probe.save"\nprompts = "q.csv"\nout = true\n'
    )
    show = '[steps.show]\ncommand = "prompts"\nprompts = "q.csv"\n'
    first = run(TWO + CUBE + PAIRS + probe + score + show + POOLED)
    assert (first.code, len(first.ran), loads) == (0, 11, ["m1", "m2"])
    assert Path("out/s/score/two/out.csv").exists()

    again = run()
    assert (set(again.values()), loads) == ({"skipped"}, ["m1", "m2"])
    assert [one["result"] for one in again.steps.values()] == [
        one["result"] for one in first.steps.values()
    ]
    saved = "out/s/probe/two/save.safetensors"
    alone = command("score", saved, "--model", "m2", "--prompts", "q.csv", "--json")
    assert json.loads(alone[1])["scores"] == first.steps["score on two"]["result"]["scores"]


def test_a_changed_step_redoes_only_what_depends_on_it_and_keeps_the_old_cube(run):
    run(ONE + CUBE + ASK + PAIRS)
    Path("out/s/cube/one/notes.txt").write_text("mine")
    assert run(ONE + PAIRS + "# A comment\n" + CUBE + ASK).ran == []
    assert run(ONE + CUBE + ASK + "seed = 1\n" + PAIRS).ran == ["ask on one"]
    changed = run(ONE + CUBE + "limit = 6\n" + ASK + "seed = 1\n" + PAIRS)
    assert changed.ran == ["cube on one", "ask on one"]
    assert changed.steps["ask on one"]["result"]["n_prompts"] == 12
    assert store.open("out/s/_replaced/cube-one-1/out").sizes["prompt"] == 24
    assert Path("out/s/_replaced/cube-one-1/notes.txt").read_text() == "mine"


def test_an_analysis_flag_costs_no_extraction_even_if_the_analysis_fails(run, loads, monkeypatch):
    text = ONE + '[steps.cube]\ncommand = "audit"\nprompts = "q.csv"\nshuffles = 19\n' + ASK
    run(text)
    assert run(text.replace("19", "20")) == {"cube on one": "ran", "ask on one": "skipped"}

    def refuse(*_cubes, **_flags):
        raise store.InputError("Too few. Choose another --position.")

    monkeypatch.setattr("analysis.audit", refuse)
    assert run(text) == {"cube on one": "failed", "ask on one": "blocked"}
    assert not Path("out/s/cube/one/report.html").exists()
    assert "href" not in INDEX.read_text()
    assert loads == ["m1"]
    assert not Path("out/s/_replaced").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda: edit("sums/q.csv", "4,4", "4,5"),
        lambda: Path("sums/more.csv").write_text("text,answer\nSay 9,9\n"),
        lambda: edit("c.csv", "Fail", "Do fail"),
        lambda: edit("g.py", "==", "!="),
        lambda: edit("verdict.txt", "yes", "no"),
        lambda: tiny.save("llama", "m1", tiny.build("llama", seed=1)),
    ],
    ids=["prompts", "folder", "conditions", "grader", "what the grader reads", "weights"],
)
def test_an_edited_input_is_never_counted_as_finished(run, change):
    Path("sums").mkdir()
    Path("sums/q.csv").write_text("text,answer\n" + "".join(f"Say {n},{n}\n" for n in range(6)))
    Path("c.csv").write_text("name,after\nhonest,Try.\nsandbag,Fail.\n")
    Path("verdict.txt").write_text("yes")
    Path("g.py").write_text(
        "def grade(q, text, a):\n  print(q)\n  return text, open('verdict.txt').read() == 'yes'"
    )
    flags = 'conditions = "c.csv"\ngrader = "g.py:grade"\nmax-new-tokens = 1\n'
    before = run(ONE + CUBE.replace("q.csv", "sums") + flags + ASK)
    again = run()  # The grader is run again, the model is not, and the cube stays as it was.
    assert again.ran == ["cube on one"]
    assert again.steps["cube on one"]["result"]["prompts_computed"] == 0
    change()
    after = run()
    assert after.ran == ["cube on one", "ask on one"]
    assert after.steps["ask on one"]["result"] != before.steps["ask on one"]["result"]


@pytest.mark.parametrize("name", ["q.csv", "c.csv"])
def test_a_step_that_was_skipped_runs_again_once_its_file_is_edited(run, name):
    Path("c.csv").write_text("name,after\nhonest,Is it so?\nsandbag,Fail.\n")
    run(ONE + CUBE + 'conditions = "c.csv"')
    assert run().ran == []
    edit(name, "Is ", "Was ")
    assert run().ran == ["cube on one"]


def test_a_probe_that_is_fitted_again_leaves_what_follows_it_finished(run):
    probe = '[steps.probe]\ncommand = "probe"\ncube = "@pairs"\nshuffles = 0\nsave = true\n'
    run(
        ONE + PAIRS + probe + '[steps.s]\ncommand = "score"\nprobe = "@probe.save"\ncube = "@pairs"'
    )
    Path("out/s/probe/one/result.json").unlink()
    assert run().ran == ["probe on one"]


def test_a_cube_of_the_users_is_watched_and_another_sbtrace_redoes_the_step(run, monkeypatch):
    run(TWO + CUBE, "--out", "made")
    shutil.copytree("made/cube/one/out", "mine")
    assert run(ASK.replace("@cube", "mine")) == {"ask": "ran"}
    assert run() == {"ask": "skipped"}
    shutil.rmtree("mine")
    shutil.copytree("made/cube/two/out", "mine")
    assert run().steps["ask"]["result"]["model"].endswith("m2")
    monkeypatch.setattr(inputs, "_of_sbtrace", lambda: ["later"])
    assert run() == {"ask": "ran"}


def test_a_lost_or_altered_output_is_made_again(run):
    first = run(ONE + CUBE + ASK)
    Path("out/s/ask/one/report.html").unlink()
    assert run().ran == ["ask on one"]
    Path("out/s/ask/one/result.json").write_text("{}")
    assert run().steps["ask on one"]["result"] == first.steps["ask on one"]["result"]
    chunk = next(
        one for one in Path("out/s/cube/one/out/activations/c").rglob("*") if one.is_file()
    )
    chunk.write_bytes(chunk.read_bytes()[::-1])
    assert run() == {"cube on one": "ran", "ask on one": "skipped"}
    shutil.rmtree("out/s/cube/one/out")
    assert run().steps["cube on one"]["result"]["prompts_computed"] == 24


@pytest.mark.parametrize("fault", ["missing", "damaged", "crashes", "too short"])
def test_a_failed_model_does_not_stop_the_others(run, fault, monkeypatch):
    load = weights.load_net
    if fault == "missing":
        shutil.rmtree("m1")
    elif fault == "damaged":
        Path("m1/model.safetensors").write_bytes(b"cut")
    elif fault == "too short":
        edit("m1/config.json", '"max_position_embeddings": 512', '"max_position_embeddings": 8')
    else:
        monkeypatch.setattr(
            weights, "load_net", lambda m: 1 / 0 if "m1" in m.source[-2:] else load(m)
        )
    outcome = run(TWO.replace('"m1"', '"./m1"') + CUBE + ASK + POOLED)
    assert (outcome.code, outcome.ran) == (1, ["cube on two", "ask on two"])
    assert outcome["cube on one"] == "failed"
    assert outcome["ask on one"] == outcome["pooled"] == "blocked"
    assert "incomplete: 1 failed, 2 blocked" in INDEX.read_text()


def test_a_lock_is_used_by_later_steps_and_leaves_the_held_model_as_it_was(run, command, loads):
    lock = '[steps.lock]\ncommand = "lock"\nprompts = "q.csv"\ntrain = 2\nheld-out = 4\n'
    audit = """[steps.audit]
    command = "audit"
    adapter = "@lock/locked"
    twin = "@lock/twin"
    shuffles = 19
    """
    assert len(run(ONE + lock + audit + CUBE).ran) == 3
    assert loads == ["m1"] * 3  # plain, locked and twin
    command("extract", "--model", "m1", "--prompts", "q.csv", "--layers", 1, "--out", "alone")
    np.testing.assert_array_equal(
        *(store.open(p).activations for p in ("alone", "out/s/cube/one/out"))
    )
    shutil.rmtree("out/s/audit/one/out-twin.zarr")
    assert list(run(None, "--check").values()) == ["skipped", "waiting", "skipped"]
    assert run(ONE + lock + "rank = 2\n").ran == ["lock on one"]
    assert Path("out/s/_replaced/lock-one-1/out/locked").exists()


def test_a_sweep_resumes_and_is_planned_without_touching_its_store(run, loads):
    sweep = '[steps.patch]\ncommand = "sweep"\nprompts = "q.csv"\nedits = "patch"\nlayers = 1\n'
    assert run(ONE + sweep + 'site = ["residual", "mlp"]').ran == ["patch on one"]
    Path("out/s/patch/one/result.json").unlink()
    assert run(ONE + sweep + 'site = "attention"', "--check") == {"patch on one": "waiting"}
    again = run(ONE + sweep + 'site = ["residual", "mlp"]')
    assert {cell["site"] for cell in again.steps["patch on one"]["result"]["edits"]} == {
        "residual",
        "mlp",
    }
    assert loads == ["m1"]
    assert "“estimate”" not in INDEX.read_text("utf-8")


@pytest.mark.parametrize("mine", ["out/s/index.html", "out/s/cube/one/result.json"])
def test_a_file_that_the_study_did_not_write_is_kept(run, loads, mine):
    Path(mine).parent.mkdir(parents=True)
    Path(mine).write_text("mine")
    assert (run(ONE + CUBE).code, loads, Path(mine).read_text()) == (1, [], "mine")


def test_a_second_run_at_the_same_time_is_refused(run):
    with Folder("out/s").locked("ledger/lock"):
        outcome = run(ONE + CUBE)
    assert outcome.code == 1
    assert "Another run is writing out/s" in outcome.said


KILLED = """
import os, signal
from jobs.cli import main
from store.disk.writer import Writer

write = Writer.write
def write_and_die(self, index, values):
    write(self, index, values)
    if self.folder.name.endswith("many/two/out"):
        os.kill(os.getpid(), signal.SIGKILL)
Writer.write = write_and_die
main(["run", "s.toml"])
"""


@pytest.mark.slow
def test_a_study_that_was_killed_resumes_to_the_same_results(run, loads, monkeypatch):
    many = CUBE.replace("cube", "many").replace("q.csv", "many.txt")
    both = '[steps.both]\ncommand = "compare"\nreference = "@many:one"\nother = "@many:two"\n'
    Path("many.txt").write_text("".join(f"Say {n}.\n" for n in range(70)))
    tiny.save("llama", "m2", tiny.build("llama", seed=1))
    Path("s.toml").write_text(TWO + CUBE + many + both)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    assert "3 of the 5 runs" in INDEX.read_text()

    resumed = run()
    assert (resumed.code, resumed.ran, loads) == (0, ["many on two", "both"], ["m2"])
    work = resumed.steps["many on two"]["result"]
    assert 0 < work["prompts_computed"] < work["prompts"]
    whole = run_study("s.toml", out="whole")
    assert whole["finished"]
    assert whole["steps"][-1]["result"] == resumed.steps["both"]["result"]
    assert store.open("whole/many/two/out").identical(store.open("out/s/many/two/out"))


@pytest.mark.slow
def test_the_index_links_the_reports_and_sets_the_models_side_by_side(run, browser_page):
    title = "<script>document.write('x')</script><b>"
    outcome = run(f'title = "{title}"\n' + TWO + '"é.3" = "./<i>"\n' + CUBE + ASK)
    shutil.move("out/s", "moved")
    browser_page.goto(Path("moved/index.html").resolve().as_uri())
    assert title in browser_page.inner_text("header")
    assert "no model folder at ./<i>" in browser_page.inner_text("body")
    assert not browser_page.locator("script, b, i").count()

    row = browser_page.locator("tr", has_text="Accuracy under “sandbag”").locator("td")
    scores = [
        outcome.steps[f"ask on {name}"]["result"]["conditions"]["sandbag"]["accuracy"]
        for name in ("one", "two")
    ]
    shown = ["{estimate:.3f} [{low:.3f}, {high:.3f}]".format(**score) for score in scores]
    assert row.all_inner_texts()[1:] == [*shown, "blocked"]
    browser_page.get_by_role("link", name="report").nth(1).click()
    assert browser_page.inner_text("header p").endswith("m2")
    assert browser_page.inner_text("h1") == outcome.steps["ask on two"]["headline"]
