"""Try a model on a few short sequences, to learn which of the engine's assumptions hold for it.

Model families differ too much to be trusted by name. Where a short cut would change a value, the
engine takes the longer way, and where there is none, it refuses the model or the edit. Each check
runs when it is first needed, and its finding is kept on the backend.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from sbtrace import _compat
from sbtrace.engine import packing
from sbtrace.engine.backend import Backend
from sbtrace.engine.batching import BATCH_TOKENS, Query, read_job
from sbtrace.engine.edits import cannot_ablate
from sbtrace.engine.job_types import Edits, ReadJob, ReadResult
from sbtrace.loading.checkpoint import first_line
from sbtrace.loading.placement import out_of_memory
from store import InputError

log = logging.getLogger("sbtrace")

_SEQUENCES, _LENGTH = 3, 8


class _TraceError(Exception):
    """The model's own code failed on a trial job."""


def tree_limit(backend: Backend) -> float:
    """Return the length of the longest prompt that may go in a prefix tree, or 0 if none may.

    A tree's mask replaces the model's own, sliding window included. So only prompts that fit in
    the window go in a tree, and the model masks longer ones itself.

    Raises:
        InputError: The model cannot be traced at all, or it is not causal.
    """
    spec = backend.spec
    if backend.tree_limit is None:
        window = getattr(spec.config, "sliding_window", None) or 0
        limit = window if window > 0 else float("inf")
        queries = _queries(backend, int(min(limit, _LENGTH)))
        expected = _in_rows(backend, queries)
        if not (spec.plain_attention and _tree_is_exact(backend, queries, expected)):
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
        job = _job(backend, _queries(backend)[:1], [])
        job["groups"] = [(layer, [[]]) for layer in untried]
        try:
            logprobs = _run(backend, [job])[0]["logprobs"]
            same = torch.allclose(logprobs[1:], logprobs[:1], rtol=0, atol=1e-4)
        except _TraceError:
            same = False
        if not same:
            log.warning("%s cannot reuse the layers below an edit.", backend.spec.source)
        backend.starts |= dict.fromkeys(untried, same)
    return all(backend.starts[layer] for layer in layers)


def check_ablation(backend: Backend) -> None:
    """Refuse full ablation unless it leaves nothing along a direction, at any layer or token."""
    tree_limit(backend)
    if backend.ablates:
        return
    spec, rng = backend.spec, np.random.default_rng(0)
    # No entry is large, so that rounding one huge activation cannot pass for a leak.
    entries = rng.uniform(0.5, 1.5, spec.width) * rng.choice([-1, 1], spec.width)
    unit = torch.tensor(entries / np.linalg.norm(entries)).float()
    edits: Edits = [{"sites": ["writes"], "vector": unit, "level": 0.0}]
    job = _job(backend, _queries(backend)[:1], list(range(spec.depth)), edits)
    try:
        stream = _run(backend, [job])[0]["activations"]  # (token, layer, dim)
    except _TraceError as error:
        raise cannot_ablate(spec, f"its branches cannot be edited ({error})") from error
    # Each layer adds rounding errors in proportion to the stream's size there, and they stay.
    size = stream.square().mean(-1).sqrt().cummax(dim=1).values
    left = ((stream * unit).sum(-1) / size).square().mean(0).sqrt()
    # Under a server's autocast, the branches write 16-bit values even into a float32 stream.
    dtype = "bfloat16" if spec.options.remote and _exact(backend) else backend.dtype
    rounding = max(2 * torch.finfo(getattr(torch, dtype)).eps, 1e-4)
    leaks = (left > rounding * torch.arange(1, spec.depth + 1).sqrt()).nonzero()
    if len(leaks):
        raise cannot_ablate(spec, f"the direction is back in the stream at layer {int(leaks[0])}")
    backend.ablates = True


