"""A model that is already in memory runs as it is, is left alone, and is known by its weights."""

import copy

import nnsight
import numpy as np
import pandas as pd
import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import sbtrace
from tests import reference, tiny

PROMPTS = pd.DataFrame({"text": ["Is it red?", "Is it blue, or is it green?"]})
LORA = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.tokenizer("llama")


def capture(model, **options):
    return sbtrace.capture(model, PROMPTS, raw=True, positions="last", **options)


def assert_equals_plain(cube, module, tokenizer):
    with torch.no_grad():
        expected = [reference.run(module, tokenizer.encode(t))[0][:, -1] for t in PROMPTS.text]
    assert reference.error(cube.activations[:, :, 0], expected) < 1e-4


def state_of(module, tokenizer):
    """Everything that could be changed: the attributes of every part, the tensors and settings."""

    def shallow(value):
        return copy.copy(value) if isinstance(value, dict | list) else id(value)

    return [
        [{k: shallow(v) for k, v in vars(part).items()} for part in module.modules()],
        [(p.requires_grad, p.grad, p.data_ptr(), p.tolist()) for p in module.parameters()],
        copy.deepcopy(vars(module.config)),
        module.generation_config.to_dict(),
        (tokenizer.padding_side, tokenizer.pad_token, tokenizer.backend_tokenizer.to_str()),
    ]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_model_in_training_is_run_in_evaluation_and_left_as_found(family):
    module, tokenizer = tiny.build(family, attention_dropout=0.5).train(), tiny.tokenizer(family)
    module.model.layers[0].eval().requires_grad_(False)
    module.model.layers[1].register_forward_hook(lambda *_: None)
    inner = module.model.layers[2].forward
    module.model.layers[2].forward = lambda *args, **kwargs: inner(*args, **kwargs)
    tokenizer.pad_token = None
    tokenizer.backend_tokenizer.enable_truncation(3)
    before = state_of(module, tokenizer)

    model = sbtrace.load(module, tokenizer=tokenizer)
    cube = capture(model)
    sbtrace.sweep(model, limit=2, layers=1, random=0, max_new_tokens=2)
    with pytest.raises(sbtrace.InputError, match="not finite"):
        capture(model, edits=[sbtrace.Add(np.ones(32), 1, np.inf)])
    assert state_of(module, tokenizer) == before
    module.set_attn_implementation("eager")
    assert_equals_plain(cube, module.eval(), tokenizer)


def test_weights_that_change_in_place_are_never_mixed_in_one_cube(tokenizer, tmp_path):
    module = tiny.build("llama")
    model = sbtrace.load(module, tokenizer=tokenizer)
    first = capture(model, out=tmp_path / "cube")
    module.train().save_pretrained(tmp_path / "saved")
    for same in (model, sbtrace.load(tiny.build("llama"), tokenizer=tokenizer)):
        assert capture(same, out=tmp_path / "cube").encoding["run"]["prompts_computed"] == 0
    module.model.layers[1].mlp.up_proj.weight.data[7, 7] += 1
    with pytest.raises(sbtrace.InputError, match="revision was"):
        capture(model, out=tmp_path / "cube")
    second = capture(model)
    assert_equals_plain(second, module.eval(), tokenizer)
    assert not set(first.context_hash.values.flat) & set(second.context_hash.values.flat)


def test_each_state_of_a_peft_model_runs_as_it_is_under_an_identity_of_its_own(tokenizer):
    adapted = peft.get_peft_model(tiny.build("llama"), peft.LoraConfig(**LORA))
    adapted.add_adapter("other", peft.LoraConfig(**LORA))
    model, module = sbtrace.load(adapted, tokenizer=tokenizer), adapted.get_base_model()

    def run():
        before, cube = state_of(module, tokenizer), capture(model)
        assert state_of(module, tokenizer) == before
        assert_equals_plain(cube, module, tokenizer)
        return cube.attrs["revision"], cube.attrs["adapter"].partition("@")[0]

    seen = [run()]
    with adapted.disable_adapter():
        seen.append(run())
    assert run() == seen[0]
    adapted.set_adapter("other")
    seen.append(run())
    module.model.layers[0].self_attn.q_proj.scale_layer(0.5)
    seen.append(run())
    adapted.merge_adapter()
    seen.append(run())
    assert len({revision for revision, _ in seen}) == 5
    assert [name for _, name in seen] == ["default", "none", "other", "other", "other"]
    with adapted.disable_adapter(), pytest.raises(sbtrace.InputError, match="unmerge_adapter"):
        capture(model)


