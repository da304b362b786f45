"""Quantized and offloaded models, and those that do not fit."""

import inspect
import json
import re
from dataclasses import asdict, replace
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import errors
from transformers import AutoConfig

import analysis
import sbtrace
from sbtrace.loading import checkpoint, placement
from tests import planted, reference, tiny
from tests.paths import public
from tests.reference import hooked

QUESTIONS = pd.DataFrame({"text": ["Red?", "Blue?"], "options": [["x", "y"]] * 2, "answer": "A"})
SMALL_SWEEP = {
    "layers": 27,
    "strengths": [2],
    "edits": "add",
    "random": 0,
    "max_new_tokens": 1,
    "raw": True,
}
SWEPT = [QUESTIONS, pd.DataFrame({"text": ["Hello."], "set": "neutral"})]


@pytest.mark.parametrize(
    "options, cosine, gap",
    [
        ({"quantize": "nf4"}, 0.9, 0.3),
        ({"quantize": "int8"}, 0.98, 0.3),
        ({"max_memory": "cpu=200MB"}, 0.99999, 1e-3),
    ],
    ids=["nf4", "int8", "disk"],
)
@pytest.mark.slow
def test_smollm2_extracts_and_sweeps_in_each_form(smol, options, cosine, gap):
    small = sbtrace.load("smollm2-135m", dtype="float32", **options)
    cubes = [
        sbtrace.capture(m, "pairs", limit=2, layers="spread", positions="last", raw=True)
        for m in (smol, small)
    ]
    assert analysis.compare(*cubes).cosine.sel(bound="estimate").min() > cosine
    if "quantize" in options:
        assert reference.error(cubes[1].activations, cubes[0].activations) > 1e-3
        assert cubes[1].attrs["quantization"] == options["quantize"]
    else:
        assert "disk" in small.net._module.hf_device_map.values()
    swept = sbtrace.sweep(small, SWEPT, **SMALL_SWEEP)
    module, ids = small.net._module, small.tokenizer.encode(swept.rendered.values[0])
    for run, edits in enumerate([[], [sbtrace.Add(swept.vectors.values[0], 27, 2.0)]]):
        with hooked(module, edits):
            expected = reference.run(module, ids)[1][-1, swept.option_token]
        np.testing.assert_allclose(swept.option_logprob[run, 0], expected, atol=gap)
    assert (swept.option_logprob[0, 0] != swept.option_logprob[1, 0]).all()


def test_a_model_that_is_wholly_on_disk_gives_the_same_values(folder, model):
    offloaded = sbtrace.load(folder("gemma2"), max_memory="cpu=1KB")
    asked = {
        "positions": "last,response_mean",
        "max_new_tokens": 2,
        "edits": [sbtrace.Ablate(np.ones(32))],
    }
    found, expected = (sbtrace.capture(m, QUESTIONS, **asked) for m in (offloaded, model("gemma2")))
    assert all(parameter.is_meta for parameter in offloaded.net._module.parameters())
    assert reference.error(found.activations, expected.activations) < 1e-4


def test_a_model_too_large_is_refused_before_its_weights_are_looked_for(tmp_path, monkeypatch):
    AutoConfig.from_pretrained(
        public("families/gemma-2-9b-it/config.base-model.json")
    ).save_pretrained(tmp_path)
    tiny.tokenizer("gemma2").save_pretrained(tmp_path)
    monkeypatch.setattr(placement, "free_bytes", lambda *_: 8e9)
    with pytest.raises(
        sbtrace.InputError,
        match=r'needs 18\.5 GB.* with `quantize="nf4"` \(6\.5 GB\), or `device_map=',
    ):
        sbtrace.capture(tmp_path, "pairs", limit=1)


@pytest.mark.parametrize(
    "kind, advice",
    [
        (errors.GatedRepoError, "Accept its licence.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, "Did you mean gemma-2-9b"),
        (errors.HfHubHTTPError, "did not hand it over"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(monkeypatch, kind, advice):
    def refuse(*_args, **_kwargs):
        raise kind(
            "No.", response=httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1"))
        )

    monkeypatch.setattr(checkpoint, "hf_hub_download", refuse)
    with pytest.raises(sbtrace.InputError, match=advice):
        sbtrace.load("gema-2-9b")


def test_garbage_is_collected_only_where_memory_has_to_be_freed(folder, monkeypatch):
    collections = []
    monkeypatch.setattr(placement.gc, "collect", lambda: collections.append(1))
    model = sbtrace.load(folder("llama"), device_map="cpu")
    model.unload()
    sbtrace.capture(model, "pairs", limit=1)
    assert not collections
    model.unload()
    assert len(collections) == 1

    def memory():
        """There is room for the model only after a second collection."""
        return SimpleNamespace(available=10**9 * (len(collections) - 1))

    monkeypatch.setattr(placement.psutil, "virtual_memory", memory)
    model.net  # noqa: B018
    assert len(collections) == 2


def test_a_models_options_load_it_again(folder, tmp_path):
    model = sbtrace.load(folder("llama"), dtype=torch.bfloat16, max_memory="cpu=1GB")
    again = sbtrace.load(model.source, **asdict(model.options))
    assert {again.options} == {model.options}
    assert again.dtype == "bfloat16"
    assert replace(model.options, adapter=str(tmp_path)).sharded
    assert inspect.signature(sbtrace.load).parameters.keys() > asdict(model.options).keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float64}, "`dtype=` cannot be 'float64'"),
        ({"deadline": 0}, "`deadline=` must be a number, above 0"),
        ({"device_map": "gpu"}, "`device_map=` cannot be 'gpu'"),
        ({"device_map": "cpu", "max_memory": "1GB"}, 'with `device_map="auto"`'),
    ],
)
def test_a_wrong_option_is_named(folder, options, message):
    with pytest.raises(sbtrace.InputError, match=message):
        sbtrace.load(folder("llama"), **options)


def test_memory_limits_are_read():
    assert placement.memory_limits("0=1.5GiB, cpu:2gb") == {0: 1.5 * 2**30, "cpu": 2 * 10**9}
    with pytest.raises(sbtrace.InputError, match="Write it like"):
        placement.memory_limits("lots")


def test_compare_measures_each_layer(command, tmp_path):
    values = np.tile([[[3.0, 4], [1, 0]]], (6, 1, 1))
    changed = values * np.array([[1.1, 1.1], [0, 0]]) + [[0, 0], [0, 1]]
    for name, array, choices in (("a", values, "AAAAAA"), ("b", changed, "AAABBB")):
        planted.cube(array, item_id=range(6), choice=list(choices)).to_zarr(
            tmp_path / name, zarr_format=2
        )
    result = json.loads(command("compare", tmp_path / "a", tmp_path / "b", "--json")[1])
    found = [row[name]["estimate"] for row in result["layers"] for name in ("cosine", "error")]
    assert found == pytest.approx([1, 0.1, 0, 2**0.5])
    said = command("compare", tmp_path / "a", tmp_path / "b")[1]
    assert re.search(r"50\.0%.* of the answers are the same", said)


def test_a_checkpoint_that_is_quantized_already_is_labelled_so(tmp_path):
    module = tiny.build("llama")
    module.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    module.config.save_pretrained(tmp_path)
    tiny.tokenizer("llama").save_pretrained(tmp_path)
    assert sbtrace.load(tmp_path).settings["quantization"] == "as stored (bitsandbytes)"
    with pytest.raises(sbtrace.InputError, match="quantized already"):
        sbtrace.load(tmp_path, quantize="int8")
