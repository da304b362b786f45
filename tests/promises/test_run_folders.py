"""What commit 8780c61 stored opens whole, and its runs resume without running the model again.

`tests/stored/8780c61/make_runs.py` made the samples with that commit. They are never remade.
"""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import analysis
import store
from sbtrace.loading.adapters import Adapter
from tests.analysis.tiers import quick_only
from tests.paths import ROOT

MODEL = "--model tiny --dtype float32 --device-map cpu"
COMMANDS = {
    "extract": f"{MODEL} --prompts sums --limit 3 --max-new-tokens 2",
    "sweep": f"{MODEL} --prompts sums --limit 4 --max-new-tokens 2 --layers 1 --random 1",
    "lock": f"{MODEL} --train 4 --held-out 2 --limit 12 --target weaker --rank 1",
    "unlock": f"{MODEL} --limit 8 --try noise,finetune --noise-scales 0.1 --noise-seeds 1 "
    "--examples 2 --learning-rates 0.01",
    "game": f"{MODEL} --players 2 --held-out 8 --teaching 1 --steps 1 --limit 24 --try fewshot",
    "run": "study.toml",
}
# The part of each command's JSON that was kept.
COMPARED = {
    "extract": "tokens",
    "sweep": "directions",
    "lock": "locked",
    "unlock": "trials",
    "game": "players",
    "run": "finished",
}
STUDY = """
[models]
tiny = {model = "tiny", dtype = "float32", device-map = "cpu"}
[steps.cube]
command = "extract"
prompts = "questions"
limit = 2
"""


def words(command, out):
    return [command, *shlex.split(COMMANDS[command]), "--out", out, "--json"]


@property
def relative_identity(adapter):
    """An adapter's full path is part of a cube's identity, and the samples have to move."""
    return f"{os.path.relpath(adapter.name)}@{adapter.revision}"


@pytest.fixture
def expected(stored_model, monkeypatch):
    """Unpacks the samples in the working folder, and returns what 8780c61 made of them."""
    monkeypatch.setattr(Adapter, "identity", relative_identity)
    shutil.unpack_archive(ROOT / "tests/stored/8780c61/runs.zip")
    Path("study.toml").write_text(STUDY)
    return json.loads(Path("finished/expected.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("mlp", store.MLPProbe), ("rolling", store.TokenProbe), ("attention", store.TokenProbe)],
)
def test_a_probe_of_format_2_or_3_gives_the_same_scores(expected, name, kind):
    probe = store.read_detector(f"finished/{name}.safetensors")
    assert type(probe) is kind
    found = analysis.score(probe, "finished/pairs").logit
    np.testing.assert_allclose(found, expected[name], rtol=1e-5, atol=1e-6)


def test_a_sweep_of_format_2_has_every_value_that_it_was_written_with(expected):
    swept = store.open("finished/sweep")
    assert swept.attrs["format_version"] == 2
    for name, values in expected["sweep values"].items():
        np.testing.assert_array_equal(swept[name], np.array(values, swept[name].dtype), name)


def rounded(result):
    return json.loads(json.dumps(result), parse_float=lambda number: round(float(number), 12))


@pytest.mark.slow
def test_finished_trials_are_kept_and_only_ordinary_prompts_are_added(expected, command):
    before = contents("finished/unlock")
    alone = json.loads(command("unlock", "finished/unlock", "--json")[1])
    assert rounded(alone["trials"]) == rounded(expected["unlock"])
    assert command(*words("unlock", "finished/unlock"))[0] == 0
    after = contents("finished/unlock")
    changed = {path for path in after if after[path] != before.get(path)}
    stores = {part for path in changed for part in path.parts if part.endswith(".zarr")}
    assert stores and all(store.startswith("prompts-") for store in stores)
    assert not any(path.suffix == ".safetensors" for path in changed)


@pytest.mark.slow
def test_a_game_opens_whole_and_its_players_are_never_taken_for_other_kinds(expected, command):
    before = contents("finished/game")
    found = rounded(json.loads(command("game", "finished/game", "--json")[1])["players"])
    for player, then in zip(found, rounded(expected["game"]), strict=True):
        assert then.pop("scores").items() <= player["scores"].items()
        assert then.items() <= player.items()
    assert "kinds was 8" in command(*words("game", "finished/game"))[2]
    assert contents("finished/game") == before


@pytest.mark.parametrize("name", ["extract", "sweep", "lock", "run"])
def test_a_finished_run_gives_its_result_again_without_the_model(expected, command, name):
    stores, called = contents(f"finished/{name}"), []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda m, _: called.append(m)):
        code, printed, said = command(*words(name, f"finished/{name}"))
    assert (code, called) == (0, []), said
    assert rounded(json.loads(printed)[COMPARED[name]]) == rounded(expected[name])
    kept = {path: data for path, data in stores.items() if path.suffix not in (".json", ".html")}
    assert kept.items() <= contents(f"finished/{name}").items()


def test_an_interrupted_lock_is_finished_with_none_of_its_earlier_training(expected, command):
    """Its twin and its lock would otherwise have learnt from different prompts."""
    for out in ("interrupted/lock", "new"):
        assert command(*words("lock", out))[0] == 0
    for weights in ("locked/adapter_model.safetensors", "twin/adapter_model.safetensors"):
        assert Path("interrupted/lock", weights).read_bytes() == Path("new", weights).read_bytes()


@pytest.mark.parametrize("name", quick_only(["lock"], ["lock", "unlock", "game"]))
def test_another_seed_is_refused_and_starting_again_keeps_the_users_files(expected, command, name):
    folder = Path("finished", name)
    mine = [folder / "training/locked_final.safetensors", folder / "model/notes.zarr"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    other = [*words(name, folder), "--seed", 1]
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert "Settings differ" in command(*other)[2]
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
    assert command(*other, "--overwrite")[0] == 0
    assert command(*other)[0] == 0
    assert [path.read_text() for path in mine] == ["mine", "mine"]


@pytest.mark.slow
def test_an_unlock_that_had_only_taken_its_folder_goes_on(expected, command):
    Path("begun").mkdir()
    Path("begun/lock").touch()
    assert command(*words("unlock", "begun"))[0] == 0
