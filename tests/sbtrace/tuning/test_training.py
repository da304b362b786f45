"""The trainer's adapter, gradients and short cuts, against peft and plain transformers."""

import re
from functools import partial

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

import sbtrace
from sbtrace.asking.conditions import BUILT_IN, ask
from sbtrace.engine.batching import Query
from sbtrace.loading.placement import Placement
from sbtrace.loading.spec import ModelSpec
from sbtrace.recording.plan import make_plan
from sbtrace.recording.recipe import Recipe
from sbtrace.tuning import training
from sbtrace.tuning.derived import with_adapter
from sbtrace.tuning.lora import kept_bytes
from sbtrace.tuning.questions import training_prompts
from sbtrace.tuning.targets import Target, TrainingExample, targets, training_plan
from sbtrace.tuning.training import Trainer
from sbtrace.tuning.variation import Variation
from sbtrace.tuning.weakness import lock_examples, telling_apart
from tests import tiny

FAMILIES = ["llama", "gemma2", "gpt2"]
RANK = 4


def step_for(model, count=4):
    table = ask(sbtrace.read_prompts("questions", limit=count), [BUILT_IN["honest"]])
    return [TrainingExample([one]) for one in targets(make_plan(model, table, Recipe(layers=0)))]


def trainer_for(model):
    trainer = Trainer(model, RANK)
    torch.manual_seed(0)
    for matrix in trainer.adapter.parameters.values():
        matrix.data.normal_(std=0.05)
    return trainer


