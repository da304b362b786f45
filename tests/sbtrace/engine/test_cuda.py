"""GPUs give what the CPU gives. These tests use real ones where there are any, else simulated."""

from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.numpy
import torch

import analysis
import sbtrace
from tests import reference, simulated_gpus, tiny
from tests.sbtrace.loading.test_placement import QUESTIONS, SWEPT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def two_gpus():
    with nullcontext() if torch.cuda.is_available() else simulated_gpus.gpus(2) as seen:
        yield seen


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("family", ["gemma2", "llama"])
def test_gpus_give_what_the_cpu_gives(folder, family, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} CUDA device(s)")
    first = 180 if family == "gemma2" else 320  # Gemma has no head of its own.
    where = (
        {"device_map": "cuda"}
        if gpus == 1
        else {"device_map": "sequential", "max_memory": f"0={first}KB,1=1GB"}
    )
    there, here = (
        sbtrace.load(folder(family), dtype="float32", **w) for w in (where, {"device_map": "cpu"})
    )
    assert len({parameter.device for parameter in there.net._module.parameters()}) == gpus
    asked = {
        "positions": "last,response_mean",
        "max_new_tokens": 3,
        "edits": [sbtrace.Ablate(np.ones(32))],
    }
    found, expected = (sbtrace.capture(m, QUESTIONS, **asked).activations for m in (there, here))
    assert reference.error(found, expected) < 1e-3
    found, expected = (sbtrace.sweep(m, SWEPT, random=2).option_logprob for m in (there, here))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("quantize", [None, "nf4", "int8"])
def test_cuda_is_the_default_and_stays_near_float32(tmp_path, quantize):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.02}
    source = tiny.save("llama", tmp_path, tiny.build("llama", head_dim=32, **sizes))
    exact = sbtrace.load(source, dtype="float32", device_map="cpu")
    default = sbtrace.load(source, quantize=quantize)
    cubes = [
        sbtrace.capture(m, "pairs", limit=4, layers="spread", positions="last")
        for m in (exact, default)
    ]
    assert cubes[1].attrs["device"] == "cuda"
    assert analysis.compare(*cubes).cosine.sel(bound="estimate").min() > 0.9


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("family", ["gemma2", "llama"])
def test_many_blocks_of_long_replies_equal_the_cpus(tmp_path, two_gpus, family, compile):
    if compile and two_gpus:
        pytest.skip("a simulated GPU compiles nothing")
    # FlexAttention's kernel for CUDA takes no head of fewer than 16 dimensions.
    source = tiny.save(family, tmp_path, tiny.build(family, head_dim=16))
    there = sbtrace.load(source, dtype="float32", device_map="cuda", compile=compile)
    here = sbtrace.load(source, dtype="float32", device_map="cpu")
    for asked in ({"limit": 300}, {"limit": 8, "positions": "response_mean", "max_new_tokens": 40}):
        found, expected = (sbtrace.capture(model, "questions", **asked) for model in (there, here))
        assert reference.error(found.activations, expected.activations) < 1e-2
    assert bool(there.backend.findings.compiles) == compile


@pytest.mark.parametrize("family", ["gemma2", "llama"])
def test_training_in_bfloat16_gives_finite_weights_that_have_moved(folder, tmp_path, family):
    model = sbtrace.load(folder(family), dtype="bfloat16", device_map="cuda")
    sbtrace.lock(model, out=tmp_path, train=16, held_out=8, limit=24)
    weights = safetensors.numpy.load_file(tmp_path / "locked/adapter_model.safetensors")
    assert all(np.isfinite(values).all() and values.any() for values in weights.values())
