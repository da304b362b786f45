"""Runs that commit 2a6ec90 began are finished, and runs that it finished are left alone.

`tests/stored/2a6ec90/make_runs.py` made each run twice with that commit: once to the end, and once
interrupted between two blocks. The stores are never remade.
"""

import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import sbtrace
import store
from tests.paths import ROOT

R = np.array([0.5, -1.0, 0.25, 2.0, -0.75, 1.5, 0.0, -0.5])


def cube(model, out):
    return sbtrace.capture(model, "questions", limit=70, out=out)


def edited(model, out):
    edits = [sbtrace.Add(R, 0, 2), sbtrace.Ablate(R[::-1]), sbtrace.Graft(np.roll(R, 3), 1, 0.5)]
    return sbtrace.capture(model, "pairs", positions=["last", "mean"], edits=edits, out=out)


def sweep(model, out):
    options = {"directions": ["task", R], "layers": 0, "random": 1, "max_new_tokens": 1}
    return sbtrace.sweep(model, "questions", limit=20, train=4, out=out, **options)


# Each run, with how many prompts the interrupted store has and lacks.
RUNS = {cube: (64, 76), edited: (64, 80), sweep: (24, 24)}


@pytest.fixture
def tiny(stored_model):
    shutil.unpack_archive(ROOT / "tests/stored/2a6ec90/runs.zip")
    for path in Path().rglob("*"):
        os.utime(path, ns=(0, 0))  # A file that is written again shows, even with the same bytes.
    return sbtrace.load(stored_model, dtype="float32", device_map="cpu")


def interrupted(run):
    """Return the path of an interrupted store, as if today's libraries had been installed then.

    Blocks are added only under the same libraries, and no receipt covers their versions. The
    version of sbtrace stays as it was recorded, because upgrading sbtrace must not strand a run.
    """
    path = Path("interrupted", run.__name__)
    manifest = json.loads((path / "ledger/zarr.json").read_text())
    versions = manifest["attributes"]["environment"]["versions"]
    versions |= {name: version(name) for name in ("nnsight", "transformers", "torch")}
    (path / "ledger/zarr.json").write_text(json.dumps(manifest))
    return path


def files(paths):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths if path.is_file()}


def assert_as_released(found, run):
    """Compare with what 2a6ec90 stored when it ran to the end, which plain xarray reads."""
    expected = xr.open_zarr(f"finished/{run.__name__}", chunks=None)
    for name, variable in expected.variables.items():
        assert found[name].dims == variable.dims, name
        if variable.dtype.kind == "f":
            np.testing.assert_allclose(found[name], variable, rtol=1e-4, atol=1e-4, err_msg=name)
        else:
            assert found[name].values.tolist() == variable.values.tolist(), name
    for name in expected.attrs.keys() - {"versions"}:
        assert found.attrs[name] == expected.attrs[name], name


@pytest.mark.parametrize("run", RUNS)
def test_an_interrupted_run_gets_only_its_missing_blocks_and_ends_as_it_did(run, tiny):
    path = interrupted(run)
    with pytest.raises(store.InputError):
        store.open(path)
    receipt = path / "ledger/0.json"
    block = files([receipt, *(path / name for name in json.loads(receipt.read_text())["files"])])
    assert len(block) > 1

    result = run(tiny, path)
    assert (result.sizes["prompt"], result.encoding["run"]["prompts_computed"]) == (
        sum(RUNS[run]),
        RUNS[run][1],
    )
    assert files(block) == block
    assert_as_released(store.open(path), run)


def test_the_command_finishes_the_same_cube(tiny, stored_model, command):
    asked = ["--model", stored_model, "--dtype", "float32", "--device-map", "cpu", "--json"]
    asked += ["--prompts", "questions", "--limit", 70, "--out", interrupted(cube)]
    counts = [json.loads(command("extract", *asked)[1])["prompts_computed"] for _ in range(2)]
    assert counts == [RUNS[cube][1], 0]
    assert_as_released(store.open("interrupted/cube"), cube)


def test_a_sweep_goes_on_with_the_direction_that_it_had_fitted(tiny):
    path = interrupted(sweep)
    ((settings, means),) = json.loads((path / "ledger/kept.json").read_text()).items()
    # Another machine would have rounded them differently, and a second fit would not give these.
    means = np.array(json.loads(means)) + 1e-6
    (path / "ledger/kept.json").write_text(json.dumps({settings: json.dumps(means.tolist())}))
    np.testing.assert_array_equal(sweep(tiny, path)["means"], means)


@pytest.mark.parametrize("run", RUNS)
def test_a_finished_run_computes_nothing_whatever_libraries_are_installed(run, tiny):
    path = Path("finished", run.__name__)
    before, called = files(path.rglob("*")), []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda m, _: called.append(m)):
        result = run(tiny, path)
    assert (result.encoding["run"]["prompts_computed"], called) == (0, [])
    assert files(before) == before
    assert_as_released(result, run)
