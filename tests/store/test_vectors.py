"""A saved probe gives the numbers that it was saved with, or is refused."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import analysis
import store
from store.saved import read_safetensors
from store.vectors import read_vector
from tests import planted
from tests.paths import ROOT

PROBE = store.Probe(direction=np.array([1.0, -2.0]), bias=0.5, layer=3, position="last")


@pytest.mark.slow
def test_no_flipped_bit_changes_a_probe_unnoticed(tmp_path):
    path = tmp_path / "probe"
    PROBE.save(path)
    saved, refused = path.read_bytes(), 0
    for bit in range(8 * len(saved)):
        damaged = bytearray(saved)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            found = read_vector(path)
        except store.InputError:
            refused += 1
            continue
        assert isinstance(found, store.Probe)
        assert repr(found) == repr(PROBE)
    assert refused > 7 * len(saved)


@pytest.mark.parametrize("kind", [store.Probe, store.Direction, store.Alignment])
def test_a_file_without_a_checksum_is_checked_to_be_finite(kind, tmp_path):
    header, arrays = read_safetensors(ROOT / f"tests/stored/1/{kind.kind}.safetensors")
    assert "sha256" not in header
    for name in arrays:
        spoiled = arrays[name].copy()
        spoiled.flat[0] = np.nan
        safetensors.numpy.save_file(arrays | {name: spoiled}, tmp_path / "old", header)
        with pytest.raises(store.InputError, match=f"its {name} is not finite"):
            kind.load(tmp_path / "old")


def test_a_probe_that_is_not_finite_is_neither_saved_nor_used(tmp_path):
    broken = replace(PROBE, bias=np.nan, layer=0)
    with pytest.raises(store.InputError, match="its bias is not finite"):
        broken.save(tmp_path / "probe")
    with pytest.raises(store.InputError, match="its bias is not finite"):
        analysis.score(broken, planted.cube(np.ones((4, 1, 2))))


SAVE = """
import sys
import analysis
from tests import planted

cube = planted.pairs(0).assign_coords(text=("prompt", [f"prompt {i}" for i in range(80)]))
analysis.fit_probe(cube.assign_attrs(model="m", dtype="float32"), layer=1).save(sys.argv[1])
"""


@pytest.mark.slow
def test_one_probe_saves_as_the_same_bytes_in_two_processes(tmp_path):
    for seed in "12":  # Each orders the members of a set differently.
        environment = os.environ | {"PYTHONHASHSEED": seed}
        line = [sys.executable, "-c", SAVE, tmp_path / seed]
        subprocess.run(line, check=True, cwd=ROOT, env=environment)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
    assert len(store.Probe.load(tmp_path / "1").fitted_on) == 80


def test_a_probe_is_always_saved_as_the_same_bytes_with_its_fields_in_order(tmp_path):
    for name in "abcd":
        PROBE.save(tmp_path / name)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    assert read_safetensors(tmp_path / "a")[0]["fields"] == (
        '{"bias": 0.5, "layer": 3, "position": "last", "method": "logistic", "label": "label", '
        '"classes": [0, 1], "source": {}, "fitted_on": []}'
    )
