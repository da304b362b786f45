"""A store can go to other file systems and formats."""

import json

import fsspec
import pytest
import xarray as xr
from fsspec.implementations.memory import MemoryFileSystem

import sbtrace
import store


def test_a_file_system_that_needs_folders_gets_them(model, tmp_path):
    address = f"local://{tmp_path}/deep/cube.zarr"
    assert not fsspec.url_to_fs(address)[0].auto_mkdir
    expected = sbtrace.capture(model("llama"), "pairs", limit=40, layers=0)
    xr.testing.assert_identical(
        sbtrace.capture(model("llama"), "pairs", limit=40, layers=0, out=address), expected
    )
    xr.testing.assert_identical(store.open(tmp_path / "deep/cube.zarr"), expected)


def test_read_only_credentials_fail_before_the_weights_load(folder, tmp_path, monkeypatch):
    def denied(*_args, **_options):
        raise PermissionError("Access Denied")

    finished = f"memory://{tmp_path}/finished"
    sbtrace.capture(folder("llama"), "pairs", limit=1, out=finished)
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", denied)
    model = sbtrace.load(folder("llama"))
    with pytest.raises(sbtrace.InputError, match=r"new cannot be written .* allow writing"):
        sbtrace.capture(model, "pairs", limit=1, out=f"memory://{tmp_path}/new")
    assert sbtrace.capture(model, "pairs", limit=1, out=finished).sizes["prompt"] == 2
    assert not model.backend.loaded


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("kind", ["cube", "sweep"])
@pytest.mark.slow
def test_a_store_goes_to_netcdf_whole(model, smol, tmp_path, kind, stored):
    asked = {"limit": 4, "max_new_tokens": 2, "out": tmp_path / "store" if stored else None}
    if kind == "cube":
        # A random model can reply with a zero byte, which netCDF cannot hold.
        made = sbtrace.capture(smol, ["questions", "sums"], layers=0, samples=2, **asked)
    else:
        made = sbtrace.sweep(model("llama"), layers=1, random=1, **asked)
    made.to_netcdf(tmp_path / "made.nc")
    found = xr.load_dataset(tmp_path / "made.nc")
    xr.testing.assert_equal(found, made)
    assert json.loads(found.attrs["versions"]) == made.attrs["versions"]
    assert json.loads(json.dumps(made.attrs))["versions"]["sbtrace"]
    made.drop_encoding().to_zarr(tmp_path / "copy", consolidated=False)
    assert store.open(tmp_path / "copy").attrs == made.attrs
