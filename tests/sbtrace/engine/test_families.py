"""Families that are built unlike Llama give what plain transformers gives, or are refused."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from bitsandbytes.nn import Linear4bit
from transformers import AutoConfig, AutoModelForImageTextToText

import sbtrace
from sbtrace import Ablate, Add
from sbtrace.engine.batching import Query
from sbtrace.engine.forward import Forward
from sbtrace.loading import spec
from tests import reference, tiny
from tests.replies import generated

R = np.random.default_rng(0).normal(size=32)
QUESTIONS = pd.DataFrame(
    {"text": ["Red?", "Count: " + "7, " * 12 + "and?"], "options": [["x", "y"]] * 2, "answer": "A"}
)
WINDOWED = {
    **tiny.GROUPED,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
LINEAR = {
    **tiny.GROUPED,
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
LOOPED = {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
OPT = {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}
TEXT = {
    "opt": OPT,  # Its MLP is two bare layers, on a flattened stream.
    "lfm2": {**tiny.GROUPED, "layer_types": ["conv", "full_attention"] * 2},
    "gemma4_text": {  # Its last blocks reuse the keys and values of earlier ones.
        **WINDOWED,
        **{"global_head_dim": 8, "num_kv_shared_layers": 2},
        **{"vocab_size_per_layer_input": 900, "hidden_size_per_layer_input": 8},
    },
    "gpt_neox": {"intermediate_size": 48},  # Attention and the MLP run in parallel.
    "granitemoeshared": {**tiny.GROUPED, "num_local_experts": 4, "shared_intermediate_size": 16},
}
# Each tower is as deep as its language model.
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4}
TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
MULTIMODAL = {
    "gemma3": (WINDOWED, TOWER),
    "mistral3": (tiny.GROUPED, TOWER),  # It has no class for text alone.
    "qwen3_5": (LINEAR, {"hidden_size": 16, "intermediate_size": 16, "depth": 4, "num_heads": 2}),
}


def build(family):
    if family in TEXT:
        module = tiny.build(family, **TEXT[family])
    else:
        text, tower = MULTIMODAL[family]
        text = {**tiny.SIZES, **text, "vocab_size": 900, "eos_token_id": 2}
        config = AutoConfig.for_model(family, text_config=text, vision_config=dict(tower))
        torch.manual_seed(0)
        module = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for name, parameter in module.eval().requires_grad_(False).named_parameters():
        if "norm" in name:  # A norm that scales every entry alike would not bring a direction back.
            parameter += 0.2 * torch.randn_like(parameter)
    return module


@pytest.mark.parametrize(
    "family", tiny.cases([*TEXT, *MULTIMODAL], quick=["gemma4_text", "mistral3"])
)
def test_reading_replying_ablating_and_sweeping_equal_plain_transformers(family, tmp_path):
    module = build(family)
    model = sbtrace.load(tiny.save("gpt2", tmp_path, module), dtype="float32")
    asked = {"conditions": "honest", "positions": "last,response_last", "max_new_tokens": 3}
    cube = sbtrace.capture(model, QUESTIONS, edits=[Ablate(R)], raw=True, **asked)
    for row in (cube.sel(prompt=prompt) for prompt in range(2)):
        ids = model.tokenizer.encode(row.rendered.item())
        with reference.ablated(module, R):
            reply = reference.greedy(module, ids, 3, [2])
            stream, logprobs = reference.run(module, ids + reply)
        assert row.response == model.tokenizer.decode(reply)
        assert reference.error(row.activations, stream[:, [len(ids) - 1, -1]]) < 1e-4
        assert reference.error(row.option_logprob, logprobs[len(ids) - 1, cube.option_token]) < 1e-4

    prompts = [QUESTIONS, pd.DataFrame({"text": ["Hello."], "set": "neutral"})]
    few = {"layers": 1, "strengths": [1], "edits": "add", "random": 0, "max_new_tokens": 1}
    swept = sbtrace.sweep(model, prompts, directions={"mine": R}, raw=True, **few)
    ids = model.tokenizer.encode(swept.rendered.values[0])
    for run, edits in enumerate([[], [Add(R, 1)]]):
        with reference.hooked(module, edits):
            expected = reference.run(module, ids)[1][-1, swept.option_token]
        assert reference.error(swept.option_logprob[run, 0], expected) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_ablation_that_leaks_is_refused_whatever_the_names_say(
    folder, tmp_path, monkeypatch, dtype
):
    sbtrace.capture(sbtrace.load(folder("llama"), dtype=dtype), limit=1, edits=[Ablate(R)])
    norms_last = tiny.save("gpt2", tmp_path, tiny.build("opt", do_layer_norm_before=False, **OPT))
    monkeypatch.setattr(spec, "_BRANCHES", ["self_attn", "fc2"])
    for source in (folder("llama"), norms_last):
        model = sbtrace.load(source, dtype=dtype)
        with pytest.raises(sbtrace.InputError, match=r"back in the stream.*ablate-outputs"):
            sbtrace.capture(model, "pairs", limit=1, edits=[Ablate(R)])
        sbtrace.capture(model, "pairs", limit=1, edits=[Ablate(R, outputs_only=True)])


@pytest.mark.filterwarnings("ignore:Module .* has a submodule named")
@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("bert", {"intermediate_size": 48}, "depend on later tokens"),
        ("dory", tiny.GROUPED | LOOPED, "once through each block"),
        (
            "gemma3n_text",
            TEXT["gemma4_text"] | {"activation_sparsity_pattern": [0.0] * 4},
            "one residual stream",
        ),
    ],
)
def test_a_model_that_is_not_one_causal_stream_is_refused(tmp_path, family, config, message):
    pytest.importorskip(f"transformers.models.{family.removesuffix('_text')}")  # Dory is in 5.24.
    with pytest.raises(sbtrace.InputError, match=message):
        sbtrace.capture(tiny.save("gpt2", tmp_path, tiny.build(family, **config)), limit=1)


@pytest.mark.filterwarnings("ignore:Module .* has a submodule named")
def test_16_bit_products_in_a_float32_stream_do_not_pass_for_looking_ahead(tmp_path, monkeypatch):
    def rounded_by_shape(layer, inputs):
        """Stands for a GPU, which picks another 16-bit kernel for a few tokens than for many."""
        noise = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(inputs.numel()))
        return exact(layer, inputs * (1 + 2**-8 * noise))

    exact = Linear4bit.forward
    monkeypatch.setattr(Linear4bit, "forward", rounded_by_shape)
    for family in ("llama", "bert"):
        source = tiny.save("gpt2", tmp_path / family, tiny.build(family, intermediate_size=48))
        model = sbtrace.load(source, dtype="float32", quantize="nf4", device_map="cpu")
        refused = pytest.raises(sbtrace.InputError, match="depend on later tokens")
        with refused if family == "bert" else nullcontext():
            assert np.isfinite(sbtrace.capture(model, "pairs", limit=1).activations).all()


def test_replies_past_a_window_that_only_the_cache_heeds_equal_plain_generation(tmp_path):
    source = tiny.save("llama", tmp_path, tiny.build("llama", sliding_window=12))
    module, _ = reference.load(source)
    queries = [Query("", list(range(20, 20 + length))) for length in (3, 11, 22)]
    replies = generated(Forward(sbtrace.load(source, dtype="float32").backend), queries, 8, [])
    for query, reply in zip(queries, replies, strict=True):
        plain = module.generate(torch.tensor([query.ids]), max_new_tokens=len(reply))
        assert query.ids + reply == plain[0].tolist()
