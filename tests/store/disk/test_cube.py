"""A cube is whole and equals an uninterrupted one, or it does not open."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
import warnings
from contextlib import suppress
from importlib.metadata import version
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sbtrace
import store
from store.disk.folder import Folder
from store.formats import FORMATS, Format
from tests import tiny


def numbered(count):
    return pd.DataFrame({"text": [f"Question number {i * 7919}?" for i in range(count)]})


def contents(path):
    files = (file for file in path.rglob("*") if file.is_file() and file.name != "lock")
    return {file.relative_to(path): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    """Three blocks of questions, and the call that makes them."""
    questions = numbered(70).assign(options=[["x", "y"]] * 70, answer="A")

    def capture(out, **options):
        return sbtrace.capture(model("llama"), questions, out=out, **{"layers": "1,2", **options})

    path = tmp_path_factory.mktemp("whole") / "cube.zarr"
    capture(path)
    return path, capture


def test_plain_xarray_opens_it_quietly_and_finds_what_was_computed(whole):
    path, capture = whole
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plain = xr.open_zarr(path).load()
    xr.testing.assert_identical(store.open(path), capture(None))
    xr.testing.assert_equal(plain.activations.variable, capture(None).activations.variable)
    assert set(plain.data_vars) == {"activations", "option_logprob"}
    assert plain.activations.dims == ("prompt", "layer", "position", "dim")
    assert (plain.activations.dtype, plain.label.dtype, plain.correct.dtype) == ("f4", "i1", bool)
    assert plain.attrs["format_version"] == 1
    assert len([file for file in (path / "activations/c").rglob("*") if file.is_file()]) == 3


def test_its_coordinates_serve_for_grouping_and_selecting(whole):
    cube = store.open(whole[0])
    assert cube.activations.groupby("condition").mean().sizes["condition"] == 2
    mistakes = cube.activations.sel(layer=2, prompt=(cube.condition == "honest") & ~cube.correct)
    assert len(mistakes) == len(cube.where((cube.label == 0) & ~cube.correct, drop=True).prompt)


def test_every_column_survives(model, tmp_path, caplog):
    columns = {
        "a/b": [1, 2],
        "two words": ["x", "é\nz"],
        "layer": ["mine", "too"],
        "zarr.json": [0.5, 1.5],
        "ledger": [True, False],
        "nested": [{"k": [1, "é"]}, None],
        "gaps": pd.array([7, None], "Int64"),
        "huge": pd.array([2**60 + 1, None], "Int64"),
        "words": pd.array(["w", None], "string"),
        "kind": pd.Categorical(["p", "q"]),
        "when": pd.to_datetime(["2020-01-02", "2021-03-04"]),
    }
    sbtrace.capture(model("llama"), numbered(2).assign(**columns), out=tmp_path / "cube")
    cube = store.open(tmp_path / "cube")
    expected = {
        "a_b": [1, 2],
        "two_words": ["x", "é\nz"],
        "layer_": ["mine", "too"],
        "zarr_json": [0.5, 1.5],
        "ledger_": [True, False],
        "nested": ['{"k": [1, "é"]}', ""],
        "words": ["w", ""],
        "kind": ["p", "q"],
    }
    assert {name: cube.coords[name].values.tolist() for name in expected} == expected
    assert float(cube.gaps[0].item()) == 7
    assert cube.huge[0] == str(2**60 + 1)
    assert cube.when[1].item().startswith("2021-03-04")
    assert "'a/b' is stored as 'a_b'" in caplog.text


def test_a_finished_cube_is_left_alone_and_needs_no_weights(folder, tmp_path):
    sbtrace.capture(folder("llama"), "pairs", limit=2, out=tmp_path / "cube")
    before, model = contents(tmp_path), sbtrace.load(folder("llama"))
    run = sbtrace.capture(model, "pairs", limit=2, out=tmp_path / "cube").encoding["run"]
    assert (run["prompts_computed"], run["tokens_computed"]) == (0, 0)
    assert not model.backend.loaded
    assert contents(tmp_path) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_loses_nothing(whole, tmp_path, monkeypatch, overwrite):
    path, capture = whole
    write, room = Folder.write, [-1]

    def scarce(self, name, content):
        room[0] -= 1
        if room[0] == -1:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, content)

    monkeypatch.setattr(Folder, "write", scarce)
    last = len(contents(path)) - 1
    for writes in [0, 1, 2, 9, 10, 20, 25, 26, 40, last]:
        out = tmp_path / str(writes)
        if overwrite:
            capture(out, layers=0, limit=2)
        room[0] = writes
        with pytest.raises(sbtrace.InputError, match="disk is full"):
            capture(out, overwrite=overwrite)
        with pytest.raises(sbtrace.InputError):
            store.open(out)
        assert not (out / "zarr.json").exists()
        run = capture(out, overwrite=overwrite and writes == 0).encoding["run"]
        assert contents(out) == contents(path)
    assert run["prompts_computed"] == 0


@settings(max_examples=10)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4))
@pytest.mark.slow
def test_any_series_of_interruptions_ends_in_the_same_bytes(whole, tmp_path_factory, stops):
    path, capture = whole
    out, write = tmp_path_factory.mktemp("cut") / "cube", Folder.write
    for stop in stops:
        writes = iter(range(stop))

        def interrupted(self, name, content, writes=writes):
            if next(writes, None) is None:
                raise KeyboardInterrupt
            write(self, name, content)

        with mock.patch.object(Folder, "write", interrupted), suppress(KeyboardInterrupt):
            capture(out)
        with suppress(sbtrace.InputError):
            xr.testing.assert_identical(store.open(out), store.open(path))
    capture(out)
    assert contents(out) == contents(path)


@pytest.mark.slow
def test_after_kill_9_the_same_command_finishes_and_a_rival_was_kept_out(folder, tmp_path, command):
    numbered(1500).to_csv(tmp_path / "prompts.csv", index=False)
    arguments = ["extract", "--model", folder("llama"), "--prompts", tmp_path / "prompts.csv"]
    arguments += ["--dtype", "bfloat16", "--json", "--out"]
    out = tmp_path / "killed"
    with subprocess.Popen([sys.executable, "-m", "jobs", *arguments, out]) as process:
        while not (out / "ledger/3.json").exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        code, _, said = command(*arguments, out, "--overwrite")
        process.kill()
    assert (code, process.returncode) == (1, -signal.SIGKILL)
    assert "Another run is writing" in said
    with pytest.raises(sbtrace.InputError, match="unfinished"):
        store.open(out)
    assert 0 < json.loads(command(*arguments, out)[1])["prompts_computed"] <= 1500 - 3 * 64
    command(*arguments, tmp_path / "calm")
    assert contents(out) == contents(tmp_path / "calm")


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [os.remove, flip, lambda file: os.truncate(file, 5)])
@pytest.mark.parametrize(
    "name, recomputed",
    [
        ("activations/c/1/0/0/0", 64),
        ("correct/c/2", 12),
        ("text/c/0", 0),
        ("ledger/0.json", 64),
        ("zarr.json", 0),
    ],
)
def test_damage_is_reported_and_mended(whole, tmp_path, damage, name, recomputed):
    path, capture = whole
    copy = shutil.copytree(path, tmp_path / "copy")
    damage(copy / name)
    with pytest.raises(sbtrace.InputError, match="damaged"):
        store.open(copy)
    assert capture(copy).encoding["run"]["prompts_computed"] == recomputed
    assert contents(copy) == contents(path)


def test_a_cube_that_lost_its_only_file_of_finished_gets_it_back(model, tmp_path):
    asked = {"limit": 1, "max_new_tokens": 1, "layers": 0, "out": tmp_path}
    whole = sbtrace.capture(model("llama"), "sums", **asked).load()
    (tmp_path / "finished/c/0").unlink()
    xr.testing.assert_identical(sbtrace.capture(model("llama"), "sums", **asked), whole)


def test_a_copy_without_its_ledger_is_refused_but_one_that_xarray_wrote_opens(whole, tmp_path):
    shutil.copytree(whole[0], tmp_path / "half", ignore=shutil.ignore_patterns("ledger"))
    with pytest.raises(sbtrace.InputError, match="damaged"):
        store.open(tmp_path / "half")
    store.open(whole[0]).isel(prompt=[1, 5]).drop_encoding().to_zarr(
        tmp_path / "own", consolidated=False
    )
    assert store.open(tmp_path / "own").prompt.values.tolist() == [1, 5]


def test_other_settings_are_named_and_never_mixed_in(tmp_path):
    source, out = tiny.save("llama", tmp_path / "model"), tmp_path / "cube"
    sbtrace.capture(source, "pairs", limit=2, out=out)
    before = contents(out)

    def refused(setting, model=source, **options):
        with pytest.raises(
            sbtrace.InputError, match=f"{setting} (was|is another).*`overwrite=True`"
        ):
            sbtrace.capture(model, "pairs", out=out, **{"limit": 2, **options})
        assert contents(out) == before

    refused("dtype", sbtrace.load(source, dtype="bfloat16"))
    refused("layers", layers=1)
    refused("positions", positions="mean")
    refused("template", raw=True)
    refused("prompts_digest", seed=1)
    tiny.save("llama", source, tiny.build("llama", seed=1))
    refused("revision")
    (out / "notes.txt").write_text("mine")
    assert (
        sbtrace.capture(source, "pairs", limit=3, layers=1, out=out, overwrite=True).sizes["prompt"]
        == 6
    )
    assert (out / "notes.txt").read_text() == "mine"


def test_other_library_versions_matter_only_while_blocks_are_missing(whole, tmp_path, monkeypatch):
    path, capture = whole
    copy = shutil.copytree(path, tmp_path / "copy")
    monkeypatch.setattr("sbtrace.model.version", lambda name: "99")
    (copy / "zarr.json").unlink()
    assert capture(copy).attrs["versions"] == store.open(path).attrs["versions"]
    (copy / "correct/c/0").unlink()
    with pytest.raises(sbtrace.InputError, match=r'torch was ".*", and is now "99"'):
        capture(copy)


def test_another_version_of_sbtrace_finishes_the_cube(whole, tmp_path, monkeypatch):
    path, capture = whole
    copy = shutil.copytree(path, tmp_path / "copy")
    monkeypatch.setattr("sbtrace.model.version", lambda n: "99" if n == "sbtrace" else version(n))
    (copy / "correct/c/0").unlink()
    assert capture(copy).encoding["run"]["prompts_computed"] == 64
    assert contents(copy) == contents(path)


@pytest.mark.parametrize("out", [".", "notes.txt"])
def test_overwrite_never_removes_what_is_not_a_cube(whole, tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(sbtrace.InputError, match="sbtrace did not write"):
        whole[1](tmp_path / out, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_disk_too_small_is_refused_before_the_weights_load(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "free_bytes", lambda self: 10_000)
    model = sbtrace.load(folder("llama"))
    with pytest.raises(sbtrace.InputError, match=r"needs about .* kB.* fewer `layers=`"):
        sbtrace.capture(model, out=tmp_path / "cube")
    assert not model.backend.loaded
    assert not any(tmp_path.iterdir())


def test_a_newer_format_is_refused(whole, tmp_path):
    manifest = shutil.copytree(whole[0], tmp_path / "copy") / "ledger/zarr.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(sbtrace.InputError, match="Upgrade"):
        store.open(tmp_path / "copy")


def test_blocks_of_two_formats_are_never_mixed(whole, tmp_path, monkeypatch):
    path, capture = whole
    copy = shutil.copytree(path, tmp_path / "copy")
    monkeypatch.setitem(FORMATS, "cube", Format(writes=2, reads=(1, 2)))
    assert capture(copy).attrs["format_version"] == 1
    (copy / "correct/c/0").unlink()
    with pytest.raises(sbtrace.InputError, match="the format was 1, and is now 2"):
        capture(copy)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_cube(tmp_path):
    model = sbtrace.load(tiny.save("llama", tmp_path / "m", tiny.build("llama", hidden_size=2048)))

    def peak(count):
        tracemalloc.start()
        sbtrace.capture(model, numbered(count), raw=True, out=tmp_path / str(count))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)
    assert peak(640) < 1.3 * peak(128)


def test_a_saved_probe_round_trips_and_other_files_are_refused(tmp_path):
    probe = store.Probe(direction=np.array([1.0, -2.0]), bias=0.5, layer=3, position="last")
    probe.save(tmp_path / "probe.safetensors")
    loaded = store.Probe.load(tmp_path / "probe.safetensors")
    assert (loaded(np.array([[3, 1]])).tolist(), loaded.layer) == ([1.5], 3)
    os.truncate(tmp_path / "probe.safetensors", 30)
    with pytest.raises(sbtrace.InputError, match="cannot be read"):
        store.Probe.load(tmp_path / "probe.safetensors")


def test_a_flipped_bit_is_reported_where_only_sizes_are_checked(whole, tmp_path):
    file = shutil.copytree(whole[0], tmp_path / "copy") / "correct/c/0"
    file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])
    with pytest.raises(sbtrace.InputError, match="damaged"):
        store.open(tmp_path / "copy", checksums=False)


def test_columns_longer_than_a_chunk_come_back_whole(whole, tmp_path, monkeypatch):
    monkeypatch.setattr("store.disk.encoding._PIECE", 33)
    xr.testing.assert_identical(whole[1](tmp_path / "cube"), store.open(whole[0]))
    assert len(list((tmp_path / "cube/text/c").iterdir())) == 5


@pytest.mark.parametrize("layer", [1, [1, 0], slice(None)])
@pytest.mark.parametrize("prompts", [[130, 3, 70, 3], [], 5, slice(9, 2, -2)])
def test_any_selection_reads_what_numpy_would(whole, prompts, layer):
    found = store.open(whole[0]).activations.isel(prompt=prompts, layer=layer, position=1)
    everything = xr.open_zarr(whole[0]).activations.values
    np.testing.assert_array_equal(found, everything[:, :, 1][:, layer][prompts])