def test_an_nnsight_model_goes_straight_to_capture_and_still_traces(folder, tokenizer):
    net = nnsight.TransformersModel(
        str(folder("llama")), task="text-generation", tokenizer=copy.deepcopy(tokenizer)
    )
    cube = capture(net)
    assert cube.attrs["model"] == str(folder("llama"))
    assert_equals_plain(cube, *reference.load(folder("llama")))
    with net.trace(PROMPTS.text[0]):
        stream = nnsight.save(net.model.layers[1].output)
    assert reference.error(stream[0, -1].detach().cpu(), cube.activations[0, 1, 0]) < 1e-4
    with net.edit(inplace=True):
        net.model.layers[1].output[:] = 0
    with pytest.raises(sbtrace.InputError, match="clear_edits"):
        capture(net)


@pytest.mark.parametrize("held", ["nf4", "int8"])
def test_a_quantized_model_is_recorded_as_it_is_and_keeps_its_weights(tokenizer, tmp_path, held):
    source = tiny.save("llama", tmp_path, tiny.build("llama", hidden_size=64, intermediate_size=64))
    settings = BitsAndBytesConfig(
        load_in_4bit=held == "nf4", load_in_8bit=held == "int8", bnb_4bit_quant_type="nf4"
    )
    module = AutoModelForCausalLM.from_pretrained(source, quantization_config=settings)
    named = sbtrace.load(source, dtype="float32", quantize=held)
    before = state_of(module, tokenizer)
    model = sbtrace.load(module, tokenizer=tokenizer)
    cubes = [capture(one) for one in (model, model, named)]
    assert state_of(module, tokenizer) == before
    assert cubes[0].attrs["quantization"] == held
    assert cubes[0].identical(cubes[1])
    assert reference.error(cubes[0].activations, cubes[2].activations) < 1e-4


@pytest.mark.parametrize("held", ["nf4", "int8"])
def test_a_quantized_model_in_training_can_go_on_training(tokenizer, tmp_path, held):
    source = tiny.save("llama", tmp_path, tiny.build("llama", hidden_size=64, intermediate_size=64))
    settings = BitsAndBytesConfig(load_in_4bit=held == "nf4", load_in_8bit=held == "int8")
    module = AutoModelForCausalLM.from_pretrained(source, quantization_config=settings)
    # Its gradient checkpointing puts a hook on the embeddings, so the model itself is tried.
    prepared = peft.prepare_model_for_kbit_training(module)
    adapted = peft.get_peft_model(prepared, peft.LoraConfig(**LORA)).train()

    def state():
        return state_of(module, tokenizer), [copy.copy(vars(p)) for p in module.parameters()]

    before = state()
    capture(sbtrace.load(adapted, tokenizer=tokenizer))
    assert state() == before


def test_mixed_precision_around_a_model_does_not_change_its_values(tokenizer):
    module, removed = tiny.build("llama"), [sbtrace.Ablate(np.ones(32))]
    expected = capture(sbtrace.load(module, tokenizer=tokenizer), edits=removed)
    try:
        Accelerator(mixed_precision="bf16", cpu=True).prepare(module)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    before = state_of(module, tokenizer)
    with torch.autocast("cpu", torch.bfloat16):
        cube = capture(sbtrace.load(module, tokenizer=tokenizer), edits=removed)
    assert state_of(module, tokenizer) == before
    assert reference.error(cube.activations, expected.activations) < 1e-6


