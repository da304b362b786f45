"""What is planned for a GPU fits on it and uses it, and the host seldom waits for it."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.integrations.accelerate import _get_device_map

import sbtrace
from benchmarks.shapes import SHAPES
from sbtrace.engine import compiling, decoding, memory, patterns
from sbtrace.engine.batching import Query
from sbtrace.engine.forward import Forward
from sbtrace.loading import placement
from sbtrace.tuning import training
from sbtrace.tuning.derived import with_adapter, with_noise
from sbtrace.tuning.lora import kept_bytes
from sbtrace.tuning.targets import Target, TrainingExample
from tests import tiny
from tests.sbtrace.tuning.test_training import gradients, step_for, trainer_for
from tests.simulated_gpus import gpus

MIB, GIB = 2**20, 2**30
TWO = {"device_map": "sequential", "max_memory": "0=320KB,1=1GB"}  # for the tiny Llama


@pytest.fixture(scope="module", params=SHAPES)
def real_shape(request, tmp_path_factory):
    """A folder with all of a 7-9B model but its weights."""
    folder = tmp_path_factory.mktemp("shape")
    AutoConfig.for_model(**SHAPES[request.param]).save_pretrained(folder)
    tiny.tokenizer("llama").save_pretrained(folder)
    return folder


def queries(count, length, **more):
    """Prompts that share nothing."""
    rows = np.random.default_rng(0).integers(20, 900, (count, length)).tolist()
    return [Query("", ids, answer_at=length - 1, options=[30], **more) for ids in rows]


@pytest.mark.slow
def test_the_plans_for_real_shapes_fit_and_use_most_of_the_room(real_shape):
    slots = {}
    for count, gibibytes in [(1, 22), (1, 39), (1, 79), (2, 22), (2, 79)]:
        with gpus(count, gibibytes):
            model = sbtrace.load(real_shape, device_map="auto" if count > 1 else None)
            budget, trained = memory.default_budget(model), training.pass_tokens(model)
            at_once = decoding.slots_for(model, queries(256, 100), 2000, budget)
        spare = gibibytes * GIB - 2 * model.skeleton.num_parameters() / count
        assert budget >= 1024
        assert 0.45 * spare < budget * memory.reading_bytes(model) < spare or budget == 32_768
        cache = at_once * 17 * 128 * model.cache_bytes / count
        assert cache + budget * memory.block_bytes(model) < spare - GIB
        assert cache > 0.4 * spare or at_once == 256
        kept = kept_bytes(model, trained, checkpointed=False)
        assert 0.5 * spare < kept < spare or trained == 1024
        assert kept_bytes(model, 1024, checkpointed=True) < spare
        slots[count, gibibytes] = at_once
    assert slots[1, 22] < slots[2, 22] <= slots[1, 79] <= slots[2, 79]


@pytest.mark.slow
def test_two_gpus_are_planned_for_the_weights_that_transformers_gives_them(real_shape):
    with gpus(2, 22):
        model = sbtrace.load(real_shape, dtype="bfloat16", device_map="auto")
        places = _get_device_map(model.skeleton.bfloat16(), "auto", None, None)
        planned = max(gpu.share for gpu in memory.room(model))
    held = [0, 0]
    for name, weight in model.skeleton.named_parameters():
        gpu = next(gpu for part, gpu in places.items() if name.startswith(f"{part}."))
        held[gpu] += weight.numel()
    assert planned == pytest.approx(max(held) / sum(held), abs=0.01)


@pytest.fixture(params=SHAPES)
def scaled_down(request, tmp_path, monkeypatch):
    """A model with a 32nd of each width, and the bytes of its weights."""
    sizes = dict(SHAPES[request.param])
    family = sizes.pop("model_type")
    sizes |= {name: sizes[name] // 32 for name in ("vocab_size", "hidden_size", "head_dim")}
    sizes |= {"intermediate_size": sizes["intermediate_size"] // 32, "num_hidden_layers": 6}
    module = tiny.build(family, **sizes | {"initializer_range": 0.02})
    # transformers loads into no less than 2 GiB. All the heads' scores of a tile take 5 MiB.
    monkeypatch.setattr(memory, "_RESERVED", 2 * GIB + 5 * MIB)
    monkeypatch.setattr(memory, "_FEWEST_TOKENS", 32)
    monkeypatch.setattr(training, "_PASS_TOKENS", 32)
    monkeypatch.setitem(patterns._KEYS_PER_CALL, "other", 128)
    return tiny.save(family, tmp_path, module), 2 * module.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_the_simulator_counts_about_what_was_planned(scaled_down, count):
    source, weights = scaled_down
    with gpus(count, 2 + (weights / count + 20 * MIB) / GIB) as seen:
        model = sbtrace.load(source, dtype="bfloat16", device_map="auto" if count > 1 else None)
        if count > 1 and model.config.model_type == "gemma2":
            pytest.skip("accelerate gives so small a Gemma to one GPU")
        forward, layers = Forward(model.backend), list(range(model.depth))
        trainer = training.Trainer(model, rank=1)
        every_token = [range(n, n + 1) for n in range(16)]
        answers = queries(trainer._pass_tokens // 16, 16)
        step = [TrainingExample([Target([query], [1.0])]) for query in answers]
        works = {
            "reading": partial(forward.read, queries(150, 16, spans=every_token), layers),
            "replies": partial(forward.generate, queries(32, 260), 2, [], []),
            "training": partial(trainer._backward, step),
        }
        used = {}
        for name, work in works.items():
            seen.peak.clear()
            work()
            used[name] = (max(seen.peak.values()) - weights / count) / (20 * MIB)
    assert len(seen.peak) == count
    assert all({1: 0.3, 2: 0.25}[count] < share < 1 for share in used.values()), used


def test_the_waits_of_a_batch_do_not_grow_with_its_layers_or_prompts(folder):
    def waits(layers, count):
        seen.waits.clear()
        forward.read(queries(count, 12, spans=[[11]]), layers)
        return seen.waits.total()

    with gpus() as seen:
        forward = Forward(sbtrace.load(folder("llama")).backend)
        waits([0], 2)
        assert waits([0], 2) == waits([0, 1, 2, 3], 40) <= 17


def test_replies_wait_for_the_gpu_only_between_strides(folder):
    def waits(steps):
        seen.waits.clear()
        forward.generate(queries(3, 12, reads_reply=True), steps, [], [0, 3])
        return seen.waits.total()

    with gpus() as seen:
        forward = Forward(sbtrace.load(folder("llama")).backend)
        waits(1)
        assert waits(2) == waits(16)
        assert waits(32) - waits(16) <= 4


@pytest.mark.slow
def test_checkpointing_works_on_two_gpus(folder, model):
    step, peaks = step_for(model("llama")), {}
    expected = gradients(trainer_for(model("llama")), step)
    with gpus(2) as seen:
        trainer = trainer_for(sbtrace.load(folder("llama"), dtype="float32", **TWO))
        for trainer.checkpointed in (False, True):
            seen.peak.clear()
            found = {name: one.cpu() for name, one in gradients(trainer, step).items()}
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
            peaks[trainer.checkpointed] = seen.peak.total() - seen.held.total()
    assert peaks[True] < 0.8 * peaks[False]


def test_noise_on_a_model_with_an_adapter_takes_no_second_copy(folder, model, tmp_path):
    trainer_for(model("llama")).adapter.save(tmp_path)
    with gpus() as seen:
        adapted = with_adapter(sbtrace.load(folder("llama"), dtype="float32"), tmp_path)
        weight = adapted.net._module.model.layers[0].mlp.up_proj.weight
        true, before = weight.cpu(), seen.held[0]
        with with_noise(adapted, 0.1, 0) as noisy:
            noisy.net  # noqa: B018
            assert seen.held[0] == before
            assert not torch.equal(weight.cpu(), true)
        assert torch.equal(weight.cpu(), true)


def test_noise_never_touches_a_model_that_its_user_holds():
    module = tiny.build("llama")
    held = sbtrace.load(module, tokenizer=tiny.tokenizer("llama"))
    true = module.model.layers[0].mlp.up_proj.weight.clone()
    with with_noise(held, 0.1, 0) as noisy:
        assert not torch.equal(noisy.net._module.model.layers[0].mlp.up_proj.weight, true)
        assert torch.equal(module.model.layers[0].mlp.up_proj.weight, true)


@pytest.mark.parametrize(
    ("device_map", "limits", "held"),
    [
        ("auto", None, [10, 10]),
        ("auto", "0=4GiB,1=30GiB", [4, 16]),
        ("auto", "1=30GiB", [0, 20]),
        ("auto", "8GiB", [8, 8]),
        ("sequential", None, [20, 0]),
        ("balanced_low_0", "15GiB", [5, 15]),
    ],
)
def test_each_gpu_is_planned_with_its_own_share(device_map, limits, held):
    with gpus(2):
        options = placement.Placement(device_map=device_map, max_memory=limits)
        shares = placement.shares(20 * GIB, options)
    assert shares == {f"cuda:{n}": size * GIB for n, size in enumerate(held) if size}


@pytest.mark.parametrize(
    ("capability", "dim", "tile"), [((9, 0), 256, 0), ((8, 9), 128, 64), ((8, 6), 256, 32)]
)
def test_flex_attention_gets_tiles_that_fit_in_shared_memory(capability, dim, tile):
    with gpus(capability=capability):
        query = torch.zeros(1, 1, 1, dim, dtype=torch.bfloat16, device="cuda")
        assert compiling._smaller_tile(query) == tile


@pytest.mark.parametrize(("dtype", "key_heads"), [("bfloat16", 2), ("float32", 4)])
def test_keys_are_copied_for_each_head_only_where_flash_attention_cannot_run(
    folder, monkeypatch, dtype, key_heads
):
    attend, heads = torch.nn.functional.scaled_dot_product_attention, []

    def attending(query, key, *rest, **options):
        heads.append(key.shape[1])
        return attend(query, key, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attending)
    with gpus():
        Forward(sbtrace.load(folder("llama"), dtype=dtype).backend).read(queries(1, 12), [])
    assert heads[-1] == key_heads