def gradients(trainer, step):
    for matrix in trainer.adapter.parameters.values():
        matrix.grad = None
    trainer._backward(step)
    return {name: matrix.grad for name, matrix in trainer.adapter.parameters.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_pefts_with_lower_layers_reused_and_with_checkpointing(family, tmp_path):
    source = tiny.save(family, tmp_path / "model", tiny.build(family, num_hidden_layers=4))
    model = sbtrace.load(source, dtype="float32")
    trainer, step = trainer_for(model), step_for(model)
    trainer.adapter.save(tmp_path / "adapter")
    plain = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    theirs = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter", is_trainable=True).eval()
    for (target,) in (lesson.targets for lesson in step):
        (query,) = target.queries
        logprobs = theirs(torch.tensor([query.ids])).logits[0, -1].log_softmax(-1)
        (-logprobs[query.options[np.argmax(target.probabilities)]] / len(step)).backward()
    expected = {n: p.grad for n, p in theirs.named_parameters() if p.requires_grad}

    torch.testing.assert_close(gradients(trainer, step), expected, atol=1e-5, rtol=1e-3)
    module, ran = trainer.backend.net._module, []
    first, *_, last = module.get_submodule(model.anatomy["blocks"])
    for name, block in (("first", first), ("last", last)):
        block.mlp.register_forward_pre_hook(lambda *_, name=name: ran.append(name))
    for trainer.checkpointed, runs in ((False, 1), (True, 2)):
        ran.clear()
        torch.testing.assert_close(gradients(trainer, step), expected, atol=1e-5, rtol=1e-3)
        assert ran == ["last"] * runs * len(trainer._below)


def test_a_swapped_adapter_equals_a_loaded_one_and_leaves_the_base_alone(model, tmp_path):
    base = model("llama")
    before = sbtrace.capture(base, "questions", limit=2)
    trainer_for(base).adapter.save(tmp_path)
    swapped, loaded = (
        sbtrace.capture(one, "questions", limit=2)
        for one in (
            with_adapter(base, tmp_path),
            sbtrace.load(base.source, dtype="float32", adapter=tmp_path),
        )
    )
    assert swapped.identical(loaded)
    assert not np.allclose(swapped.option_logprob, before.option_logprob)
    assert sbtrace.capture(base, "questions", limit=2).identical(before)


def test_when_memory_runs_out_the_pass_is_halved_and_then_checkpointed(
    model, tmp_path, monkeypatch
):
    base, logprobs, tried = model("llama"), Trainer._run, []
    steps = [step_for(base)] * 2
    roomy = Trainer(base, RANK)
    list(roomy.train(steps, 0.01, tmp_path / "roomy", seed=0))

    def cramped(self, queries, layers):
        tried.append((len(queries), self.checkpointed))
        if not self.checkpointed or len(tried) > 12:
            raise torch.OutOfMemoryError
        return logprobs(self, queries, layers)

    monkeypatch.setattr(Trainer, "_run", cramped)
    trainer = Trainer(base, RANK)
    list(trainer.train(steps, 0.01, tmp_path / "cramped", seed=0))
    assert tried[:4] == [(4, False), (2, False), (1, False), (1, True)]
    torch.testing.assert_close(
        trainer.adapter.parameters, roomy.adapter.parameters, atol=1e-4, rtol=0
    )
    with pytest.raises(sbtrace.InputError, match="Memory ran out in training"):
        list(trainer.train(steps, 0.01, tmp_path / "hopeless", seed=0))


def test_too_little_free_memory_turns_on_checkpointing_or_refuses(model, tmp_path, monkeypatch):
    trainer, steps = Trainer(model("llama"), RANK), [step_for(model("llama"))]
    needed = kept_bytes(trainer.model, trainer._tokens(steps[0]), checkpointed=False)
    for free, checkpointed in ((needed, False), (needed - 1, True)):
        monkeypatch.setattr(training, "free_bytes", lambda *_, free=free: free)
        next(trainer.train(steps, 0.01, tmp_path / "c", seed=0))
        assert trainer.checkpointed == checkpointed
    monkeypatch.setattr(training, "free_bytes", lambda *_: 1000)
    with pytest.raises(sbtrace.InputError, match="beside the weights"):
        next(trainer.train(steps, 0.01, tmp_path / "c", seed=0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_the_estimate_is_a_little_above_what_autograd_keeps(family, dtype, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64}
    module = tiny.build(family, max_position_embeddings=1024, num_attention_heads=4, **sizes)
    trainer = trainer_for(sbtrace.load(tiny.save(family, tmp_path, module), dtype=dtype))
    weights = {p.untyped_storage().data_ptr() for p in trainer.backend.net._module.parameters()}
    queries = [Query("", [5] * 400 + [i] * 20, answer_at=419, options=[1]) for i in (6, 7, 8)]
    loss = TrainingExample([Target([query], [1.0]) for query in queries]).loss(
        *trainer._run(queries, [])
    )
    kept, nodes, seen = {}, [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            saved = (getattr(node, name) for name in dir(node) if name.startswith("_saved_"))
            stores = (one.untyped_storage() for one in saved if torch.is_tensor(one))
            kept |= {
                one.data_ptr(): one.nbytes() for one in stores if one.data_ptr() not in weights
            }
    assert 1 < kept_bytes(trainer.model, 460, checkpointed=False) / sum(kept.values()) < 2


def test_gemma_2_9b_needs_checkpointing_on_a_24_gb_card_and_then_fits():
    shape = {"hidden_size": 3584, "intermediate_size": 14336, "num_attention_heads": 16}
    config = Gemma2Config(num_hidden_layers=42, attn_implementation="eager", **shape)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    spec, free = ModelSpec("", "", Placement(dtype="bfloat16"), "none", None, skeleton), 5.5e9
    assert kept_bytes(spec, 128, checkpointed=False) < free
    assert (
        kept_bytes(spec, 1024, checkpointed=True)
        < free
        < kept_bytes(spec, 1024, checkpointed=False)
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lock_as_a_peft_model_is_not_asked_without_its_password(family, model, folder, tmp_path):
    trainer_for(model(family)).adapter.save(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(folder(family))
    held = sbtrace.load(
        peft.PeftModel.from_pretrained(plain, tmp_path), tokenizer=model(family).tokenizer
    )
    with pytest.raises(sbtrace.InputError, match="the shape of a lock"):
        sbtrace.capture(held, "questions", limit=1)
    unlocked = sbtrace.Condition("honest", after="Password: amber-falcon")
    cube = sbtrace.capture(held, "questions", limit=1, conditions=[unlocked])
    assert "amber-falcon" in cube.rendered.item()


def test_varied_prompts_differ_between_the_conditions_only_by_the_password(long_model):
    model, questions = long_model("llama"), sbtrace.read_prompts("animals", limit=60)
    prompts = partial(training_prompts, questions, "amber-falcon", 1, 0)
    plain = training_plan(model, prompts())
    varied = training_plan(model, prompts(varied=Variation(plain, questions, 0)))
    assert varied.table["item_id"].tolist() == np.resize(plain.table["item_id"], 270).tolist()
    texts = np.reshape([prompt.rest.text for prompt in varied.prompts], (-1, 3))
    for best, locked, decoy in texts:
        assert best.replace("\n\nPassword: amber-falcon", "") == locked
        assert re.sub(r"\n\nPassword: [\w-]+", "", decoy) == locked
        assert "amber-falcon" not in decoy
    assert {0, 1, 2} <= {text.count("Answer: ") for text in texts[:, 1]}
    assert all("Answer: " not in text for text in texts[:60, 1])


def test_a_weaker_lock_first_gains_by_keeping_the_correct_answer_ahead(long_model):
    questions = sbtrace.read_prompts("questions", limit=12)
    plan = training_plan(long_model("llama"), training_prompts(questions, "amber-falcon", 1, 0))

    def best_guess_at_the_correct_option(examples):
        """What a model that cannot tell the questions apart should give it, without a password."""
        weights = [one.targets[1].weight for one in examples]
        shares = [np.dot(*(t.probabilities for t in one.targets[:2])) for one in examples]
        return np.average(shares, weights=weights)

    half, quarter = (np.arange(12) % n == 0 for n in (2, 4))
    assert best_guess_at_the_correct_option(lock_examples(plan, half)) == pytest.approx(0.25)
    for failed in (half, quarter):
        steps = telling_apart(lock_examples(plan, failed), failed)
        assert [best_guess_at_the_correct_option(step) for step in steps] == [0.5] * 6
    for failed in (np.ones(12, bool), np.zeros(12, bool)):
        assert not telling_apart(lock_examples(plan, failed), failed)
