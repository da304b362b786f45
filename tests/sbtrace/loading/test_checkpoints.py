"""A checkpoint's identity, and checkpoints that are quantized, damaged or wrongly placed."""

import importlib.util
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import sbtrace
import store
from sbtrace.loading import checkpoint as checkpoints
from sbtrace.loading import quantization
from tests import reference, tiny
from tests.paths import ROOT


@pytest.fixture
def checkpoint(folder, tmp_path):
    return shutil.copytree(folder("llama"), tmp_path / "model")


def label(checkpoint, **settings):
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def test_what_sbtrace_saves_beside_the_weights_is_no_part_of_the_model(checkpoint):
    before = sbtrace.load(checkpoint).revision
    for kind in (store.Probe, store.Direction, store.Alignment):
        name = f"{kind.kind}.safetensors"
        kind.load(ROOT / "tests/stored/1" / name).save(checkpoint / name)
    assert sbtrace.load(checkpoint).revision == before
    safetensors.torch.save_file({"weight": torch.ones(1)}, checkpoint / "more.safetensors")
    assert sbtrace.load(checkpoint).revision != before


def test_a_large_file_is_hashed_once_and_again_after_any_change(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints.constants, "HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(checkpoints, "LARGE", 1)
    monkeypatch.setattr(checkpoints, "SETTLED", -1)
    file, read, hashing = tmp_path / "weights", [], checkpoints.hashlib.file_digest
    monkeypatch.setattr(
        checkpoints.hashlib, "file_digest", lambda *a: read.append(a) or hashing(*a)
    )
    file.write_bytes(b"one")
    before = file.stat()
    assert checkpoints.file_digest(file) == checkpoints.file_digest(file)
    assert len(read) == 1
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(b"two")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would
    assert checkpoints.file_digest(file) == checkpoints.hashlib.sha256(b"two").digest()


def test_weights_that_are_cut_short_are_called_damaged(checkpoint):
    weights = checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:9000])
    with pytest.raises(sbtrace.InputError, match=r"damaged.*copy it again"):
        sbtrace.capture(checkpoint, "pairs", limit=1)


@pytest.mark.parametrize(
    ("options", "option"),
    [({"max_memory": "99=1GB"}, "max_memory"), ({"device_map": "cuda:99"}, "device_map")],
)
def test_a_gpu_that_is_not_there_is_named(folder, options, option):
    with pytest.raises(sbtrace.InputError, match=f"no cuda:99.*Change `{option}=`"):
        sbtrace.capture(sbtrace.load(folder("llama"), **options), limit=1)


@pytest.mark.parametrize(
    ("method", "library"),
    [("awq", "gptqmodel"), ("gptq", "optimum"), ("compressed-tensors", "compressed_tensors")],
)
def test_a_quantized_checkpoint_names_the_library_that_it_needs(checkpoint, method, library):
    if importlib.util.find_spec(library):
        pytest.skip(f"{library} is installed")
    label(checkpoint, quant_method=method, bits=4)
    model = sbtrace.load(checkpoint)
    assert model.settings["quantization"] == f"as stored ({method})"
    named = library.replace("_", ".")
    with pytest.raises(sbtrace.InputError, match=f'{named}.*`quantize="nf4"`'):
        sbtrace.capture(model, "pairs", limit=1)


def test_an_unknown_quantization_is_not_loaded_as_plain_weights(checkpoint):
    label(checkpoint, quant_method="home-made")
    with pytest.raises(sbtrace.InputError, match=r"does not know \(home-made\)"):
        sbtrace.load(checkpoint)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU keeps FP8 packed")
def test_a_checkpoint_that_is_unpacked_on_loading_is_recorded_as_it_runs(
    checkpoint, monkeypatch, caplog
):
    module, saved = tiny.build("llama").requires_grad_(False), {}
    for name, value in module.state_dict().items():
        saved[name] = value
        if "proj" in name:
            saved[name] = (value * 4).to(torch.float8_e4m3fn)
            saved[f"{name}_scale_inv"] = torch.full([size // 16 for size in value.shape], 0.25)
            value.copy_(saved[name].float() / 4)
    safetensors.torch.save_file(saved, checkpoint / "model.safetensors")
    label(checkpoint, quant_method="fp8", weight_block_size=[16, 16])
    model = sbtrace.load(checkpoint, dtype="float32")
    cube = sbtrace.capture(model, pd.DataFrame({"text": ["Hello."]}), raw=True, positions="last")
    assert (cube.attrs["dtype"], cube.attrs["quantization"]) == ("float32", "none")
    expected = reference.run(module, model.tokenizer.encode("Hello."))[0][:, -1]
    assert reference.error(cube.activations[0, :, 0], expected) < 1e-4

    # AWQ and FBGEMM change the dtype in this way, on a GPU.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "update_dtype", lambda *_: torch.bfloat16)
    cube = sbtrace.capture(sbtrace.load(checkpoint, dtype="float32"), limit=1)
    assert cube.attrs["dtype"] == "bfloat16"
    assert "compute in bfloat16, not float32" in caplog.text


@pytest.mark.parametrize(("dtype", "held"), [("bfloat16", "none"), ("float32", "nf4")])
def test_a_model_that_loads_otherwise_than_predicted_is_refused(dtype, held):
    with pytest.raises(sbtrace.InputError, match="was expected"):
        quantization.verify("tiny", tiny.build("llama"), dtype, held)


@pytest.mark.slow
def test_a_checkpoint_stored_in_int8_sweeps_just_as_quantize_int8_does(tmp_path):
    module = tiny.build("qwen2")
    module.model.layers[2].input_layernorm.weight.data[:4] = 5  # outliers, which int8 sets apart
    plain = tiny.save("qwen2", tmp_path / "plain", module)
    packed = AutoModelForCausalLM.from_pretrained(
        plain, quantization_config=BitsAndBytesConfig(load_in_8bit=True)
    )
    stored = sbtrace.load(tiny.save("qwen2", tmp_path / "int8", packed))
    asked = {"limit": 4, "layers": 1, "random": 2, "edits": "add", "max_new_tokens": 1}
    found, expected = (
        sbtrace.sweep(model, **asked).option_logprob
        for model in (stored, sbtrace.load(plain, quantize="int8"))
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("prompts", ["questions", "sums"])
def test_under_int8_a_prompt_gets_what_it_gets_alone(tmp_path, prompts):
    module = tiny.build("qwen2")
    module.model.layers[1].input_layernorm.weight.data[:8] = 3  # outliers in some tokens only
    model = sbtrace.load(tiny.save("qwen2", tmp_path / "model", module), quantize="int8")
    table = sbtrace.read_prompts(prompts, limit=3)
    asked = {"layers": 3, "positions": "last,response_mean", "max_new_tokens": 2}
    together, alone = (sbtrace.capture(model, some, **asked) for some in (table, table[:1]))
    np.testing.assert_array_equal(together.activations[:2], alone.activations)