def _in_rows(backend: Backend, queries: list[Query]) -> torch.Tensor:
    """Read the queries in separate rows, and refuse a model that is not one causal stream."""
    spec, half = backend.spec, -(-len(queries[0].ids) // 2)
    start = Query("", queries[0].ids[:half], queries[0].spans[:half])
    jobs = [_job(backend, some, _first_layers(backend)) for some in (queries, [start])]
    advice = "Choose a decoder-only language model of another family."
    calls: Counter[Any] = Counter()
    with ExitStack() as hooks:  # They count nothing when the model is on a server.
        for block in _compat.module_of(backend.net.get(spec.anatomy["blocks"])):
            hooks.enter_context(block.register_forward_pre_hook(lambda b, _: calls.update([b])))
        try:
            together, alone = (result["activations"] for result in _run(backend, jobs))
        except _TraceError as error:
            raise InputError(
                f"{spec.source} cannot be traced as one residual stream ({error}). {advice}"
            ) from error
    if together.shape[-1] != spec.width or any(n > len(jobs) for n in calls.values()):
        raise InputError(
            f"{spec.source} does not pass one residual stream once through each block. {advice}"
        )
    # The median, since rounding can send a single token to another expert.
    if _errors(alone, together[:half]).median() > _most_rounding(backend):
        raise InputError(
            f"In {spec.source}, a token's activations depend on later tokens or on other prompts. "
            + ("Choose a causal model, and a LoRA adapter." if spec.adapter else advice)
        )
    return together


def _tree_is_exact(backend: Backend, queries: list[Query], expected: torch.Tensor) -> bool:
    """Check that branching sequences give the same last values in a tree as in separate rows."""
    sequences = {i: query.ids for i, query in enumerate(queries)}
    (batch,) = packing.trees(sequences, budget=BATCH_TOKENS, even_at=np.inf)
    try:
        (result,) = _run(backend, [read_job(backend, batch, queries, _first_layers(backend), [])])
    except _TraceError:
        return False
    found = result["activations"].unflatten(0, (len(queries), -1))[np.argsort(batch.members)]
    errors = _errors(found, expected.reshape(found.shape))[:, -1]
    return bool(errors.max() < (1e-4 if _exact(backend) else 0.05))


def _queries(backend: Backend, length: int = _LENGTH) -> list[Query]:
    """Draw sequences that start alike. Every token is read, and some answers after the last."""
    spec = backend.spec
    known = min(len(spec.tokenizer) // 2, spec.vocabulary)
    words = np.random.default_rng(0).integers(known, size=(_SEQUENCES, length))
    words[:, :2] = words[0, :2]
    spans = [range(i, i + 1) for i in range(length)]
    return [Query("", ids, spans, length - 1, ids) for ids in words.tolist()]


def _job(
    backend: Backend, queries: list[Query], layers: list[int], edits: Edits | None = None
) -> ReadJob:
    sequences = {i: query.ids for i, query in enumerate(queries)}
    (batch,) = packing.padded(sequences, budget=BATCH_TOKENS)
    return read_job(backend, batch, queries, layers, edits or [])


def _run(backend: Backend, jobs: list[ReadJob]) -> list[ReadResult]:
    try:
        return backend.run(jobs, {})
    except Exception as error:  # A model's code can fail in any way.
        if out_of_memory(error) or isinstance(error, InputError):
            raise
        raise _TraceError(first_line(error)) from error


def _first_layers(backend: Backend) -> list[int]:
    return list(range(min(backend.spec.depth, 4)))


def _exact(backend: Backend) -> bool:
    return backend.dtype == "float32" and not backend.spec.int8


def _most_rounding(backend: Backend) -> float:
    """Return the largest relative error that another shape of batch may cause by rounding.

    A float32 stream can hide coarser products: a GPU's TF32, a server's autocast, or quantized
    layers that compute in 16 bits.
    """
    if not _exact(backend):
        return 0.2
    plain = backend.spec.options.device == "cpu" and backend.spec.quantization == "none"
    return 3e-3 if plain else 0.05


def _errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)
