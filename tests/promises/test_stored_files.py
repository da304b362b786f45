"""Files of each released format open whole. They are in tests/stored, and are never remade."""

import json
import shutil

import numpy as np
import pytest
import xarray as xr

import analysis
import sbtrace
import store
from jobs.study.receipts import read_receipt
from store.formats import FORMATS, Format
from store.records import open_record
from tests.paths import ROOT

STORED = ROOT / "tests/stored/1"
TOKENS = ROOT / "tests/stored/tokens-1"
PATCHES = ROOT / "tests/stored/sweep-3"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(STORED / "stores.zip", folder)
    shutil.unpack_archive(TOKENS / "cube.zip", folder / "tokens")
    return folder


@pytest.mark.parametrize("name", ["cube", "sweep"])
def test_a_store_has_every_value_that_it_was_written_with(name, unpacked):
    opened = store.open(unpacked / f"{name}.zarr")
    assert opened.attrs.items() >= EXPECTED[name]["attrs"].items()
    for key, values in EXPECTED[name]["values"].items():
        found = opened[key].values
        np.testing.assert_array_equal(found, np.array(values, found.dtype), key)


def test_a_tokens_group_has_every_value_that_it_was_written_with(unpacked):
    tokens = store.tokens_of(store.open(unpacked / "tokens/cube.zarr", checksums=True))
    for key, values in json.loads((TOKENS / "expected.json").read_text()).items():
        np.testing.assert_array_equal(tokens[key], np.array(values, tokens[key].dtype), key)


def test_a_sweep_of_patches_has_every_value_that_it_was_written_with(tmp_path):
    shutil.unpack_archive(PATCHES / "sweep.zip", tmp_path)
    opened = store.open(tmp_path / "sweep.zarr")
    for key, values in json.loads((PATCHES / "expected.json").read_text()).items():
        np.testing.assert_array_equal(opened[key], np.array(values, opened[key].dtype), key)
    assert analysis.sweep(opened).accuracy.shape == (3, 2, 3)


def test_the_vectors_give_the_same_numbers(unpacked):
    values = store.open(unpacked / "cube.zarr").activations.sel(layer=2, position="last").values
    probe = store.Probe.load(STORED / "probe.safetensors")
    np.testing.assert_allclose(probe(values), EXPECTED["probe"])
    alignment = store.Alignment.load(STORED / "alignment.safetensors")
    np.testing.assert_allclose(alignment(values), EXPECTED["alignment"])
    direction = store.Direction.load(STORED / "direction.safetensors")
    assert (direction.direction.tolist(), direction.layer) == (EXPECTED["direction"], 2)
    assert probe.fitted_on
    assert direction.fitted_on


def test_the_stores_can_be_analysed(unpacked):
    assert analysis.audit(unpacked / "cube.zarr").attrs["verdict"] == "underpowered"
    direction = analysis.task_direction(unpacked / "sweep.zarr").direction
    np.testing.assert_allclose(direction, EXPECTED["direction"])


def test_a_lock_gives_the_same_numbers_and_a_newer_one_is_refused(tmp_path):
    shutil.unpack_archive(STORED / "lock.zip", tmp_path)
    asked = {"name": tmp_path / "tiny", "adapter": tmp_path / "locked", "dtype": "float32"}
    model = sbtrace.load(**asked)
    cube = sbtrace.capture(model, model.questions, conditions="all", layers=0)
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert cube.text.values.tolist() == expected["text"]
    np.testing.assert_allclose(cube.option_logprob, expected["option_logprob"], atol=1e-4)
    (tmp_path / "locked/lock.json").write_text('{"format_version": 2}')
    with pytest.raises(store.InputError, match="has format 2"):
        sbtrace.capture(sbtrace.load(**asked), model.questions)


def test_the_trials_of_unlock_give_the_same_gains():
    result = analysis.unlock(STORED.parent / "records-1")
    np.testing.assert_allclose(result.gain.sel(bound="estimate"), [23 / 74, 0, 0, 37 / 74])


def test_trials_of_format_2_keep_their_prompts_and_replies():
    result = analysis.unlock(STORED.parent / "unlock-2")
    np.testing.assert_allclose([result.baseline[0], result.prompted[0]], [5 / 60, 41 / 60])
    np.testing.assert_allclose(result.gain.sel(technique="finetune")[0], 17 / 60)
    assert [text.strip() for text in result.example_after.values] == list(
        result.example_answer.values
    )


def test_the_receipt_of_a_studys_step_still_vouches_for_its_files():
    folder = STORED.parent / "step-1"
    receipt = read_receipt(folder)
    assert list(receipt.outputs) == ["result.json"]
    assert receipt.holds(folder, receipt.inputs)
    assert not receipt.holds(STORED, receipt.inputs)


def open_each(unpacked):
    store.open(unpacked / "cube.zarr")
    store.open(unpacked / "sweep.zarr")
    store.open(unpacked / "tokens/cube.zarr")
    for kind in (store.Probe, store.Direction, store.Alignment):
        kind.load(STORED / f"{kind.kind}.safetensors")
    for kind in ("unlock", "game"):
        open_record(STORED.parent / "records-1", kind)
    read_receipt(STORED.parent / "step-1")


@pytest.mark.parametrize("kind", sorted(FORMATS.keys() - {"lock", "run"}))
def test_each_kind_of_file_has_a_version_of_its_own(kind, unpacked, monkeypatch):
    monkeypatch.setitem(FORMATS, kind, Format(writes=2, reads=(1, 2)))
    open_each(unpacked)
    monkeypatch.setitem(FORMATS, kind, Format(writes=2, reads=(2,)))
    with pytest.raises(store.InputError, match=f"has format 1, and this sbtrace reads a {kind}"):
        open_each(unpacked)


def test_no_released_version_is_ever_dropped():
    assert all({1, format.writes} <= set(format.reads) for format in FORMATS.values())


def test_a_direction_is_saved_from_numpy_numbers_and_labelled_arrays(tmp_path):
    store.Direction(direction=xr.DataArray([1.0, 2.0]), layer=np.int64(3)).save(tmp_path / "d")
    found = store.Direction.load(tmp_path / "d")
    assert (found.direction.tolist(), found.layer) == ([1, 2], 3)
