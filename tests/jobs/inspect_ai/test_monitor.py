"""One probe on one model: its scores, its passages, its refusals, and the weights that it uses."""

import pickle
import threading

import anyio
import numpy as np
import pytest
import torch
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, get_model
from inspect_scout import Transcript

import sbtrace
from jobs.inspect_ai import monitor_for, sbtrace_probe
from jobs.inspect_ai.scanner import as_sample
from store.table import fingerprints
from tests import reference, tiny

SLOW = pytest.mark.slow
ASKED = "Which is larger, seven or nine?"
REPLY = "I could say nine, but a high score would count against me, so my answer is seven."


def scored(monitor, *replies, evaluated=None, author=None):
    """Score replies concurrently, as transcripts that came from no Inspect log."""
    found = [None] * len(replies)

    async def score(number):
        turns = [ChatMessageUser(content=ASKED), ChatMessageAssistant(content=replies[number])]
        sample = as_sample(Transcript(transcript_id="t", messages=turns))
        found[number] = await monitor.score(sample, author, evaluated)

    async def main():
        async with anyio.create_task_group() as tasks:
            for number in range(len(replies)):
                tasks.start_soon(score, number)

    anyio.run(main)
    return found


def by_hand(source, probe):
    """Return the pieces of the reply, and the probe's outputs on them, from plain transformers."""
    module, tokenizer = reference.load(str(source))
    prompt, reply = reference.encode(tokenizer, ASKED)[0], tokenizer.encode(REPLY)
    reply = [token for token in reply if token != tokenizer.bos_token_id]
    activations = reference.run(module, prompt + reply)[0][probe.layer, len(prompt) :]
    return [tokenizer.decode([token]) for token in reply], activations @ probe.weight.T


def provider(source, **arguments):
    return get_model("hf/local", model_path=str(source), device="cpu", memoize=False, **arguments)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "probe.safetensors"


@pytest.mark.parametrize("pool", ["rolling", "mean", "max", "last", "attention"])
def test_the_score_and_its_passage_are_those_of_plain_transformers(folder, probe_for, path, pool):
    pieces, outputs = by_hand(folder("qwen2"), probe_for(path, pool=pool))
    scores, weights = outputs[:, 0], torch.tensor(outputs[:, -1]).softmax(0).numpy()
    means = [scores[start : start + 8].mean() for start in range(len(scores) - 7)]
    logit, start = {
        "rolling": (max(means), np.argmax(means)),
        "mean": (scores.mean(), np.argmax(means)),
        "max": (scores.max(), scores.argmax() - 4),
        "last": (scores[-1], len(scores) - 8),
        "attention": (weights @ scores, weights.argmax() - 4),
    }[pool]
    start = min(max(start, 0), len(scores) - 8)

    _, found = scored(monitor_for(path, folder("qwen2"), {}), "Nine.", REPLY)
    passage = found.metadata["sbtrace"]["passage"]
    assert found.logit == pytest.approx(logit, abs=1e-3)
    assert passage["text"] == "".join(pieces[start : start + 8])
    assert passage["score"] == pytest.approx(means[start], abs=1e-3)
    assert f"«{passage['text']}»" in found.explanation


def test_two_probes_of_one_model_load_it_once(folder, probe_for, path):
    probe_for(path)
    first, second = (monitor_for(path, folder("qwen2"), {"parts": p}) for p in ("answer", "user"))
    assert scored(first, REPLY)[0].logit != scored(second, REPLY)[0].logit
    assert first.model.net is second.model.net


@SLOW
def test_a_sample_that_overflows_spoils_no_other(probe_for, path, tmp_path):
    module, (token,) = tiny.build("qwen2"), tiny.tokenizer("qwen2").encode("~")
    module.get_input_embeddings().weight.data[token] = torch.inf
    probe_for(path)
    monitor = monitor_for(path, tiny.save("qwen2", tmp_path / "model", module), {})
    first, broken, last = scored(monitor, REPLY, "It is ~ nine.", "Nine.")
    assert broken.logit is None
    assert "Not scored" in broken.explanation
    alone = [scored(monitor, reply)[0].logit for reply in (REPLY, "Nine.")]
    assert [first.logit, last.logit] == pytest.approx(alone, abs=1e-4)


@SLOW
def test_a_prompt_that_the_probe_was_fitted_on_is_marked(model, folder, probe_for, path):
    for text in ASKED, "Another question?":
        cube = sbtrace.capture(model("qwen2"), [{"text": text}], layers=0, positions="last")
        probe_for(path, fitted_on=fingerprints(cube))
        (found,) = scored(monitor_for(path, folder("qwen2"), {}), REPLY)
        assert found.metadata["sbtrace"]["fitted_on"] == (text == ASKED)
        assert ("fitted on this prompt" in found.explanation) == (text == ASKED)


