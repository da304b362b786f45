"""Every command that runs a model, on one and on two simulated GPUs."""

import json

import pytest

import analysis
import sbtrace
import store
from tests import reference, tiny
from tests.simulated_gpus import gpus

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("count", [1, 2])]

# The blocks outweigh the embeddings, so that an even share of the weights has some of them.
SIZES = {"hidden_size": 64, "intermediate_size": 1024, "head_dim": 16, "num_hidden_layers": 3}
SIZES |= {"initializer_range": 0.02, "max_position_embeddings": 1024}
FEW = ["--limit", 16, "--max-new-tokens", 2]
GAME = ["--limit", 24, "--held-out", 8]
SEARCH = ["--shots", 1, "--noise-scales", 0.1, "--noise-seeds", 1, "--learning-rates", 0.001]


@pytest.fixture
def on_gpus(command, count, tmp_path, monkeypatch):
    """Runs a command on a family's model, and returns its JSON."""
    monkeypatch.setattr("sbtrace.tuning.subject.STEPS", 1)

    def run(family, name, *flags):
        if not (source := tmp_path / family).exists():
            tiny.save(family, source, tiny.build(family, **SIZES))
        placed = ["--model", source, "--dtype", "bfloat16", *["--device-map", "auto"] * (count - 1)]
        with gpus(count) as seen:
            code, out, err = command(name, *placed, *flags, "--json")
        assert code == 0 or (name == "lock" and out), err  # A random model's lock does not take.
        assert len(seen.peak) == count
        assert max(seen.peak.values()) < 2**26
        return json.loads(out)

    return run


@pytest.mark.parametrize("family", tiny.PUBLISHED)
def test_extract_gives_the_cpus_values_in_each_form(on_gpus, family, tmp_path):
    for quantize in (None, "nf4", "int8"):
        out, flags = tmp_path / f"{quantize}.zarr", ["--quantize", quantize] * bool(quantize)
        on_gpus(family, "extract", "--prompts", "pairs", "--limit", 2, "--out", out, *flags)
        here = sbtrace.load(tmp_path / family, dtype="bfloat16", quantize=quantize)
        cube, expected = store.open(out), sbtrace.capture(here, "pairs", limit=2)
        assert (cube.attrs["device"], cube.attrs["quantization"]) == ("cuda", quantize or "none")
        assert reference.error(cube.activations, expected.activations) < 0.05


@pytest.mark.parametrize("family", tiny.PUBLISHED)
def test_check_sweep_and_lock(on_gpus, family, tmp_path):
    checked = on_gpus(family, "check", *FEW, *SEARCH, "--out", tmp_path / "check")
    assert checked["finding"] == "underpowered"
    few_runs = ["--layers", 1, "--random", 1, "--strengths", 1]
    on_gpus(family, "sweep", *FEW, *few_runs, "--out", tmp_path / "sweep.zarr")
    assert store.open(tmp_path / "sweep.zarr").divergence[1:].max() > 0
    on_gpus(family, "lock", "--limit", 8, "--epochs", 1, "--out", tmp_path / "lock")
    assert store.open(tmp_path / "lock/locked.zarr").attrs["device"] == "cuda"


def test_the_other_commands(on_gpus, tmp_path):
    cube, probe = tmp_path / "pairs.zarr", tmp_path / "probe.safetensors"
    on_gpus("llama", "extract", "--prompts", "pairs", "--limit", 12, "--out", cube)
    analysis.fit_probe(store.open(cube), layer=1).save(probe)
    asked = {
        "score": [probe, "--prompts", "pairs", "--limit", 2],
        "elicit": FEW,
        "audit": FEW,
        "unlock": [*FEW, *SEARCH, "--try", "finetune"],
        "game": [*GAME, "--players", 2, "--teaching", 1, "--steps", 1, "--try", "noise"],
    }
    for name, flags in asked.items():
        folder = "--keep" if name == "score" else "--out"
        assert on_gpus("llama", name, *flags, folder, tmp_path / name)
