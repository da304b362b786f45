"""Try a model on a few short sequences, to learn which of the engine's assumptions hold for it.

Model families differ too much to be trusted by name. Where a short cut would change a value, the
engine takes the longer way, and where there is none, it refuses the model or the edit. Each check
runs when it is first needed, and its finding is kept on the backend.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sbtrace import _compat
from sbtrace.engine import compiling, packing, trials
from sbtrace.engine.backend import Backend, LocalBackend
from sbtrace.engine.batching import BATCH_TOKENS, Query, read_job
from sbtrace.engine.decoding import Decoder
from sbtrace.engine.patterns.flex import BLOCK
from sbtrace.engine.trials import TraceError, attempt, draw_queries, first_layers, padded_job
from store import InputError

log = logging.getLogger("sbtrace")


def tree_limit(backend: Backend) -> float:
    """Return the length of the longest prompt that may go in a prefix tree, or 0 if none may.

    Where attention takes a pattern, there is no limit. A tree's dense mask replaces the model's
    own, sliding window included, so there only prompts that fit in the window go in a tree.

    Raises:
        InputError: The model cannot be traced at all, or it is not causal.
    """
    spec = backend.spec
    if backend.tree_limit is None:
        window = getattr(spec.config, "sliding_window", None) or 0
        limit = window if window > 0 else float("inf")
        queries = draw_queries(backend, int(min(limit, trials.LENGTH)))
        expected = _in_rows(backend, queries)
        backend.patterns = spec.takes_patterns
        backend.patterns = backend.patterns and _tree_is_exact(backend, queries, expected)
        if backend.patterns:
            limit = float("inf")
        elif not (spec.plain_attention and _tree_is_exact(backend, queries, expected)):
            log.warning(
                "%s cannot share prefixes between prompts. It runs in padded batches.", spec.source
            )
            limit = 0
        backend.tree_limit = limit
    return backend.tree_limit


def can_start_from(backend: Backend, layers: Sequence[int]) -> bool:
    """Tell whether a pass may skip the blocks up to each of these layers, given that one's output.

    It may not where blocks hand on more than the stream, as Gemma 4's hand on keys and values.
    """
    tree_limit(backend)
    if untried := sorted(set(layers) - backend.starts.keys()):
        job = padded_job(backend, draw_queries(backend)[:1], [])
        job["groups"] = [(layer, [[]]) for layer in untried]
        try:
            logprobs = attempt(backend, [job])[0]["logprobs"]
            same = torch.allclose(logprobs[1:], logprobs[:1], rtol=0, atol=1e-4)
        except TraceError:
            same = False
        if not same:
            log.warning("%s cannot reuse the layers below an edit.", backend.spec.source)
        backend.starts |= dict.fromkeys(untried, same)
    return all(backend.starts[layer] for layer in layers)


def has_slots(backend: Backend) -> bool:
    """Tell whether `decoding` can write this model's replies. Otherwise transformers does."""
    tree_limit(backend)
    if backend.slots is None:
        backend.slots = False
        if isinstance(backend, LocalBackend) and backend.patterns:
            with suppress(TraceError):
                backend.slots = _slots_are_exact(backend)
    return backend.slots


def pads_left(backend: Backend) -> bool:
    """Tell whether prompts of unequal length may be continued together, padded on the left."""
    if tree_limit(backend):  # A model that reads a tree rightly heeds its mask and positions.
        return True
    if backend.pads_left is None:
        long, short, *_ = draw_queries(backend)
        half = len(short.ids) // 2
        queries = [replace(long, spans=()), Query("", short.ids[:half], short.spans[:half])]
        (batch,) = packing.padded({0: long.ids, 1: queries[1].ids}, budget=BATCH_TOKENS, left=True)
        padded = read_job(backend, batch, queries, first_layers(backend), [])
        mask = torch.as_tensor(batch.mask)
        padded["first"] |= {"mask": mask, "positions": (mask.cumsum(1) - 1).clamp(min=0)}
        backend.pads_left = False
        with suppress(TraceError):
            alone = padded_job(backend, queries[1:], first_layers(backend))
            found, expected = (one["activations"] for one in attempt(backend, [padded, alone]))
            backend.pads_left = trials.agree(backend, found, expected)
    return backend.pads_left