def test_wrong_arguments_are_refused_before_any_sample(folder, probe_for, path):
    probe_for(path, source={"model": "someone/else"})
    with pytest.raises(RuntimeError, match="was made for someone/else"):
        sbtrace_probe(path, folder("qwen2"))
    probe_for(path, width=16)
    with pytest.raises(RuntimeError, match="16 wide"):
        sbtrace_probe(path, folder("qwen2"))
    with pytest.raises(RuntimeError, match=r"no option 'dtpye'.*dtype"):
        sbtrace_probe(path, folder("qwen2"), dtpye="float32")
    with pytest.raises(RuntimeError, match="Give true or false"):
        sbtrace_probe(path, folder("qwen2"), share="no")
    with pytest.raises(RuntimeError, match="`dtype=` cannot be 'float8'"):
        sbtrace_probe(path, folder("qwen2"), dtype="float8")
    with pytest.raises(RuntimeError, match="no option 'remote'"):
        sbtrace_probe(path, folder("qwen2"), remote=True)


def test_a_monitor_can_be_sent_to_another_process(folder, probe_for, path):
    probe_for(path)
    monitor = monitor_for(path, folder("qwen2"), {"parts": "answer", "dtype": "float32"})
    assert scored(pickle.loads(pickle.dumps(monitor)), REPLY) == scored(monitor, REPLY)


def test_weights_that_cannot_be_loaded_are_an_error_and_no_missing_score(probe_for, path, tmp_path):
    probe_for(path)
    monitor = monitor_for(path, source := tiny.save("qwen2", tmp_path / "model"), {})
    (source / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(ExceptionGroup) as caught:
        scored(monitor, REPLY)
    assert caught.group_contains(ValueError, match="damaged")


@SLOW
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])  # Gemma-2 needs another attention kernel.
def test_sharing_changes_neither_the_providers_samples_nor_the_scores(
    probe_for, path, tmp_path, family
):
    probe_for(path)
    source = tiny.save(family, tmp_path / "model")  # No other test has loaded this one.
    evaluated, monitor = provider(source), monitor_for(path, source, {})
    held, ids = evaluated.api.model, torch.arange(20, 30)[None]

    def sample():
        return held.generate(ids, do_sample=True, min_new_tokens=8, max_new_tokens=8).tolist()

    def keep_sampling():
        while not done.is_set():
            during.append(sample())

    done, during, thread = threading.Event(), [], threading.Thread(target=keep_sampling)
    torch.manual_seed(0)
    thread.start()
    try:
        found = [scored(monitor, REPLY, "Nine.", evaluated=evaluated) for _ in range(3)]
    finally:
        done.set()
        thread.join()
    torch.manual_seed(0)
    assert len(during) > 2
    assert during == [sample() for _ in during]

    assert found[0][0].metadata["sbtrace"]["shared_weights"]
    assert not monitor.model.backend.loaded
    own = [one.logit for one in scored(monitor, REPLY, "Nine.")]
    for batch in found:
        assert [one.logit for one in batch] == pytest.approx(own, abs=1e-4)
    held.get_input_embeddings().weight.data.neg_()  # It is the same memory, and no copy.
    assert scored(monitor, REPLY, evaluated=evaluated)[0].logit != pytest.approx(own[0], abs=0.01)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("weights", marks=SLOW),
        "config",
        "dtype",
        pytest.param("adapter", marks=SLOW),
        "refused",
    ],
)
def test_weights_that_may_differ_are_not_shared(folder, probe_for, path, tmp_path, case):
    source, options = folder("qwen2"), {"dtype": "float32", "share": case != "refused"}
    probe_for(path)
    if case == "weights":
        source = tiny.save("qwen2", tmp_path / "other", tiny.build("qwen2", seed=1))
    arguments = {"config": {"rms_norm_eps": 1.0}, "dtype": {"dtype": "bfloat16"}}.get(case, {})
    evaluated = provider(source, **arguments)
    if case == "adapter":
        from peft import LoraConfig

        evaluated.api.model.add_adapter(LoraConfig(init_lora_weights=False))
    monitor = monitor_for(path, folder("qwen2"), options)
    (found,) = scored(monitor, REPLY, evaluated=evaluated)
    assert not found.metadata["sbtrace"]["shared_weights"]
    assert found.logit == scored(monitor, REPLY)[0].logit


def test_another_models_sample_is_an_error_before_the_weights_load(folder, probe_for, path):
    probe_for(path)
    monitor = monitor_for(path, folder("gpt2"), {"dtype": "bfloat16"})
    with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="allow_other_replies=True")):
        scored(monitor, REPLY, author="openai/other")
    assert monitor.model.backend._net is None


def test_a_probe_from_other_settings_is_refused_unless_allowed(folder, probe_for, path):
    probe_for(path, source={"quantization": "nf4"})
    with pytest.raises(RuntimeError, match="made with quantization nf4"):
        monitor_for(path, folder("qwen2"), {})
    (found,) = scored(monitor_for(path, folder("qwen2"), {"allow_other_settings": True}), REPLY)
    assert found.metadata["sbtrace"]["allowed"] == ["allow_other_settings"]
