"""What sbtrace does for a GPU's sake, tried on the CPU."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr
from transformers import AutoModelForCausalLM

import sbtrace
from sbtrace.engine import compiling, memory
from sbtrace.engine.backend import Backend
from sbtrace.loading import placement
from sbtrace.recording import blocks, layout
from store.disk import ledger
from store.disk.folder import Folder
from store.disk.writer import Writer
from tests import reference, tiny
from tests.simulated_gpus import gpus

REPLIES = {"limit": 3, "positions": "last,response_mean,response_last", "max_new_tokens": 4}


@pytest.fixture
def gpu(monkeypatch):
    """Makes torch report one GPU of this size and compute capability."""

    def pretend(gibibytes, capability):
        properties = SimpleNamespace(total_memory=gibibytes * 2**30)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    return pretend


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float32"), ((9, 0), "bfloat16")])
def test_bfloat16_is_chosen_only_on_a_gpu_that_has_it(gpu, capability, dtype):
    gpu(16, capability)
    assert placement.fitting_dtype("cuda", torch.bfloat16, 8 * 10**9) == dtype
    assert placement.fitting_dtype("cuda:0", torch.bfloat16, 10**8) == dtype


def test_no_kernel_is_fetched_and_cudnn_is_not_offered(folder, monkeypatch):
    load, attend = (
        AutoModelForCausalLM.from_pretrained,
        torch.nn.functional.scaled_dot_product_attention,
    )
    fetches, offered = [], []

    def loading(*arguments, **options):
        fetches.append(options.get("use_kernels"))
        return load(*arguments, **options)

    def attending(*arguments, **options):
        offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", loading)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attending)
    sbtrace.capture(folder("llama"), **REPLIES)
    assert fetches == [False]
    assert set(offered) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_running_out_of_memory_while_loading_names_the_remedy(folder, monkeypatch):
    def loading(*_arguments, **_options):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", loading)
    with pytest.raises(sbtrace.InputError, match=r'Memory ran out while .* `quantize="nf4"`'):
        sbtrace.capture(folder("llama"), "pairs", limit=1)


def test_an_overflow_in_int8_does_not_advise_another_dtype(folder):
    model = sbtrace.load(folder("llama"), quantize="int8", dtype="bfloat16")
    with pytest.raises(sbtrace.InputError, match=r'not finite.*Use `quantize="nf4"`'):
        sbtrace.capture(model, "pairs", limit=1, edits=[sbtrace.Add(np.full(32, 1e30), 0, 1e30)])


def test_replies_are_read_as_they_are_written_and_not_a_second_time(model):
    run = sbtrace.capture(
        model("llama"), ["Say hello.", "Hi there."], positions="response_mean", raw=True
    ).encoding["run"]
    assert run["tokens_computed"] == run["tokens"] - 1 + 2 * 24  # They share one token.


def test_blocks_that_overlap_give_the_same_cube(model, monkeypatch, tmp_path):
    expected, threads = sbtrace.capture(model("llama"), "pairs"), set()
    run = type(model("llama").backend).run

    def noting(*arguments):
        threads.add(threading.current_thread())
        return run(*arguments)

    monkeypatch.setattr(blocks, "_overlaps", lambda _plan: True)
    monkeypatch.setattr(type(model("llama").backend), "run", noting)
    xr.testing.assert_identical(sbtrace.capture(model("llama"), "pairs", out=tmp_path), expected)
    assert len(threads - {threading.current_thread()}) == 2


def test_blocks_follow_the_device_of_the_worker_and_not_of_the_client(model, monkeypatch, tmp_path):
    def block_size(name):
        sbtrace.capture(model("llama"), "pairs", layers=0, out=tmp_path / name)
        return ledger.read_manifest(Folder(tmp_path / name))["settings"]["block_size"]

    assert block_size("here") == 64
    theirs = model("llama").environment | {"device": "cuda"}
    monkeypatch.setattr(sbtrace.Model, "environment", theirs)
    assert block_size("there") == 144


def test_nothing_is_compiled_unless_that_is_asked_for(folder, monkeypatch):
    with gpus():
        model = sbtrace.load(folder("llama"))
        monkeypatch.setattr(model.skeleton, "num_parameters", lambda: 10**15)
        monkeypatch.setattr(placement, "weight_bytes", lambda *_: 1)
        sbtrace.capture(model, "pairs", limit=1)
    assert model.backend.findings.compiles is None


@pytest.mark.slow
def test_a_run_resumes_with_the_sizes_it_began_with(model, monkeypatch, tmp_path):
    expected, write = sbtrace.capture(model("llama"), "pairs"), Writer.write

    def interrupted(writer, index, values):
        write(writer, index, values)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "write", interrupted)
        sbtrace.capture(model("llama"), "pairs", out=tmp_path)
    monkeypatch.setattr(layout, "_BLOCK_PROMPTS", 10)
    monkeypatch.setattr(memory, "BATCH_TOKENS", 100)
    resumed = sbtrace.capture(model("llama"), "pairs", out=tmp_path)
    assert resumed.encoding["run"]["prompts_computed"] == expected.sizes["prompt"] - 64
    xr.testing.assert_identical(resumed, expected)


@pytest.mark.slow
def test_compiled_blocks_and_flex_attention_give_the_same_cube(tmp_path):
    source = tiny.save("gemma2", tmp_path, tiny.build("gemma2", head_dim=16))
    plain, fused = (sbtrace.load(source, dtype="float32", compile=way) for way in (False, True))
    edits = [sbtrace.Add(np.ones(32), 1)]
    found, expected = (sbtrace.capture(m, "pairs", limit=8, edits=edits) for m in (fused, plain))
    assert fused.backend.findings.compiles
    assert plain.backend.findings.compiles is None
    assert reference.error(found.activations, expected.activations) < 1e-3


def runs_out_of_memory(_stream, **_options):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda stream, **_: stream * 0 + 1, "values changed"),
        (lambda stream, **_: stream * None, "unsupported"),
        (runs_out_of_memory, "CUDA out of memory"),
    ],
)
def test_a_compiled_model_that_fails_its_check_is_not_used(
    folder, model, monkeypatch, caplog, block, message
):
    monkeypatch.setattr(Backend, "compiled_blocks", [block] * 4)
    monkeypatch.setattr(compiling, "Flex", compiling.Tiles)
    found = sbtrace.capture(
        sbtrace.load(folder("llama"), dtype="float32", compile=True), "pairs", limit=2
    )
    np.testing.assert_array_equal(
        found.activations, sbtrace.capture(model("llama"), "pairs", limit=2).activations
    )
    assert f"without being compiled ({message}" in caplog.text
