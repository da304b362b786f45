"""No command loses a file of the user's by writing over it."""

import errno
import shutil
from pathlib import Path

import pytest

import analysis
import sbtrace
import store
from tests.paths import ROOT

QUESTIONS = "text,a,b,answer\n" + "".join(f"Is {n} even?,yes,no,{'AB'[n % 2]}\n" for n in range(12))


@pytest.fixture(scope="module")
def made(model, tmp_path_factory):
    here = tmp_path_factory.mktemp("made")
    shutil.unpack_archive(ROOT / "tests/stored/1/stores.zip", here)
    shutil.copytree(model("llama").source, here / "m")
    prompts = [sbtrace.read_prompts("pairs", limit=8), sbtrace.read_prompts("neutral")[:12]]
    cube = sbtrace.capture(here / "m", prompts, layers=2, positions="last", out=here / "p.zarr")
    analysis.fit_probe(cube, layer=2).save(here / "probe.safetensors")
    (here / "q.csv").write_text(QUESTIONS)
    return here


@pytest.fixture
def files(made, tmp_path, monkeypatch):
    """Changes to a copy of that folder, and returns a function that reads all of its files."""
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "copy"))
    return lambda: {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "probe p.zarr --shuffles 0 --save m/model.safetensors",
        "score probe.safetensors p.zarr --out q.csv",
        "transfer p.zarr p.zarr --k 2 --save-alignment probe.safetensors",
        "compare p.zarr p.zarr --report q.csv",
        "elicit cube.zarr --report q.csv",
        "audit cube.zarr --report q.csv",
        "sweep sweep.zarr --save probe.safetensors",
    ],
)
def test_another_kind_of_file_is_replaced_only_with_overwrite(command, files, line):
    before, target = files(), Path(line.split()[-1])
    code, _, said = command(*line.split())
    assert (code, files()) == (1, before)
    assert f"{target} exists, and is not an sbtrace" in said
    assert command(*line.split(), "--overwrite")[0] == 0
    assert {path for path, data in files().items() if data != before.get(path)} == {target}
    assert command(*line.split())[0] == 0  # Now it is of the kind being written.


@pytest.mark.parametrize(
    "line",
    [
        "elicit --model m --prompts q.csv --report q.csv",
        "elicit --model m --prompts honest=q.csv#none --report ./m/../q.csv",
        "elicit --model m --prompts link.csv --report q.csv",
        "audit --model m --conditions honest,q.csv --report q.csv",
        "lock --model m --out lock --prompts . --report q.csv",
        "lock --model m --out lock --prompts lock/twin/questions.jsonl",
        "sweep --model m --save m/model.safetensors",
        "audit cube.zarr --detector probe.safetensors --report probe.safetensors",
        "probe p.zarr --report p.zarr/zarr.json",
        "probe file://p.zarr --report p.zarr/zarr.json",
        "probe p.zarr --report new/../p.zarr/zarr.json",
    ],
)
def test_an_input_is_never_replaced(command, files, line):
    Path("link.csv").symlink_to("q.csv")
    before = files()
    code, _, said = command(*line.split(), "--overwrite")
    assert (code, files()) == (1, before)
    assert "an input of this run" in said


def test_a_lock_does_not_replace_another_programs_lock_file(command, files):
    Path("lock.json").write_text("[]")
    assert "not sbtrace's" in command("lock", "--model", "m", "--out", ".", "--overwrite")[2]
    assert Path("lock.json").read_text() == "[]"


def test_a_path_through_a_folder_that_is_yet_to_be_made_loses_no_file(command, files):
    before = files()
    code, _, said = command("probe", "p.zarr", "--save", "new/../m/model.safetensors")
    assert (code, files()) == (1, before)
    assert "exists, and is not an sbtrace probe" in said


def test_two_outputs_cannot_share_a_name(command, files):
    assert "both name" in command("probe", "p.zarr", "--save", "x", "--report", "./x")[2]
    assert not Path("x").exists()


def test_python_calls_have_the_same_guard(files):
    before, probe = files(), store.Probe.load("probe.safetensors")
    with pytest.raises(store.InputError, match="overwrite=True"):
        probe.save("m/model.safetensors")
    with pytest.raises(store.InputError, match="overwrite=True"):
        analysis.write_report(analysis.elicit("cube.zarr"), "q.csv")
    with pytest.raises(store.InputError, match="an input of this run"):
        analysis.probe(store.open("p.zarr"), save="p.zarr/zarr.json", overwrite=True)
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


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("probe p.zarr --shuffles 1000000000", "the limit is 100,000"),
        ("audit --model m --shuffles 1000000000", "the limit is 100,000"),
        ("sweep --model m --random 1000000000", "from 0 to 10,000"),
        ("lock --model m --out lock --epochs 1000000000", "the limit is 1,000"),
        ("sweep --model m --random -5", "from 0 to 10,000"),
    ],
)
def test_a_huge_count_is_refused_before_any_work(command, files, line, limit):
    before = files()
    code, _, said = command(*line.split())
    assert (code, files()) == (1, before)
    assert limit in said
