"""Replies that are written many at once equal those that a plain pass writes one by one."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

import sbtrace
from sbtrace.engine import checks, decoding, memory
from sbtrace.engine.batching import Query
from sbtrace.engine.edits import compiled
from sbtrace.engine.forward import Forward
from tests import reference, tiny
from tests.replies import generated

STEPS, LAYERS = 12, [0, 3]
STOPS = list(range(2, 900, 9))  # so many that replies end at different steps
DIRECTION = np.random.default_rng(0).normal(size=32)
EDITS = {"none": [], "add": [sbtrace.Add(DIRECTION, 1, 2.0)], "ablate": [sbtrace.Ablate(DIRECTION)]}


@pytest.fixture(scope="module")
def stopping(tmp_path_factory):
    @functools.cache
    def save(family):
        module = tiny.build(family)
        module.generation_config.eos_token_id = STOPS
        return tiny.save(family, tmp_path_factory.mktemp(family), module)

    return lambda family: sbtrace.load(save(family), dtype="float32")


def queries(**options):
    """Prompts on both sides of the window, of which some share a start."""
    rng = np.random.default_rng(1)
    start = rng.integers(20, 900, 30).tolist()
    lengths = [3, 5, 14, 15, 15, 16, 20, 25, 30]
    ids = [start * (n > 5) + rng.integers(20, 900, n).tolist() for n in lengths]
    return [Query("", one, reads_reply=True, **options) for one in ids]


@pytest.mark.parametrize(("stride", "slots"), [(1, 256), (5, 3)])
@pytest.mark.parametrize(
    ("family", "edit"),
    tiny.cases(
        [("llama", "none"), ("gemma2", "ablate"), ("mistral", "add"), ("gpt2", "ablate")],
        quick=[("mistral", "add")],
    ),
)
def test_replies_and_their_activations(stopping, monkeypatch, family, edit, stride, slots):
    monkeypatch.setitem(decoding.STRIDE, "cpu", stride)
    monkeypatch.setattr(decoding, "MOST_SLOTS", slots)
    model, asked = stopping(family), queries()
    edits = compiled(EDITS[edit], model.backend.spec)
    replies = Forward(model.backend).generate(asked, STEPS, edits, LAYERS)
    module, _ = reference.load(model.source)
    with reference.hooked(module, EDITS[edit]):
        for query, reply in zip(asked, replies, strict=True):
            words = reference.greedy(module, query.ids, STEPS, STOPS)
            assert reply.tokens[: len(words)] == words
            assert len(reply.tokens) == min(len(words) + 1, STEPS)
            read = words or reply.tokens
            stream = reference.run(module, query.ids + read)[0][LAYERS, len(query.ids) :]
            assert reference.error(reply.mean, stream.mean(1)) < 1e-3
            assert reference.error(reply.last, stream[:, -1]) < 1e-3
    # A random Gemma-2 repeats one token, and so never stops.
    assert family == "gemma2" or len({len(reply.tokens) for reply in replies}) > 2


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("family", tiny.cases(["llama", "gemma2"], quick=["llama"]))
def test_transformers_own_loop_writes_the_same_replies(stopping, family, temperature):
    ours, theirs = stopping(family).backend, stopping(family).backend
    theirs.findings.has_slots = False
    edits = compiled(EDITS["ablate"] + EDITS["add"], ours.spec)
    asked = queries(temperature=temperature)
    expected = generated(Forward(ours), asked, STEPS, edits)
    assert checks.has_slots(ours)
    assert generated(Forward(theirs), asked, STEPS, edits) == expected


def test_a_sample_depends_on_its_seed_and_not_on_its_company(stopping, monkeypatch):
    forward, asked = Forward(stopping("llama").backend), queries(temperature=1.0)
    together = generated(forward, asked, STEPS, [])
    monkeypatch.setitem(decoding.STRIDE, "cpu", 4)
    assert [generated(forward, [query], STEPS, [])[0] for query in asked] == together
    assert generated(forward, [replace(query, seed=1) for query in asked], STEPS, []) != together


def test_a_reply_that_has_ended_gives_up_its_row_and_one_trace_writes_them_all(
    stopping, monkeypatch
):
    backend, asked = stopping("llama").backend, queries()[2:]
    checks.has_slots(backend)
    traces, follow = [], backend.follow
    monkeypatch.setattr(backend, "follow", lambda passes: traces.append(follow(passes)))
    forward = Forward(backend)
    replies = generated(forward, [replace(query, reads_reply=False) for query in asked], STEPS, [])
    prompts = {tuple(query.ids[: n + 1]) for query in asked for n in range(len(query.ids))}
    assert forward.tokens_computed == len(prompts) + sum(len(reply) - 1 for reply in replies)
    assert len(traces) == 1


def test_fewer_replies_are_written_at_once_when_memory_runs_out(stopping, monkeypatch):
    monkeypatch.setattr(memory, "CACHE_BYTES", 128)  # room for 7 of this model's replies
    model, asked = stopping("llama"), queries()
    expected, refused = generated(Forward(model.backend), asked, STEPS, []), []

    def allocate(_module, inputs):
        if len(inputs[0]) > 2:
            refused.append(len(inputs[0]))
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.net._module.model.layers[1].mlp.register_forward_pre_hook(allocate)
    assert generated(Forward(model.backend), asked, STEPS, []) == expected
    assert refused


@pytest.mark.parametrize("top", [(3, 1.0), (0, 0.6), (5, 0.9)])
def test_top_k_and_top_p_draw_as_transformers_does(top):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    from sbtrace.engine.trace import choose

    logits, count = torch.randn(1, 12, generator=torch.Generator().manual_seed(0)), 4000
    theirs = TopKLogitsWarper(top[0] or 12)(None, logits / 0.7)
    theirs = TopPLogitsWarper(top[1])(None, theirs).softmax(-1)[0]
    draws = (torch.arange(count) + 0.5) / count
    drawn = choose(logits.expand(count, -1), torch.full([count], 0.7), draws, top)
    torch.testing.assert_close(drawn.bincount(minlength=12) / count, theirs, atol=1e-3, rtol=0)