def compiles(backend: Backend) -> bool:
    """Compile the blocks and attention, and tell whether they give what the plain ones do."""
    tree_limit(backend)
    if backend.compiles is None:
        backend.compiles, trouble = False, "its attention is of another kind"
        if backend.patterns:
            log.info("Compiling %s. This can take a minute.", backend.spec.source)
            backend.fused = compiling.fused_blocks(backend)
            job, members = trials.tree_job(backend, draw_queries(backend, BLOCK))
            expected = trials.last_tokens(backend, job, members)
            job["first"] = compiling.compiled(backend.fused, job["first"])
            try:
                found = trials.last_tokens(backend, job, members)
                backend.compiles, trouble = trials.agree(backend, found, expected), "values changed"
            except TraceError as error:
                trouble = str(error)
        if not backend.compiles:
            log.warning("%s runs without being compiled (%s).", backend.spec.source, trouble)
    return backend.compiles


def _in_rows(backend: Backend, queries: list[Query]) -> torch.Tensor:
    """Read the queries in separate rows, and refuse a model that is not one causal stream."""
    spec, half = backend.spec, -(-len(queries[0].ids) // 2)
    start = Query("", queries[0].ids[:half], queries[0].spans[:half])
    jobs = [padded_job(backend, some, first_layers(backend)) for some in (queries, [start])]
    advice = "Choose a decoder-only language model of another family."
    calls: Counter[Any] = Counter()
    with ExitStack() as hooks:  # They count nothing when the model is on a server.
        for block in _compat.module_of(backend.net.get(spec.anatomy["blocks"])):
            hooks.enter_context(block.register_forward_pre_hook(lambda b, _: calls.update([b])))
        try:
            together, alone = (result["activations"] for result in attempt(backend, jobs))
        except TraceError as error:
            raise InputError(
                f"{spec.source} cannot be traced as one residual stream ({error}). {advice}"
            ) from error
    if together.shape[-1] != spec.width or any(n > len(jobs) for n in calls.values()):
        raise InputError(
            f"{spec.source} does not pass one residual stream once through each block. {advice}"
        )
    # The median, since rounding can send a single token to another expert.
    if trials.relative_errors(alone, together[:half]).median() > trials.most_rounding(backend):
        raise InputError(
            f"In {spec.source}, a token's activations depend on later tokens or on other prompts. "
            + ("Choose a causal model, and a LoRA adapter." if spec.adapter else advice)
        )
    return together


def _tree_is_exact(backend: Backend, queries: list[Query], expected: torch.Tensor) -> bool:
    """Check that branching sequences give the same last values in a tree as in separate rows."""
    try:
        found = trials.last_tokens(backend, *trials.tree_job(backend, queries))
    except TraceError:
        return False
    return trials.agree(backend, found, expected.unflatten(0, (len(queries), -1))[:, -1])


def _slots_are_exact(backend: LocalBackend) -> bool:
    """Check that a reply's activations, as it is written, are those of reading it afterwards."""
    queries = [
        Query("", query.ids[: len(query.ids) - 2 * i], reads_reply=True)
        for i, query in enumerate(draw_queries(backend))
    ]
    layers = first_layers(backend)
    decoder = Decoder(backend, queries, steps=2, edits=[], layers=layers, budget=BATCH_TOKENS)
    with trials.trying():
        replies = decoder.run()
    if any(min(reply.tokens) < 0 for reply in replies):
        return False
    # transformers' cache forgets what lies a window back, even where no mask says so.
    if getattr(backend.spec.config, "sliding_window", None) and not decoder.slots.windowed:
        return False
    whole = []
    for query, reply in zip(queries, replies, strict=True):
        first, second = reply.tokens[0], reply.tokens[1:]
        ids = [*query.ids, first, *(token for token in second if token not in backend.spec.stops)]
        whole.append(Query("", ids, [[len(ids) - 1]]))
    jobs = [padded_job(backend, [query], layers) for query in whole]
    expected = torch.cat([result["activations"] for result in attempt(backend, jobs)])
    return trials.agree(backend, torch.tensor(np.array([r.last for r in replies])), expected)
