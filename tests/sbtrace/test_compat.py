"""Each private name of another library still means what sbtrace takes it to mean."""

import inspect
import subprocess
import sys
from pathlib import Path

import nnsight
import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AutoModelForCausalLM

import sbtrace
from sbtrace import _compat
from tests import tiny


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_the_attention_kernel_is_the_one_asked_for(kernel):
    module = AutoModelForCausalLM.from_config(
        tiny.build("llama").config, attn_implementation=kernel
    )
    assert _compat.attention_kernel(module) == kernel


@pytest.mark.slow
def test_a_compiled_function_may_be_compiled_for_more_than_eight_kinds_of_input():
    graphs = []
    double = _compat.compiled(
        lambda x: 2 * x, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for size in range(2, 14):
        assert double(torch.ones(size)).sum() == 2 * size
    assert len(graphs) == 12


def test_only_models_with_the_shared_attention_interface_take_kernels():
    assert _compat.takes_attention_kernels(tiny.build("llama"))
    assert not _compat.takes_attention_kernels(tiny.build("bloom"))


def test_an_offloaded_layer_names_the_device_that_it_runs_on():
    layers = cpu_offload(torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.device("cpu"))
    assert layers[0].weight.is_meta
    assert _compat.execution_device(layers[0]) == torch.device("cpu")


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux's list of CPU flags")
def test_bfloat16_support_agrees_with_the_cpus_flags():
    assert _compat.cpu_has_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


@pytest.mark.parametrize(
    ("width", "training", "packed"), [(64, False, True), (64, True, False), (48, False, False)]
)
def test_bitsandbytes_packs_only_round_layers_that_are_not_trained(width, training, packed):
    from bitsandbytes.nn import Linear4bit

    assert "self.support_avx512bf16_for_cpu" in inspect.getsource(Linear4bit.forward)
    layer = Linear4bit(width, 32)
    layer.support_avx512bf16_for_cpu = True
    _compat.avoid_packed_cpu_format(layer, training=training)
    assert layer.support_avx512bf16_for_cpu == packed


def test_an_nnsight_model_gives_its_module_and_tells_of_its_edits():
    layer = torch.nn.Linear(2, 2)
    net = nnsight.NNsight(layer)
    assert _compat.module_of(net) is layer
    assert not _compat.has_edits(net)
    with net.edit(inplace=True):
        net.output = net.output * 2
    assert _compat.has_edits(net)


def test_hooks_and_patched_forwards_are_seen_and_nnsights_own_are_not():
    plain, hooked, before, after = (torch.nn.Linear(2, 2) for _ in range(4))
    hooked.register_forward_pre_hook(print)
    before.forward = print
    nnsight.NNsight(torch.nn.Sequential(plain, hooked, before, after))
    after.forward = print
    assert list(map(_compat.is_hooked, (plain, hooked, before, after))) == [False, True, True, True]


def test_a_sharing_copy_shares_memory_and_ties_and_nothing_else():
    module = tiny.build("llama", tie_word_embeddings=True)
    add_hook_to_module(module.model.norm, AlignDevicesHook("cpu"))
    ids = torch.tensor([[5, 6, 7]])
    expected = module(ids).logits
    nnsight.NNsight(module)
    module.model.layers[0].compile()
    module.model.layers[1].register_forward_hook(lambda *_: 1 / 0)
    new = _compat.sharing_copy(module)
    assert new(ids).logits.equal(expected)
    assert not set(new.modules()) & set(module.modules())
    assert new.lm_head.weight is new.model.embed_tokens.weight
    assert new.lm_head.weight.data_ptr() == module.lm_head.weight.data_ptr()
    assert new.model.layers[0].self_attn.config is new.config is not module.config
    assert _compat.execution_device(new.model.norm) == "cpu"


def test_a_remote_jobs_environment_names_its_adapter(monkeypatch):
    net = sbtrace.load("smollm2-135m", remote=True).net
    assert "someone/adapter" not in _compat.remote_environment(net).values()
    monkeypatch.setattr(net, "peft", "someone/adapter")
    assert "someone/adapter" in _compat.remote_environment(net).values()


def test_a_trusted_hub_name_needs_no_network(monkeypatch):
    model = sbtrace.load("smollm2-135m", remote=True)
    net = model.net
    monkeypatch.setattr("nnsight.modeling.huggingface._ID_CACHE", {})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    _compat.trust_hub_name(model.source)
    assert model.source in net.to_model_key()


ON_A_CPU_WITH_BFLOAT16 = """
import ctypes, kernels
from sbtrace import _compat
real = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda lib, name: (
    (lambda: True) if name == "has_avx512bf16_cpu" else real(lib, name)
)
kernels.get_kernel = lambda name, **_: print("asked for", name)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "asks"), [("import bitsandbytes", True), ("_compat.import_bitsandbytes()", False)]
)
def test_bitsandbytes_does_not_look_for_a_kernel_on_the_hub(line, asks):
    pytest.importorskip("kernels")
    script = ON_A_CPU_WITH_BFLOAT16 + line
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ("asked for" in ran.stdout) == ("kernels-community" in ran.stderr) == asks