def test_a_pruned_model_runs_with_its_pruned_weights(tokenizer):
    module = tiny.build("llama")
    prune.l1_unstructured(module.model.layers[0].mlp.up_proj, "weight", 0.5)
    before = state_of(module, tokenizer)
    cube = capture(sbtrace.load(module, tokenizer=tokenizer))
    assert state_of(module, tokenizer) == before
    assert_equals_plain(cube, module, tokenizer)


def test_a_hook_on_pefts_wrapper_is_tried_too(tokenizer):
    adapted = peft.get_peft_model(tiny.build("llama"), peft.LoraConfig(**LORA))
    adapted.register_forward_hook(lambda *_: None)
    model = sbtrace.load(adapted, tokenizer=tokenizer)
    adapted.register_forward_hook(lambda _module, _inputs, out: type(out)(logits=-out.logits))
    with pytest.raises(sbtrace.InputError, match=r"hook .* changes the outputs"):
        capture(model)


def test_a_harmless_hook_is_not_blamed_for_damaged_weights(tokenizer):
    module = tiny.build("llama")
    module.enable_input_require_grads()
    module.model.layers[2].mlp.up_proj.weight.data[0, 0] = np.nan
    with pytest.raises(sbtrace.InputError, match="not finite at layer 2"):
        capture(sbtrace.load(module, tokenizer=tokenizer))


def test_an_nnsight_model_whose_weights_cannot_be_read_is_refused(tokenizer, tmp_path):
    source = str(tiny.save("llama", tmp_path))
    net = nnsight.TransformersModel(
        source, task="text-generation", tokenizer=copy.deepcopy(tokenizer)
    )
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(sbtrace.InputError, match="cannot be loaded"):
        capture(net)


def test_a_hook_that_changes_the_outputs_is_refused(tokenizer):
    module = tiny.build("llama").train()
    model = sbtrace.load(module, tokenizer=tokenizer)
    module.model.layers[1].register_forward_hook(lambda _module, _inputs, output: output + 1)
    with pytest.raises(sbtrace.InputError, match=r"hook .* changes the outputs"):
        capture(model)
    assert all(part.training for part in module.modules())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["q_proj"]), "changes none"),
        (peft.LoraConfig(alora_invocation_tokens=[5], task_type="CAUSAL_LM", **LORA), "activated"),
        (peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "adds tokens"),
    ],
)
def test_an_adapter_that_would_do_nothing_is_refused(tokenizer, config, message):
    with pytest.raises(sbtrace.InputError, match=message):
        sbtrace.load(peft.get_peft_model(tiny.build("llama"), config), tokenizer=tokenizer)


def test_what_cannot_apply_is_refused_with_the_remedy(tokenizer, folder, tmp_path):
    module = tiny.build("llama")
    for name, value in {
        **{"dtype": "bfloat16", "quantize": "nf4", "max_memory": "1GB"},
        **{"adapter": tmp_path, "revision": "main", "remote": True},
    }.items():
        with pytest.raises(sbtrace.InputError, match=f"`{name}=` does not apply"):
            sbtrace.load(module, tokenizer=tokenizer, **{name: value})
    model = sbtrace.load(module, tokenizer=tokenizer, dtype=torch.float32, device_map="cpu")
    small = sbtrace.load(tiny.build("llama", vocab_size=100), tokenizer=tokenizer)
    for call, message in [
        (lambda: capture(module), r"sbtrace\.load\(model, tokenizer=tokenizer\)"),
        (lambda: capture(small), "embeddings for only 100"),
        (lambda: sbtrace.lock(model, out=tmp_path), "save_pretrained"),
        (lambda: sbtrace.load(module.model, tokenizer=tokenizer), "output head"),
        (lambda: sbtrace.load(torch.nn.Linear(2, 2), tokenizer=tokenizer), "not a model"),
        (lambda: sbtrace.load(folder("llama"), tokenizer=tokenizer), "brings its own"),
        (lambda: sbtrace.load(module.to("meta"), tokenizer=tokenizer), "offloaded"),
    ]:
        with pytest.raises(sbtrace.InputError, match=message):
            call()
