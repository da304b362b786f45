"""No command loses a file of the user's, and none leaves a result that is out of date."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import analysis
import jobs
import sbtrace
import store
from store.disk.folder import Folder
from store.disk.ledger import LOCK
from store.saved import read_safetensors
from tests import planted
from tests.paths import ROOT

QUESTIONS = "text,a,b,answer\n" + "".join(f"Is {n} even?,yes,no,{'AB'[n % 2]}\n" for n in range(24))
STUDY = '[models]\nm = "m"\n[steps.cube]\ncommand = "extract"\nprompts = "q.csv"\n'
ON_M = "--model m --prompts q.csv"
# Every command that has a folder, up to the flag that names it.
RUNS = {
    "extract": f"extract {ON_M} --layers 1 --out",
    "elicit": f"elicit {ON_M} --conditions honest,sandbag --out",
    "audit": f"audit {ON_M} --layers 1 --shuffles 19 --out",
    "sweep": f"sweep {ON_M} --limit 4 --layers 1 --random 0 --edits add --max-new-tokens 1 --out",
    "score": f"score probe.safetensors {ON_M} --keep",
    "lock": f"lock {ON_M} --train 2 --held-out 2 --out",
    "unlock": f"unlock {ON_M} --try noise --noise-scales 0.1 --noise-seeds 1 "
    "--max-new-tokens 1 --out",
    "check": f"check {ON_M} --try prompts --max-new-tokens 1 --out",
    "game": f"game {ON_M} --players 2 --held-out 8 --teaching 1 --steps 1 --try fewshot --out",
    "run": "run study.toml --out",
}
# Every flag that names a single file.
SINGLE = [
    "probe p.zarr --shuffles 0 --save",
    "probe p.zarr --shuffles 0 --report",
    "score probe.safetensors p.zarr --out",
    "score probe.safetensors p.zarr --report",
    "transfer p.zarr p.zarr --k 2 --save",
    "transfer p.zarr p.zarr --k 2 --save-alignment",
    "transfer p.zarr p.zarr --k 2 --report",
    "compare p.zarr p.zarr --report",
    "sweep sweep.zarr --save",
    f"{RUNS['audit']} new --overwrite --save",
    *(f"{RUNS[name]} new --overwrite --report" for name in RUNS if name not in ("extract", "run")),
]
MINE = [
    *("training/locked_final.safetensors", "training/locked.safetensors", "training/settings.json"),
    *("lock.json", "game.json", "unlock.json", "zarr.json", "index.html", "model/notes.txt"),
]


@pytest.fixture(scope="module")
def made(model, tmp_path_factory):
    here = tmp_path_factory.mktemp("made")
    shutil.unpack_archive(ROOT / "tests/stored/1/stores.zip", here)
    shutil.copytree(model("llama").source, here / "m")
    prompts = [sbtrace.read_prompts("pairs", limit=8), sbtrace.read_prompts("neutral")[:12]]
    cube = sbtrace.capture(here / "m", prompts, layers=2, positions="last", out=here / "p.zarr")
    probe = analysis.fit_probe(cube, layer=2)
    store.Probe(direction=probe.direction, bias=0.0, layer=2, position="last").save(
        here / "probe.safetensors"
    )
    (here / "q.csv").write_text(QUESTIONS)
    (here / "study.toml").write_text(STUDY)
    for name in MINE:
        (here / "proj" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "proj" / name).write_text('{"mine": 1}')
    return here


@pytest.fixture
def files(made, tmp_path, monkeypatch):
    """Changes to a copy of that folder, and returns a function that reads all that is in it."""
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "copy"))
    monkeypatch.setattr("analysis.report.page._image", lambda _picture: "")  # Drawing is slow.
    return lambda: {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_these_tests_know_every_folder_and_file_that_a_command_writes():
    commands = {name: jobs.command_named(name) for name in jobs.COMMANDS}
    assert {name for name, one in commands.items() if one.folder_option} | {"run"} == set(RUNS)
    written = {
        (name, f"--{keyword.replace('_', '-')}")
        for name, one in commands.items()
        for keyword, option in one.declared().items()
        if option.writes
    }
    assert written == {(line.split()[0], line.split()[-1]) for line in SINGLE}


@pytest.mark.parametrize(
    "line",
    [
        *(f"{line} proj" for line in RUNS.values()),
        *(f"{line} proj --overwrite" for name, line in RUNS.items() if name != "run"),
        *(f"{line} q.csv" for line in RUNS.values()),
        *(f"{line} proj/index.html" for line in SINGLE),
    ],
)
def test_a_folder_of_the_users_own_files_is_left_byte_for_byte(command, files, line):
    before = files()
    code, _, said = command(*line.split())
    assert (code, files()) == (1, before)
    assert "sbtrace did not write" in said or "as sbtrace wrote it" in said
    assert "Loading it" not in said


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n == "game" else n for n in list(RUNS)[:-1]]
)
def test_starting_again_removes_only_what_the_run_wrote(command, files, name):
    line = [*RUNS[name].split(), "out"]
    Path("out").mkdir()
    Path("out/.DS_Store").write_text("mine")
    assert command(*line)[0] == 0
    mine = ["notes.txt", "training/locked_final.safetensors", "model/finetune-mine.safetensors"]
    for path in (Path("out", one) for one in mine):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    shutil.copytree("p.zarr", "out/model/mine.zarr")
    before = files()
    code, _, said = command(*line, "--dtype", "bfloat16")
    assert (code, files()) == (1, before)
    assert 'dtype was "float32", and is now "bfloat16"' in said
    assert command(*line, "--dtype", "bfloat16", "--overwrite")[0] == 0
    assert {Path("out", one).read_text() for one in [*mine, ".DS_Store"]} == {"mine"}
    assert store.open("out/model/mine.zarr").identical(store.open("p.zarr"))


def test_a_run_of_another_kind_is_never_replaced(command, files):
    before = files()
    for line in (
        f"{RUNS['sweep']} p.zarr",
        f"{RUNS['extract']} sweep.zarr",
        f"{RUNS['lock']} p.zarr",
    ):
        code, _, said = command(*line.split(), "--overwrite")
        assert (code, files()) == (1, before)
        assert "another kind of run" in said


@pytest.mark.slow
def test_a_file_that_appears_under_a_name_that_a_run_needs_is_kept(command, files):
    line = [*RUNS["unlock"].split(), "out"]
    command(*line)
    Path("out/model/fewshot-2-choose.zarr").write_text("mine")
    assert (
        "needs its name" in command(*" ".join(line).replace("try noise", "try fewshot").split())[2]
    )
    assert Path("out/model/fewshot-2-choose.zarr").read_text() == "mine"


@pytest.mark.parametrize("name", ["s.csv", "s.parquet"])
def test_a_table_is_replaced_until_the_user_changes_it(command, files, name):
    line = ["score", "probe.safetensors", "p.zarr", "--out", name]
    assert command(*line)[0] == command(*line)[0] == 0
    if name == "s.csv":
        Path(name).write_bytes(Path(name).read_bytes().replace(b'"logit"', b'"logit","notes"'))
    else:
        pd.read_parquet(name).assign(notes="checked").to_parquet(name)
    before = files()
    code, _, said = command(*line)
    assert (code, files()) == (1, before)
    assert "Move that file away" in said


def test_a_report_is_replaced_until_the_user_changes_it(command, files):
    line = ["compare", "p.zarr", "p.zarr", "--report", "r.html"]
    assert command(*line)[0] == command(*line)[0] == 0
    Path("r.html").write_bytes(Path("r.html").read_bytes() + b"<p>My remarks</p>")
    before = files()
    assert (command(*line)[0], files()) == (1, before)


@pytest.mark.parametrize("change", ["a tensor", "a note", "only the kind"])
def test_a_probe_is_replaced_until_the_user_changes_it(command, files, change):
    line = ["probe", "p.zarr", "--shuffles", 0, "--save", "probe.safetensors"]
    assert command(*line)[0] == 0
    header, arrays = read_safetensors(line[-1])
    arrays |= {"threshold": np.ones(1, "float32")} if change == "a tensor" else {}
    header |= {"note": "mine"} if change == "a note" else {}
    save_file(arrays, line[-1], {"kind": "probe"} if change == "only the kind" else header)
    before = Path(line[-1]).read_bytes()
    assert (command(*line)[0], Path(line[-1]).read_bytes()) == (1, before)


def test_a_replaced_file_keeps_its_mode_and_a_link_stays_a_link(command, files):
    line = ["score", "probe.safetensors", "p.zarr", "--out"]
    command(*line, "s.csv")
    Path("s.csv").chmod(0o600)
    Path("link.csv").symlink_to("s.csv")
    before = Path("s.csv").read_bytes()
    assert command(*line, "link.csv", "--calibrate", "neutral", "--false-alarm-rate", 0.2)[0] == 0
    assert Path("link.csv").is_symlink()
    assert Path("s.csv").read_bytes() != before
    assert stat.S_IMODE(Path("s.csv").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "line",
    [
        "elicit --model m --prompts q.csv --report q.csv",
        "elicit --model m --prompts honest=q.csv#none --report ./m/../q.csv",
        "elicit --model m --prompts link.csv --report q.csv",
        "audit --model m --conditions honest,q.csv --report q.csv",
        "sweep --model m --direction task direction.safetensors --save direction.safetensors",
        "audit cube.zarr --detector probe.safetensors --report probe.safetensors",
        "lock --model m --out lock --prompts lock/twin/questions.jsonl",
        "lock --model m --out lock --prompts honest=lock/twin/questions.jsonl",
    ],
)
def test_an_input_is_never_replaced(command, files, line):
    Path("link.csv").symlink_to("q.csv")
    shutil.copy(ROOT / "tests/stored/1/direction.safetensors", ".")
    Path("lock/twin").mkdir(parents=True)
    Path("lock/twin/questions.jsonl").write_text('{"text": "Why?"}')
    before = files()
    code, _, said = command(*line.split())
    assert (code, files()) == (1, before)
    assert "an input of this run" in said


@pytest.mark.parametrize(
    "line",
    [
        "lock --model m --out lock --prompts . --report q.csv",
        "sweep --model m --save m/model.safetensors --overwrite",
        "transfer p.zarr p.zarr --k 2 --save-alignment probe.safetensors",
        "probe p.zarr --save new/../m/model.safetensors",
        "probe p.zarr --report p.zarr/zarr.json",
        "probe file://p.zarr --report p.zarr/zarr.json",
        "probe p.zarr --report new/../p.zarr/zarr.json",
    ],
)
def test_a_file_of_another_kind_is_never_replaced(command, files, line):
    before = files()
    code, _, said = command(*line.split())
    assert (code, files()) == (1, before)
    assert "as sbtrace wrote it" in said
    assert "--overwrite" not in said


@pytest.mark.parametrize(
    "flags", ["--out o.zarr --report o.zarr/zarr.json", "--report cubes/m-elicit.zarr/zarr.json"]
)
def test_a_report_cannot_take_a_name_in_a_store_that_is_yet_to_be_made(command, files, flags):
    before = files()
    code, _, said = command("elicit", "--model", "m", *flags.split(), "--overwrite")
    assert (code, files()) == (1, before)
    assert "may need that name" in said


def test_a_report_may_lie_in_its_runs_folder(command, files):
    line = [*RUNS["elicit"].split(), "o", "--report", "o/report.html"]
    assert command(*line)[0] == command(*line, "--overwrite")[0] == 0
    assert store.open("o").sizes["prompt"] == 48


def test_two_outputs_cannot_share_a_name(command, files):
    assert "both name" in command("probe", "p.zarr", "--save", "x", "--report", "./x")[2]
    assert "both name" in command(*RUNS["elicit"].split(), "x", "--report", "x")[2]
    assert not Path("x").exists()


def test_python_calls_have_the_same_guard(files):
    before, probe = files(), store.Probe.load("probe.safetensors")
    with pytest.raises(store.InputError, match="will not be replaced"):
        probe.save("m/model.safetensors")
    with pytest.raises(store.InputError, match="will not be replaced"):
        analysis.write_report(analysis.elicit("cube.zarr"), "q.csv")
    with pytest.raises(store.InputError, match="will not be replaced"):
        analysis.probe(store.open("p.zarr"), save="p.zarr/zarr.json")
    with pytest.raises(store.InputError, match="sbtrace did not write"):
        sbtrace.lock("m", "q.csv", out="proj", overwrite=True)
    assert files() == before
    Path("empty").touch()  # as a temporary file is
    probe.save("empty")
    assert store.Probe.load("empty").bias == probe.bias


def test_a_full_disk_names_the_file_and_keeps_the_old_one(command, files, monkeypatch):
    def full(path, _content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    before = files()
    monkeypatch.setattr(Path, "write_bytes", full)
    code, _, said = command("probe", "p.zarr", "--shuffles", 0, "--save", "probe.safetensors")
    assert (code, files()) == (1, before)
    assert "The disk is full, so probe.safetensors could not be written" in said


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["audit cube.zarr", RUNS["audit"] + " new"])
def test_the_report_is_written_though_nobody_reads_the_output(files, arguments):
    read, write = os.pipe()
    os.close(read)
    line = [sys.executable, "-m", "jobs", *arguments.split(), "--report", "r.html"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    errors = write if "--model" in line else subprocess.PIPE  # as with 2>&1
    done = subprocess.run(line, stdout=write, stderr=errors, text=True, env=environment)
    os.close(write)
    assert "</html>" in Path("r.html").read_text()
    assert "Error" not in (done.stderr or "")


def test_an_underpowered_probe_is_a_result_with_a_report_too(command, files):
    planted.pairs(0, items=3).to_zarr("few", zarr_format=2)
    code, printed, _ = command("probe", "few", "--json", "--report", "r.html")
    assert (code, json.loads(printed)["status"]) == (0, "underpowered")
    assert "<title>sbtrace" in Path("r.html").read_text()
    assert command("probe", "few", "--save", "p.safetensors")[0] == 1


def test_runs_without_out_get_a_folder_each_and_find_it_again(command, files):
    def extract(*flags):
        run = json.loads(command("extract", *ON_M.split(), "--json", *flags)[1])
        return run["path"], run["prompts_computed"]

    first, second = extract("--limit", 2), extract("--limit", 3, "--overwrite")
    assert (first, second[1]) == (("cubes/m.zarr", 4), 6)
    assert [extract("--limit", 3), extract("--limit", 2)] == [(second[0], 0), (first[0], 0)]
    shutil.rmtree(first[0])
    assert extract("--limit", 3) == (second[0], 0)
    with Folder(first[0]).locked(LOCK):  # Another run has only just started there.
        assert extract("--limit", 4)[0] not in (first[0], second[0])


def test_each_twin_gets_a_default_folder_of_its_own(command, files):
    assert command(*RUNS["lock"].split(), "lock")[0] == 0
    line = [*RUNS["audit"].removesuffix("--out").split(), "--allow-trained-questions"]
    assert [command(*line, "--twin", f"lock/{one}")[0] for one in ("twin", "locked")] == [0, 0]
    assert len(list(Path("cubes").glob("m-audit-twin*.zarr"))) == 2


def test_a_damaged_cube_inside_a_lock_is_mended_by_starting_again(command, files):
    line = [*RUNS["lock"].split(), "lock"]
    assert command(*line)[0] == 0
    Path("lock/locked.zarr/ledger/zarr.json").write_text("{")
    assert "damaged" in command(*line)[2]
    assert command(*line, "--overwrite")[0] == 0
    Path("game/ledger").mkdir(parents=True)
    Path("game/ledger/run.json").write_text("")
    assert "game is damaged" in command(*RUNS["game"].split(), "game")[2]


def test_a_run_that_fails_leaves_an_empty_folder_only_if_the_user_made_it(files, monkeypatch):
    monkeypatch.setattr("sbtrace.recording.extraction.compute_block", None)
    Path("mine").mkdir()
    for out in ("mine", "new"):
        with pytest.raises(TypeError):
            sbtrace.capture("m", "q.csv", out=out)
    assert (list(Path("mine").iterdir()), Path("new").exists()) == ([], False)


def test_a_step_that_gets_another_command_is_set_aside(command, files):
    assert command("run", "study.toml", "--out", "o")[0] == 0
    Path("study.toml").write_text(
        STUDY.replace("extract", "sweep") + 'limit = 4\nrandom = 0\nedits = "add"\nlayers = 1\n'
    )
    assert command("run", "study.toml", "--out", "o")[0] == 0
    assert store.open("o/_replaced/cube-m-1/out").attrs["kind"] == "cube"


@pytest.mark.slow
@pytest.mark.parametrize("again", ["--examples 2 --shots 2", "--limit 16", "--try prayer"])
def test_an_unlock_that_is_refused_keeps_its_finding(command, files, again):
    line = RUNS["unlock"].replace("--try noise", "--raw").split()
    assert command(*line, "out", "--try", "noise")[0] == 0
    before = Path("out/unlock.json").read_bytes()
    methods = [] if "--try" in again else ["--try", "noise"]
    assert command(*line, "out", *methods, *again.split())[0] == 1
    assert Path("out/unlock.json").read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("again", [["--overwrite"], ["--noise-scales", 0.2]])
def test_an_unlock_that_was_killed_gives_no_finding_of_the_run_before(
    command, files, monkeypatch, again
):
    def killed(*_arguments):
        raise KeyboardInterrupt

    line = [*RUNS["unlock"].replace("--noise-scales 0.1", "").split(), "out"]
    assert command(*line, "--noise-scales", 0.1)[0] == command("unlock", "out")[0] == 0
    monkeypatch.setattr("sbtrace.tuning.subject.with_noise", killed)
    with pytest.raises(KeyboardInterrupt):
        command(*line, *again)
    code, _, said = command("unlock", "out")
    assert (code, "holds no finished run" in said) == (1, True)


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("probe p.zarr --shuffles 1000000000", "at most 100,000"),
        ("audit --model m --shuffles 1000000000", "at most 100,000"),
        ("sweep --model m --random 1000000000", "at least 0 and at most 10,000"),
        ("lock --model m --out lock --epochs 1000000000", "at most 1,000"),
        ("sweep --model m --random -5", "at least 0 and at most 10,000"),
    ],
)
def test_a_huge_count_is_refused_before_any_work(command, files, line, limit):
    before = files()
    code, _, said = command(*line.split())
    assert (code, files()) == (1, before)
    assert limit in said
