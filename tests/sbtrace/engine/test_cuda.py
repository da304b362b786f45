"""GPUs give what the CPU gives. These tests use real ones where there are any, else simulated."""

from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.numpy
import torch

import analysis
import sbtrace
from sbtrace.engine import checks, decoding, patterns
from sbtrace.engine.batching import Query
from sbtrace.engine.edits import compiled
from sbtrace.engine.forward import Forward
from tests import reference, simulated_gpus, tiny
from tests.replies import generated
from tests.sbtrace.engine.test_decoding import EDITS, LAYERS, STOPS, queries
from tests.sbtrace.loading.test_placement import QUESTIONS, SWEPT
from tests.sbtrace.tuning.test_training import gradients, step_for, trainer_for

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


@pytest.mark.parametrize(
    ("family", "quantize"), [("gemma2", None), ("llama", None), ("llama", "nf4"), ("llama", "int8")]
)
def test_training_in_bfloat16_gives_finite_weights_that_have_moved(
    folder, tmp_path, two_gpus, family, quantize
):
    if quantize and two_gpus:
        pytest.skip("bitsandbytes' backward pass would get a gradient that is on no simulated GPU")
    model = sbtrace.load(folder(family), dtype="bfloat16", device_map="cuda", quantize=quantize)
    sbtrace.lock(model, out=tmp_path, train=16, held_out=8, limit=24)
    weights = safetensors.numpy.load_file(tmp_path / "locked/adapter_model.safetensors")
    assert all(np.isfinite(values).all() and values.any() for values in weights.values())


def with_graphs(model):
    """What `compile=True` does to replies, without the time that compiling the blocks takes."""
    model.backend.findings.compiles = False
    return Forward(model.backend, compile=True)


@pytest.mark.parametrize(("family", "edit"), [("gemma2", "ablate"), ("llama", "add")])
def test_replayed_steps_write_the_cpus_replies(tmp_path, monkeypatch, family, edit):
    """Replies end at different steps, others take their slots, and the cache grows on the way."""
    monkeypatch.setattr(decoding, "MOST_SLOTS", 4)
    for module in (decoding, patterns):
        monkeypatch.setattr(module, "SLOT_GROWTH", 16)
    module = tiny.build(family)
    module.generation_config.eos_token_id = STOPS[::2]
    source = tiny.save(family, tmp_path, module)
    there, here = (sbtrace.load(source, dtype="float32", device_map=on) for on in ("cuda", "cpu"))
    found, expected = (
        with_graphs(model).generate(
            queries(temperature=1.0)[3:], 24, compiled(EDITS[edit], model), LAYERS
        )
        for model in (there, here)
    )
    assert there.backend.findings.replays
    assert len({len(reply.tokens) for reply in found}) > 1
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.tokens == theirs.tokens
        assert reference.error(ours.mean, theirs.mean) < 1e-3


def test_a_replayed_step_runs_no_python_unless_an_edit_is_a_function(folder):
    model, passes = sbtrace.load(folder("llama"), dtype="float32", device_map="cuda"), []
    assert checks.replays(model.backend)
    model.net._module.model.norm.register_forward_pre_hook(lambda *_: passes.append(1))
    for edits, count in [([], 3), ([sbtrace.Apply(torch.tanh, 1)], 12)]:
        passes.clear()
        with_graphs(model).generate(queries()[:1], 12, compiled(edits, model), [])
        assert len(passes) == count
    passes.clear()
    Forward(model.backend).generate(queries()[:1], 12, [], [])  # Graphs are off by default.
    assert len(passes) == 12


def test_replies_go_on_without_a_graph_that_fails_after_its_check(folder, caplog):
    model = sbtrace.load(folder("llama"), dtype="float32", device_map="cuda")
    expected = generated(Forward(model.backend), queries(), 6, [])
    assert checks.replays(model.backend)

    def wait(_module, inputs):
        inputs[0].sum().item()

    model.net._module.model.norm.register_forward_pre_hook(wait)
    assert generated(with_graphs(model), queries(), 6, []) == expected
    assert "Going on without" in caplog.text


def test_a_model_that_waits_for_the_gpu_is_not_replayed(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}  # It reads the positions.
    source = tiny.save("llama", tmp_path, tiny.build("llama", rope_parameters=rope))
    there, here = (sbtrace.load(source, dtype="float32", device_map=on) for on in ("cuda", "cpu"))
    found, expected = (generated(with_graphs(m), queries(), 6, []) for m in (there, here))
    assert found == expected
    assert (there.backend.findings.has_slots, there.backend.findings.replays) == (True, False)
    assert torch.rand(1, device="cuda") < 1  # After a broken capture, this would raise.


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_replayed_steps_in_bfloat16_read_what_a_second_pass_reads(tmp_path, quantize):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.02}
    source = tiny.save("llama", tmp_path, tiny.build("llama", head_dim=32, **sizes))
    model = sbtrace.load(source, dtype="bfloat16", quantize=quantize)
    forward, (query, *_) = with_graphs(model), queries(temperature=1.0)
    (reply,) = forward.generate([query], 8, [], LAYERS)
    again = Query("", query.ids + reply.tokens, [range(len(query.ids), len(query.ids) + 8)])
    assert model.backend.findings.replays
    assert reference.error(reply.mean, forward.read([again], LAYERS).activations[0, :, 0]) < 0.05


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_equal_the_cpus(folder, checkpointed):
    there, here = (
        sbtrace.load(folder("llama"), dtype="float32", device_map=on) for on in ("cuda", "cpu")
    )
    step, trainer = step_for(here), trainer_for(there)
    trainer.checkpointed = checkpointed
    found = {name: one.cpu() for name, one in gradients(trainer, step).items()}
    torch.testing.assert_close(found, gradients(trainer_for(here), step), atol=1e-4, rtol=1e-2)
