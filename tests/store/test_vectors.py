"""A saved probe gives the numbers that it was saved with, or is refused."""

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
