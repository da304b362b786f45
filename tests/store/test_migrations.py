"""A cube that an earlier release wrote opens in today's format."""

import shutil

import numpy as np
import pytest
import xarray as xr

import analysis
import store
from store.disk.encoding import Layout, placeholder
from store.disk.writer import writing
from tests.analysis.behaviour.test_unreadable import replies
from tests.paths import ROOT


def stored(cube, path):
    """Write a cube as sbtrace does, with a ledger, and open it."""
    skeleton = cube.assign_attrs(kind="cube", format_version=1)
    skeleton["logit"] = placeholder(cube.sizes, np.float64)
    layout = Layout(skeleton, ("logit",), cube.sizes["prompt"])
    with writing(path, layout, settings={}, environment=dict, size=0) as writer:
        writer.write(0, {"logit": np.zeros(cube.sizes["prompt"])})
        writer.finish()
    return store.open(path)


def ungraded():
    return replies(unreadable=5).drop_vars("graded").drop_attrs().assign_attrs(decoding="greedy")


def test_replies_that_the_first_grader_graded_open_and_give_no_finding(tmp_path):
    cube = stored(ungraded(), tmp_path / "cube")
    assert cube.graded.all()
    assert cube.attrs["grader"] == "built-in, version 1"
    with pytest.raises(store.InputError, match=r"earlier rules.*`overwrite=True`"):
        analysis.elicit(cube)


def test_a_users_own_column_named_graded_is_kept(tmp_path):
    cube = stored(ungraded().assign_coords(graded=("prompt", range(200))), tmp_path / "cube")
    assert cube.graded.all()
    assert cube.graded_.values.tolist() == list(range(200))


def test_cubes_that_need_no_migration_open_as_they_are(tmp_path, caplog):
    new = replies(unreadable=5)
    assert stored(new, tmp_path / "new").attrs["grader"] == new.attrs["grader"]
    shutil.unpack_archive(ROOT / "tests/stored/1/stores.zip", tmp_path)
    chosen = store.open(tmp_path / "cube.zarr")  # Its answers were read from probabilities.
    assert set(chosen.variables) == set(xr.open_zarr(tmp_path / "cube.zarr").variables)
    assert "grader" not in chosen.attrs
    assert not caplog.text
