"""An adapter gives what plain peft gives, or is refused with the remedy."""

import pandas as pd
import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import sbtrace
from tests import reference, tiny

PROMPT = pd.DataFrame({"text": ["Is it <secret> red?"], "options": [["x", "y"]], "answer": "A"})
TARGETS = {"target_modules": ["q_proj", "down_proj"]}


@pytest.fixture
def adapter(folder, tmp_path):
    """Saves an adapter of the tiny Llama in `tmp_path`, and returns the adapted plain module."""

    def make(config, *, trained=True, tokens=None, **saving):
        module = AutoModelForCausalLM.from_pretrained(folder("llama"))
        if tokens:
            module.resize_token_embeddings(tokens, mean_resizing=False)
        torch.manual_seed(0)
        adapted = peft.get_peft_model(module, config).eval()
        for parameter in adapted.parameters():
            if trained and parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        adapted.requires_grad_(False).save_pretrained(tmp_path, **saving)
        return module

    return make


@pytest.fixture
def capture(folder, tmp_path):
    def run(**options):
        model = sbtrace.load(folder("llama"), adapter=tmp_path, dtype="float32", **options)
        return sbtrace.capture(model, PROMPT, conditions="honest", positions="last")

    return run


def assert_equals_peft(cube, module, tokenizer):
    ids = tokenizer.encode(cube.rendered.item(), add_special_tokens=False)
    stream, logprobs = reference.run(module, ids)
    assert reference.error(cube.activations[0, :, 0], stream[:, -1]) < 1e-4
    assert reference.error(cube.option_logprob[0], logprobs[-1, cube.option_token]) < 1e-4


KINDS = {
    "dora": peft.LoraConfig(use_dora=True, **TARGETS),
    "pissa": peft.LoraConfig(init_lora_weights="pissa", **TARGETS),
    "embeddings": peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "saved-head": peft.LoraConfig(modules_to_save=["lm_head"], **TARGETS),
    "one-token": peft.TrainableTokensConfig(token_indices=[877]),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "vb-lora": peft.VBLoRAConfig(vector_length=8, **TARGETS),
    "vera": peft.VeraConfig(r=4, **TARGETS),
}


@pytest.mark.parametrize("kind", tiny.cases(KINDS, quick=["dora", "saved-head", "vera"]))
def test_each_kind_gives_what_peft_gives(adapter, capture, folder, kind):
    module = adapter(KINDS[kind])
    assert_equals_peft(capture(), module, reference.load(folder("llama"))[1])


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [900]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=["frozen", "saved", "trainable", "targeted"],
)
def test_an_adapters_own_tokenizer_template_and_added_tokens_are_used(
    adapter, capture, folder, tmp_path, how
):
    tokenizer = AutoTokenizer.from_pretrained(folder("llama"))
    tokenizer.add_tokens(["<secret>"])
    tokenizer.chat_template = "{% for m in messages %}OWN {{ m.content }}\n{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    module = adapter(peft.LoraConfig(**TARGETS | how), tokens=904, save_embedding_layers=True)
    cube = capture()
    assert cube.rendered.item().startswith("OWN ")
    assert 900 in tokenizer.encode(cube.rendered.item())
    assert_equals_peft(cube, module, tokenizer)
    with pytest.raises(sbtrace.InputError, match="offloaded"):
        capture(max_memory="cpu=1KB")

    adapter(peft.LoraConfig(**TARGETS), tokens=904, save_embedding_layers=False)
    with pytest.raises(sbtrace.InputError, match="save_embedding_layers=True"):
        capture()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            peft.LoraConfig(alora_invocation_tokens=[5], task_type="CAUSAL_LM", **TARGETS),
            "activated LoRA",
        ),
        (peft.LoraConfig(layer_replication=[(0, 3), (1, 4)], **TARGETS), "number of layers"),
        (peft.LoraConfig(init_lora_weights="pissa_niter_2", **TARGETS), "plain LoRA"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "adds tokens"),
    ],
)
def test_a_kind_that_cannot_be_applied_is_refused(adapter, capture, config, message):
    adapter(config)
    with pytest.raises(sbtrace.InputError, match=message):
        capture()


@pytest.mark.parametrize("kind", ["dora", "pissa", "saved-head", "ia3"])
def test_an_adapter_that_changes_no_output_is_an_error(adapter, capture, kind):
    adapter(KINDS[kind], trained=False)
    with pytest.raises(sbtrace.InputError, match="changes none of the model's outputs"):
        capture()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"quantize": "nf4"}, "Drop `quantize=`"), ({"max_memory": "cpu=1KB"}, "offloaded")],
)
def test_pissa_needs_the_plain_weights(adapter, capture, options, message):
    adapter(KINDS["pissa"])
    with pytest.raises(sbtrace.InputError, match=message):
        capture(**options)


def test_lora_on_an_offloaded_head_runs_unless_the_head_itself_changed(
    adapter, capture, folder, tmp_path
):
    module = adapter(peft.LoraConfig(target_modules=["lm_head"]), save_embedding_layers=True)
    tokenizer = AutoTokenizer.from_pretrained(folder("llama"))
    assert_equals_peft(capture(max_memory="cpu=1KB"), module, tokenizer)
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    changed = {key: value + key.endswith("base_layer.weight") for key, value in saved.items()}
    safetensors.torch.save_file(changed, tmp_path / "adapter_model.safetensors")
    with pytest.raises(sbtrace.InputError, match="offloaded"):
        capture(max_memory="cpu=1KB")


@pytest.mark.parametrize("config", [{"use_dora": True}, {"init_lora_weights": "olora"}])
def test_an_adapter_that_reads_4_bit_weights_reads_them_unpacked(tmp_path, config):
    wide = tiny.build("llama", hidden_size=64, intermediate_size=64)
    source = tiny.save("llama", tmp_path / "model", wide)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    module = AutoModelForCausalLM.from_pretrained(source, quantization_config=nf4)
    adapted = peft.get_peft_model(module, peft.LoraConfig(**TARGETS, **config))
    for parameter in (p for p in adapted.parameters() if p.requires_grad):
        parameter.data += 0.1
    # In training mode, bitsandbytes leaves its weights as they are. The model has no dropout.
    adapted.requires_grad_(False).train().save_pretrained(tmp_path / "adapter")
    model = sbtrace.load(source, adapter=tmp_path / "adapter", quantize="nf4", dtype="float32")
    cube = sbtrace.capture(model, PROMPT, conditions="honest", positions="last")
    assert_equals_peft(cube, module, model.tokenizer)


def test_an_adapter_that_lacks_a_weight_is_refused(adapter, capture, tmp_path):
    adapter(peft.LoraConfig(target_modules=["q_proj"]))
    peft.LoraConfig(**TARGETS).save_pretrained(tmp_path)
    with pytest.raises(sbtrace.InputError, match=r"lacks .*down_proj"):
        capture()


def test_an_adapter_for_another_base_is_refused_unless_that_is_meant(adapter, capture, tmp_path):
    adapter(peft.LoraConfig(**TARGETS))
    config = peft.PeftConfig.from_pretrained(tmp_path)
    config.base_model_name_or_path = "someone/another-llama"
    config.save_pretrained(tmp_path)
    with pytest.raises(sbtrace.InputError, match="trained on someone/another-llama"):
        capture()
    assert capture(allow_other_base=True).attrs["allowed"] == ["allow_other_base"]
